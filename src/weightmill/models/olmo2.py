"""OLMo 2: Llama with its norms on the layers' outputs, and on all queries and keys together."""

from weightmill.models import llama
from weightmill.models.parts.attention import attention, attention_biases
from weightmill.models.parts.stack import feed_forward, norm
from weightmill.models.reading.config import Config
from weightmill.models.reading.family import Graph, Port, Rows


def layer(c: Config, number: int) -> Rows:
    yield from attention(c)
    yield norm(c, "post_attention_layernorm")
    yield from feed_forward(c)
    yield norm(c, "post_feedforward_layernorm")


GRAPH = Graph("olmo2", any_head_size=False, head="always")
FAMILY = llama.BASE.but(
    "OLMo 2",
    defaults={"vocab_size": 50304, "rms_norm_eps": 1e-5},
    config={
        "pre_norms": False,
        "post_norms": True,
        "qk_norm": True,
        "qk_norm_across_heads": True,
        "biases": attention_biases,
    },
    layer=layer,
    gguf=GRAPH,
    mlx=Port(assumes={"rope_theta": 1e4}),
    view=True,
)
