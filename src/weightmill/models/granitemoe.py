"""GraniteMoE: Granite with Mixtral's routing, and experts saved fused."""

from dataclasses import replace

from weightmill.models import granite, mixtral
from weightmill.models.parts.attention import attention, attention_biases
from weightmill.models.parts.experts import read_experts, routed, router
from weightmill.models.parts.stack import norm
from weightmill.models.reading.config import Config
from weightmill.models.reading.family import Rows


def mixture(c: Config) -> Rows:
    yield router(c, ("block_sparse_moe.router.layer", "block_sparse_moe.router"))
    yield from routed(c, "block_sparse_moe")


def layer(c: Config, number: int) -> Rows:
    yield norm(c, "input_layernorm")
    yield from attention(c)
    yield norm(c, "post_attention_layernorm")
    yield from mixture(c)


FAMILY = granite.FAMILY.but(
    "GraniteMoE",
    defaults={"num_local_experts": 8, "num_experts_per_tok": 2},
    # Its softmax over the top k logits is Mixtral's softmax over all of them, renormalised.
    config={"experts": lambda c: read_experts(c, c.d_ff), "biases": attention_biases},
    harmless=("mlp_bias",),
    layer=layer,
    gguf=replace(granite.GRAPH, name="granitemoe", fields=mixtral.fields),
    mlx=replace(granite.PORT, needs=granite.NEEDS),
    view=True,
)
