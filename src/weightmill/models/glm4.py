"""GLM-4-0414: norms around each block, a fused gate, and heads that rotate in part."""

from weightmill.models import llama
from weightmill.models.parts.attention import QKV_BIASES, attention, rope
from weightmill.models.parts.stack import norm
from weightmill.models.reading.config import Config
from weightmill.models.reading.family import Graph, Port, Rows
from weightmill.models.reading.rows import Weight


def layer(c: Config, number: int) -> Rows:
    yield norm(c, "input_layernorm")
    yield from attention(c)
    yield norm(c, "post_self_attn_layernorm", "post_attention_norm")
    yield norm(c, "post_attention_layernorm", "ffn_norm")
    yield Weight("mlp.gate_up_proj", (2 * c.d_ff, c.d_model), "ffn_up")
    yield Weight("mlp.down_proj", (c.d_model, c.d_ff))
    yield norm(c, "post_mlp_layernorm", "post_ffw_norm")


FAMILY = llama.BASE.but(
    "GLM-4",
    defaults={
        "vocab_size": 151552,
        "intermediate_size": 13696,
        "num_hidden_layers": 40,
        "num_key_value_heads": 2,
        "head_dim": 128,
        "partial_rotary_factor": 0.5,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1.5625e-7,
        "attention_bias": True,
    },
    config={
        "rope": rope(partial="partial_rotary_factor"),
        "biases": lambda c: QKV_BIASES if c.attention_bias else (),
    },
    layer=layer,
    gguf=Graph("glm4", biases=True),  # The checkpoint's rotary pairs are adjacent already.
    mlx=Port(
        head="always",
        scalings=(),
        config=lambda c: {"head_dim": c.head_dim, "partial_rotary_factor": c.rope.fraction},
    ),
)
