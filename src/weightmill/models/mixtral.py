"""Mixtral: Mistral with experts in every layer."""

from dataclasses import replace

from weightmill.models import llama, mistral
from weightmill.models.gguf.fields import decoder
from weightmill.models.parts.attention import attention, window
from weightmill.models.parts.experts import read_experts, routed, router
from weightmill.models.parts.stack import norm
from weightmill.models.reading.config import Config
from weightmill.models.reading.family import Port, Rows, Values


def layer(c: Config, number: int) -> Rows:
    yield norm(c, "input_layernorm")
    yield from attention(c)
    yield norm(c, "post_attention_layernorm")
    # Published checkpoints say block_sparse_moe, and the state dict of transformers 5 says mlp.
    yield router(c, ("block_sparse_moe.gate", "mlp.gate"))
    yield from routed(c, "block_sparse_moe", "mlp")


def fields(c: Config) -> Values:
    """The experts have the feed-forward length."""
    return decoder(c) | {"expert_feed_forward_length": None}


FAMILY = mistral.FAMILY.but(
    "Mixtral",
    defaults={
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "sliding_window": None,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
    },
    config={
        "experts": lambda c: read_experts(c, c.d_ff),
        "sliding_windows": lambda c: (window(c),) * c.n_layer,
    },
    layer=layer,
    gguf=replace(llama.GRAPH, fields=fields),
    mlx=Port(scalings=(), any_head_size=False, assumes={"rope_theta": 1e6}),
    view=True,
)
