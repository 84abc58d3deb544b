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


def frequencies(rope: Rope, head_dim: int, length: int = 0) -> Array:
    """The angle that each pair turns by per position in a text of this length, in float64.

    cos and sin are also multiplied by `rope.attention_factor`.
    """
    head_dim = rope.width(head_dim)
    pairs = range(head_dim // 2)
    theta = Decimal(rope.theta)
    plain = np.array([float(EXACT.power(theta, EXACT.divide(-2 * i, head_dim))) for i in pairs])
    if rope.scaling == "none":
        return plain
    if rope.scaling == "longrope":
        is_long = length > rope.original_max_seq_len
        divided: Array = plain / np.array(rope.long_factors if is_long else rope.short_factors)
        return divided
    if rope.scaling == "linear":
        slowed = np.ones_like(plain)
    elif rope.scaling == "llama3":
        turns = plain * rope.original_max_seq_len / math.tau
        blend = rope.high_freq_factor - rope.low_freq_factor  # 0 in Llama 4 Scout
        slowed = (rope.high_freq_factor - turns) / (blend or 1e-30)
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


def read_rope(
    fields: Fields,
    max_seq_len: int,
    *,
    partial: str | None = None,
    layer_type: str | None = None,
    theta: str | float = "rope_theta",
) -> Rope:
    """Where transformers 4's and 5's spellings are both present, choose as transformers does.

    `theta` is transformers 4's key for the base, or the base that it takes. `partial` is its key
    for the part of a head that rotates, in a family that has one. `layer_type` is for a family
    with parameters for "full_attention" and for "sliding_attention"; transformers 4's scaling is
    the former's.
    """
    key = "rope_scaling" if fields.get("rope_scaling") else "rope_parameters"
    fields.known("rope_scaling", "rope_parameters")
    base = fields.number(theta) if isinstance(theta, str) else theta
    scaling = fields.section(key)
    if layer_type == "sliding_attention" or (layer_type and key == "rope_parameters"):
        scaling = fields.section("rope_parameters").section(layer_type)
    part = partial or "partial_rotary_factor"
    fraction = fields.number(part, fields.defaults.get(part, 1))
    rope = Rope(
        scaling.number("rope_theta", base),
        fraction=scaling.number("partial_rotary_factor", fraction),
    )
    if rope.fraction != 1 and not partial:
        fields.unsupported("partial_rotary_factor is not supported. Whole heads must rotate.")
    kind = scaling.get("rope_type", scaling.get("type", "default"))
    if kind in ("su", "yarn") and scaling.given("long_factor"):  # Phi-3's first names for it
        kind = "longrope"
    if any(isinstance(value, dict) for value in scaling.values.values()):
        fields.unsupported(f"{key} differs by layer type, which is not supported.")
    elif kind == "linear":
        return replace(rope, scaling="linear", factor=scaling.number("factor"))
    elif isinstance(kind, str) and kind in _SCALED:
        name = "original_max_position_embeddings"
        scaling.known(name)
        holder = fields if fields.given(name) else scaling
        rope = replace(
            rope, original_max_seq_len=holder.size(name, max_seq_len, most=MOST_POSITIONS)
        )
        return _SCALED[kind](rope, scaling, max_seq_len)
    elif kind == "dynamic":  # It acts only beyond the declared context.
        scaling.known("factor", "original_max_position_embeddings")
    elif kind not in ("default", "mrope"):  # The second is the first with mrope_section.
        fields.unsupported(
            f"{key} asks for {shown(kind)} rotary scaling. The supported kinds are linear, "
            f"dynamic, llama3, yarn and longrope. Remove {key} to convert the model for its "
            "unscaled context."
        )
    elif scaling.number("factor", 1.0) != 1.0:
        scaling.refuse("rope_type", "linear, llama3 or yarn, because a factor is given")
    return rope


def reach(rope: Rope | None, declared: int) -> int:
    """The longest context that the scaling is for, where config.json may still have the old one."""
    if rope is None or rope.scaling not in ("linear", "yarn"):
        return declared
    stretched = (rope.original_max_seq_len or declared) * rope.factor
    return max(declared, int(min(stretched, MOST_POSITIONS)))


def _llama3(rope: Rope, scaling: Fields, max_seq_len: int) -> Rope:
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


def _longrope(rope: Rope, scaling: Fields, max_seq_len: int) -> Rope:
    original = max(rope.original_max_seq_len, 2)
    factor = max(scaling.number("factor", max_seq_len / original), 1.0)
    implied = math.sqrt(1 + _log(factor) / _log(original))
    return replace(
        rope,
        scaling="longrope",
        short_factors=scaling.numbers("short_factor"),
        long_factors=scaling.numbers("long_factor"),
        attention_factor=scaling.number("attention_factor", implied),
    )


_SCALED = {"llama3": _llama3, "yarn": _yarn, "longrope": _longrope}
