"""StarCoder2: layer norms, biases everywhere, and a feed-forward layer without a gate."""

from weightmill.models import llama
from weightmill.models.decoder.anatomy import ATTENTION
from weightmill.models.parts.attention import attention, window
from weightmill.models.parts.stack import norm
from weightmill.models.reading.config import Config, number
from weightmill.models.reading.family import GELU, Graph, Port, Rows
from weightmill.models.reading.rows import Weight


def layer(c: Config, number: int) -> Rows:
    yield norm(c, "input_layernorm")
    yield from attention(c)
    yield norm(c, "post_attention_layernorm")
    yield Weight("mlp.c_fc", (c.d_ff, c.d_model), "ffn_up", bias=True)
    yield Weight("mlp.c_proj", (c.d_model, c.d_ff), "ffn_down", bias=True)


FAMILY = llama.BASE.but(
    "StarCoder2",
    defaults={
        "vocab_size": 49152,
        "hidden_size": 3072,
        "intermediate_size": 12288,
        "num_hidden_layers": 30,
        "num_attention_heads": 24,
        "num_key_value_heads": 2,
        "hidden_act": "gelu_pytorch_tanh",
        "max_position_embeddings": 4096,
        "norm_epsilon": 1e-5,
        "tie_word_embeddings": True,
    },
    config={
        "norm": "layer",
        "norm_eps": number("norm_epsilon", zero=True),
        "biases": ATTENTION,
        "sliding_windows": lambda c: (window(c),) * c.n_layer,
    },
    fixed={"use_bias": True, "mlp_type": "default", "norm_type": "layer_norm"},
    layer=layer,
    gguf=Graph("starcoder2", activations=GELU, biases=True, any_head_size=False),
    mlx=Port(activations=GELU, scalings=(), any_head_size=False, unread=("rms_norm_eps",)),
)
