"""Rotary positions: their spellings in config.json, and their frequencies."""

import math
from dataclasses import replace
from decimal import Context, Decimal

import numpy as np

from weightmill.dtypes import Array
from weightmill.models.decoder.model import Rope
from weightmill.models.reading.fields import MOST_POSITIONS, Fields, shown

# The last bit of pow and log varies with the processor and the C library. Decimal's does not.
EXACT = Context(prec=34)


def _log(value: float) -> float:
    return float(EXACT.ln(Decimal(value)))


def frequencies(rope: Rope, head_dim: int) -> Array:
    """The angle that each of the head_dim / 2 pairs turns by per position, in float64.

    With YaRN, cos and sin are also multiplied by `rope.attention_factor`.
    """
    pairs = range(head_dim // 2)
    theta = Decimal(rope.theta)
    plain = np.array([float(EXACT.power(theta, EXACT.divide(-2 * i, head_dim))) for i in pairs])
    if rope.scaling == "none":
        return plain
    if rope.scaling == "linear":
        slowed = np.ones_like(plain)
    elif rope.scaling == "llama3":
        turns = plain * rope.original_max_seq_len / math.tau
        slowed = (rope.high_freq_factor - turns) / (rope.high_freq_factor - rope.low_freq_factor)
    else:
        first, last = _yarn_ramp(rope, head_dim)
        slowed = (np.array(pairs, np.float64) - first) / ((last - first) or 0.001)
    slowed = np.clip(slowed, 0.0, 1.0)
    blended: Array = plain / rope.factor * slowed + plain * (1.0 - slowed)
    return blended


def _yarn_ramp(rope: Rope, head_dim: int) -> tuple[float, float]:
    """The pairs that turn beta_fast and beta_slow times within the original context."""
    first, last = (
        head_dim * _log(rope.original_max_seq_len / (turns * math.tau)) / (2 * _log(rope.theta))
        for turns in (rope.beta_fast, rope.beta_slow)
    )
    if rope.truncate:
        first, last = math.floor(first), math.ceil(last)
    return max(first, 0), min(last, head_dim - 1)


def read_rope(fields: Fields, max_seq_len: int) -> Rope:
    """Where transformers 4's and 5's spellings are both present, choose as transformers does."""
    key = "rope_scaling" if fields.get("rope_scaling") else "rope_parameters"
    scaling = fields.section(key)
    rope = Rope((scaling if scaling.given("rope_theta") else fields).number("rope_theta"))
    if any(part.number("partial_rotary_factor", 1.0) != 1.0 for part in (fields, scaling)):
        fields.unsupported("partial_rotary_factor is not supported. Whole heads must rotate.")
    kind = scaling.get("rope_type", scaling.get("type", "default"))
    if any(isinstance(value, dict) for value in scaling.values.values()):
        fields.unsupported(f"{key} differs by layer type, which is not supported.")
    elif kind == "linear":
        return replace(rope, scaling="linear", factor=scaling.number("factor"))
    elif kind in ("llama3", "yarn"):
        name = "original_max_position_embeddings"
        holder = fields if fields.given(name) else scaling
        rope = replace(
            rope, original_max_seq_len=holder.size(name, max_seq_len, most=MOST_POSITIONS)
        )
        return _llama3(rope, scaling) if kind == "llama3" else _yarn(rope, scaling, max_seq_len)
    elif kind != "default":
        fields.unsupported(
            f"{key} asks for {shown(kind)} rotary scaling. The supported kinds are linear, llama3 "
            f"and yarn. Remove {key} to convert the model for its unscaled context."
        )
    elif scaling.number("factor", 1.0) != 1.0:
        scaling.refuse("rope_type", "linear, llama3 or yarn, because a factor is given")
    return rope


def _llama3(rope: Rope, scaling: Fields) -> Rope:
    return replace(
        rope,
        scaling="llama3",
        factor=scaling.number("factor"),
        low_freq_factor=scaling.number("low_freq_factor", 1.0),
        high_freq_factor=scaling.number("high_freq_factor", 4.0),
    )


def _yarn(rope: Rope, scaling: Fields, max_seq_len: int) -> Rope:
    factor = scaling.number("factor", max_seq_len / rope.original_max_seq_len)

    def magnitude(weight: float) -> float:
        return 0.1 * weight * _log(factor) + 1.0 if factor > 1 else 1.0

    above, below = (scaling.number(key, 0, zero=True) for key in ("mscale", "mscale_all_dim"))
    implied = magnitude(above) / magnitude(below) if above and below else magnitude(1.0)
    return replace(
        rope,
        scaling="yarn",
        factor=factor,
        beta_fast=scaling.number("beta_fast", 0, zero=True) or 32.0,
        beta_slow=scaling.number("beta_slow", 0, zero=True) or 1.0,
        truncate=scaling.flag("truncate", True),
        attention_factor=scaling.number("attention_factor", implied),
    )
