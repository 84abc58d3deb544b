"""Qwen3-Next: gated delta layers and gated attention, with experts in every layer."""

from functools import partial

import numpy as np

from weightmill.models import qwen2_moe
from weightmill.models.parts import delta_net
from weightmill.models.reading.config import Config
from weightmill.models.reading.family import Graph, Limits, Port, Rows, Values
from weightmill.models.reading.rows import Step, Weight
from weightmill.tensors.recipes.views import take

EXPERTS = {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512}


def linear(c: Config) -> Rows:
    # For each key head in turn, the checkpoint has its query, its key, its values and their gates.
    shared = c.value_heads // c.key_heads
    heads = np.arange(c.key_heads * (2 + 2 * shared)).reshape(c.key_heads, -1)
    *mixed, gates = (kind.reshape(-1) for kind in np.split(heads, [1, 2, 2 + shared], axis=1))

    def of(*kinds: np.typing.NDArray[np.int64]) -> Step:
        return lambda fused: take(fused, delta_net.channels(c, np.concatenate(kinds)))

    shape = (heads.size * c.d_state, c.d_model)
    yield Weight("in_proj_qkvz", shape, "attn_qkv", step=of(*mixed))
    yield Weight("in_proj_qkvz", shape, "attn_gate", step=of(gates))
    yield Weight("in_proj_ba", (2 * c.value_heads, c.d_model), "ssm_ba")
    yield from delta_net.recurrence(c, np.arange(c.value_heads))


def limits(c: Config) -> Limits:
    return {**delta_net.limits(c), "dense layers only": c.experts is None}


def mlx_config(c: Config) -> Values:
    return {"full_attention_interval": c.interval, "partial_rotary_factor": c.rope.fraction}


FAMILY = delta_net.BASE.but(
    "Qwen3-Next",
    defaults={
        **EXPERTS,
        "vocab_size": 151936,
        "hidden_size": 2048,
        "intermediate_size": 5632,
        "num_hidden_layers": 48,
        "num_key_value_heads": 2,
        "decoder_sparse_step": 1,
        "num_experts": 512,
        "num_experts_per_tok": 10,
        "norm_topk_prob": True,
    },
    config={"experts": qwen2_moe.experts},
    layer=partial(delta_net.layer, linear),
    gguf=Graph("qwen3next", delta_net.fields, limits=limits),
    mlx=Port(
        plus_one=True,
        eight_bits=qwen2_moe.ROUTERS,
        limits=limits,
        config=mlx_config,
        assumes={"full_attention_interval": 4},
        needs={"mlp_only_layers": []},
    ),
)
