"""DeepSeek's latent attention. `head_dim` is the part of a query or key that rotates."""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from weightmill import losses
from weightmill.models.decoder.model import Rope
from weightmill.models.decoder.names import adjacent_pair_order
from weightmill.models.decoder.rope import frequencies
from weightmill.models.gguf import fields as gguf
from weightmill.models.reading.config import Config, scaling, size
from weightmill.models.reading.family import Rows, Values
from weightmill.models.reading.rows import Weight, within
from weightmill.tensors.recipes.tensor import Tensor
from weightmill.tensors.recipes.views import split, take, transpose

DEFAULTS = {
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
}
CONFIG = {
    "n_kv_head": 1,  # llama.cpp attends to the latent vector itself
    "head_dim": size("qk_rope_head_dim"),
    "d_plain": size("qk_nope_head_dim"),  # the part before that
    "d_value": size("v_head_dim"),
    "q_rank": lambda c: c.fields.size("q_lora_rank", 0, least=0),  # 0 if it is not compressed
    "kv_rank": size("kv_lora_rank"),
    "interleaved": True,  # rotary pairs are (2i, 2i + 1), as in llama.cpp
    "mscale_all_dim": lambda c: scaling(c).number("mscale_all_dim", 0, zero=True),
}


def attention(c: Config) -> Rows:
    return within("", "self_attn.", _attention(c))


def _attention(c: Config) -> Rows:
    d, rank, paired = c.d_model, c.kv_rank, partial(_paired, c)
    d_query, queries = c.n_head * (c.d_plain + c.head_dim), partial(paired, c.d_plain)
    if c.q_rank:
        yield Weight("q_a_proj", (c.q_rank, d), "attn_q_a")
        yield Weight("q_a_layernorm", (c.q_rank,), "attn_q_a_norm")
        yield Weight("q_b_proj", (d_query, c.q_rank), "attn_q_b", step=queries)
    else:
        yield Weight("q_proj", (d_query, d), "attn_q", step=queries)
    latent = (rank + c.head_dim, d)
    yield Weight("kv_a_proj_with_mqa", latent, "attn_kv_a_mqa", step=partial(paired, rank))
    yield Weight("kv_a_layernorm", (rank,), "attn_kv_a_norm")

    # A head's keys are never expanded: its query is taken into the latent space instead.
    def halves(both: Tensor) -> list[Tensor]:
        return split(both, *(c.d_plain, c.d_value) * c.n_head)

    shape = (c.n_head * (c.d_plain + c.d_value), rank)
    yield Weight("kv_b_proj", shape, "attn_k_b", step=lambda t: [*map(transpose, halves(t)[::2])])
    yield Weight("kv_b_proj", shape, "attn_v_b", step=lambda t: halves(t)[1::2])
    yield Weight("o_proj", (d, c.n_head * c.d_value), "attn_output")


def _paired(c: Config, plain: int, matrix: Tensor) -> Tensor:
    """Each head's rows after the first `plain` in adjacent pairs."""
    rows = np.arange(matrix.rows).reshape(-1, plain + c.head_dim)
    if not c.interleaved:
        rows[:, plain:] = rows[:, plain + adjacent_pair_order(1, c.head_dim)]
    return take(matrix, rows.reshape(-1))


def fields(c: Config) -> Values:
    return {
        **gguf.header(c),
        "attention.key_length": c.kv_rank + c.head_dim,
        "attention.value_length": c.kv_rank,
        "attention.key_length_mla": c.d_plain + c.head_dim,
        "attention.value_length_mla": c.d_value,
        "attention.q_lora_rank": c.q_rank,
        "attention.kv_lora_rank": c.kv_rank,
        **gguf.routing(c),
        **_rotary(c),
        **_own_ramp(c),
    }


def usual_ramp(c: Config) -> Rope:
    """The rotary positions with llama.cpp's own betas, since these graphs read no others."""
    rope: Rope = replace(c.rope, beta_fast=Rope.beta_fast, beta_slow=Rope.beta_slow)
    return rope


def _own_ramp(c: Config) -> Values:
    rope = c.rope
    if np.array_equal(frequencies(rope, c.head_dim), frequencies(usual_ramp(c), c.head_dim)):
        return {}
    losses.refuse(
        "runtime_limits",
        f"The model's YaRN has its own beta_fast or beta_slow, which llama.cpp's {c.graph.name} "
        "graph does not read from a file. It computes this model only when it is run with "
        f"--yarn-beta-fast {rope.beta_fast:g} --yarn-beta-slow {rope.beta_slow:g}.",
    )
    return {
        "rope.scaling.yarn_beta_fast": rope.beta_fast,
        "rope.scaling.yarn_beta_slow": rope.beta_slow,
    }


def log_multiplier(c: Config) -> float:
    """transformers multiplies every score by (1 + 0.1 * mscale_all_dim * ln factor) squared.

    llama.cpp multiplies it by (given * (1 + multiplier * ln factor)) squared, where `given` is the
    factor on cos and sin, so we solve for the multiplier.
    """
    rope = c.rope
    log = math.log(rope.factor) if rope.scaling in ("yarn", "linear") else 0
    wanted = 1 + 0.1 * c.mscale_all_dim * max(log, 0)
    given = rope.attention_factor if rope.scaling == "yarn" else 1 + 0.1 * log
    return 0.0 if not log or math.isclose(wanted, given) else (wanted / given - 1) / log


def _rotary(c: Config) -> Values:
    multiplier, rope = log_multiplier(c), usual_ramp(c)
    if multiplier and rope.scaling == "yarn":
        # With a multiplier, llama.cpp divides its factor on cos and sin by this.
        weight = 0.1 if c.graph.name == "deepseek2" else multiplier
        divisor = 1 + weight * math.log(rope.factor)
        rope = replace(rope, attention_factor=rope.attention_factor * divisor)
    return {"rope.scaling.yarn_log_multiplier": multiplier or None, **gguf.rotary(c, rope)}
