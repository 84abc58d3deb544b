"""Rotary positions as llama.cpp reads them."""

import math

import numpy as np

from weightmill.models.decoder.model import Rope
from weightmill.models.decoder.rope import frequencies
from weightmill.models.gguf.draft import Draft
from weightmill.models.gguf.names import LONG_FACTORS, ROPE_FACTORS, SHORT_FACTORS
from weightmill.tensors.recipes.tensor import constant


def add_rope(file: Draft, rope: Rope, head_dim: int, *, factors: bool = False) -> None:
    """`factors` is for a graph that reads rope_freqs, and so can have any scaling."""
    from gguf import RopeScalingType  # A family's file imports this one for other formats too.

    writer, tables = file.writer, {}
    writer.add_rope_dimension_count(rope.width(head_dim))
    writer.add_rope_freq_base(rope.theta)
    applied = 1.0  # what llama.cpp multiplies cos and sin by, unasked
    if (kind := needs_factors(rope)) and not factors:
        file.refuse(kind)
    elif rope.scaling == "longrope":
        writer.add_rope_scaling_orig_ctx_len(rope.original_max_seq_len)
        tables = {LONG_FACTORS: rope.long_factors, SHORT_FACTORS: rope.short_factors}
    elif kind:
        plain = frequencies(Rope(rope.theta, fraction=rope.fraction), head_dim)
        tables = {ROPE_FACTORS: tuple(plain / frequencies(rope, head_dim))}
    elif rope.scaling != "none":
        writer.add_rope_scaling_type(RopeScalingType(rope.scaling))
        writer.add_rope_scaling_factor(rope.factor)
        if rope.scaling == "yarn":
            writer.add_rope_scaling_orig_ctx_len(rope.original_max_seq_len)
            applied += 0.1 * math.log(max(rope.factor, 1.0))
    if not math.isclose(rope.attention_factor, applied):
        writer.add_rope_scaling_attn_factors(rope.attention_factor / applied)
    for name, divisors in tables.items():
        file.put(name, constant(name, np.array(divisors, np.float32)), ending="")


def needs_factors(rope: Rope) -> str | None:
    """The scaling in words, if no field describes it and each frequency needs its own divisor."""
    # GGUF has fields for YaRN's betas, which only a few of llama.cpp's graphs read.
    if rope.scaling == "yarn" and (rope.beta_fast, rope.beta_slow, rope.truncate) != (32, 1, True):
        return "YaRN with its own beta_fast, beta_slow or truncate"
    return f"{rope.scaling} rotary scaling" if rope.scaling in ("llama3", "longrope") else None
