"""LFM2-MoE: LFM2 with experts after the first layers, chosen by a sigmoid and a bias."""

from dataclasses import replace

from weightmill.models import lfm2
from weightmill.models.gguf.fields import SIGMOID, experts
from weightmill.models.parts.experts import choice_bias, is_sparse, read_experts, routed, router
from weightmill.models.reading.config import Config, size
from weightmill.models.reading.family import Rows, Values
from weightmill.models.reading.rows import zero_bias


def layer(c: Config, number: int) -> Rows:
    yield from lfm2.operator(c, number)
    if not is_sparse(c, number):
        yield from lfm2.dense(c)
        return
    yield router(c, "feed_forward.gate")
    yield choice_bias(c, "feed_forward.expert_bias", when=c.use_expert_bias)
    yield zero_bias("exp_probs_b", c.experts.count, when=not c.use_expert_bias)
    yield from routed(c, "feed_forward")


def fields(c: Config) -> Values:
    return {
        **lfm2.fields(c),
        **experts(c),
        "leading_dense_block_count": c.experts.mask.count(False),
        "expert_gating_func": SIGMOID,
    }


FAMILY = lfm2.FAMILY.but(
    "LFM2-MoE",
    defaults={
        "hidden_size": 2048,
        "intermediate_size": 7168,
        "block_auto_adjust_ff_dim": False,
        "num_experts": 32,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 1792,
        "num_dense_layers": 2,
        "use_expert_bias": True,
        "norm_topk_prob": True,
    },
    config={
        "dense": size("num_dense_layers", least=0),
        "experts": lambda c: read_experts(c, c.moe_intermediate_size, dense=c.dense),
    },
    fixed={"norm_topk_prob": True, "routed_scaling_factor": 1},
    layer=layer,
    gguf=replace(lfm2.GRAPH, name="lfm2moe", fields=fields, dense_layers=True),
    mlx=replace(
        lfm2.PORT,
        renames=((r"\.w1\.", ".gate_proj."), (r"\.w2\.", ".down_proj."), (r"\.w3\.", ".up_proj.")),
        eight_bits=r"feed_forward\.gate$",
        uncast="expert_bias",
        config=lfm2.layer_types,
        unread=(
            "rms_norm_eps",
            "block_auto_adjust_ff_dim",
            "block_ffn_dim_multiplier",
            "block_multiple_of",
        ),
    ),
)
