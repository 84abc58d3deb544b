"""Seed-OSS: Llama with biases on Q, K and V."""

from weightmill.models import llama
from weightmill.models.decoder.anatomy import FEED_FORWARD
from weightmill.models.parts.attention import QKV_BIASES, attention
from weightmill.models.parts.stack import feed_forward, norm
from weightmill.models.reading.config import Config
from weightmill.models.reading.family import Graph, Limits, Port, Rows


def biases(c: Config) -> tuple[str, ...]:
    around = ("attn.wo",) * c.attention_out_bias + FEED_FORWARD * c.mlp_bias
    return tuple(sorted(QKV_BIASES * c.attention_bias + around))


def layer(c: Config, number: int) -> Rows:
    yield norm(c, "input_layernorm")
    yield from attention(c)
    yield norm(c, "post_attention_layernorm", "post_attention_norm")
    yield from feed_forward(c)


def limits(c: Config) -> Limits:
    return {"biases other than those of Q, K and V": c.attention_out_bias or c.mlp_bias}


FAMILY = llama.BASE.but(
    "Seed-OSS",
    defaults={
        "vocab_size": 155136,
        "intermediate_size": 27648,
        "num_hidden_layers": 64,
        "num_attention_heads": 80,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 524288,
        "attention_bias": True,
        "attention_out_bias": False,
        "mlp_bias": False,
    },
    config={"biases": biases},
    layer=layer,
    gguf=Graph("seed_oss", biases=True, limits=limits),
    mlx=Port(config=lambda c: {"head_dim": c.head_dim}, assumes={"rope_theta": 1e4}),
)
