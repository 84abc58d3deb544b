"""The twins of ggml's block encoders. encoders.h has the same in C.

An encoder takes float32 rows and an importance for each value, or None. It returns the fields of
a block in the order of their bytes, each with a column for every block.
"""

from collections.abc import Callable
from functools import partial, reduce

import numpy as np

from weightmill.dtypes import Array
from weightmill.tensors.kernels.faults import Overflow
from weightmill.tensors.kernels.searches import (
    NEGLIGIBLE,
    F,
    Trials,
    coded,
    extremes,
    first_best,
    fit_centred,
    fit_levels,
    fit_offset,
    fit_scales,
    fit_three_bits,
    level_codes,
    peak_of,
    reciprocal,
    rounded,
    total,
)

Fields = list[Array]
_DOUBLED_FP4 = np.array([0, 1, 2, 3, 4, 6, 8, 12], F)
WITH_IMPORTANCE = Trials(-0.9, 0.05, 37)
WITHOUT = {2: Trials(-0.5, 0.1, 16, False), 4: Trials(-1, 0.1, 21), 5: Trials(-0.5, 0.1, 16)}


def in_groups(rows: Array, size: int, block: int = 256) -> Array:
    """Indexed by place in the group, group in the block, and block."""
    return np.ascontiguousarray(rows.reshape(-1, block // size, size).T)


def in_order(codes: Array) -> Array:
    """From groups back to a column for each block."""
    return codes.astype(np.int32).transpose(1, 0, 2).reshape(-1, codes.shape[-1])


def packed(codes: Array, bits: int, apart: int) -> Array:
    """The low bits of each code. Those that share a byte are `apart` places from each other."""
    blocks = codes.shape[-1]
    planes = (codes & (1 << bits) - 1).reshape(-1, 8 // bits, apart, blocks).swapaxes(0, 1)
    shifted = (plane << bits * place for place, plane in enumerate(planes))
    packed: Array = reduce(np.bitwise_or, shifted).reshape(-1, blocks)
    return packed


def as_half(values: Array) -> tuple[Array, Array]:
    """The two bytes of each value as f16, and the value that they hold."""
    halves = values.reshape(-1).astype(np.float16)
    if not np.isfinite(halves).all():
        raise Overflow
    return halves.view(np.uint8).reshape(-1, 2).T, halves.astype(F)


def raised_importance(rows: Array, importance: Array, span: int, factor: int) -> Array:
    """Importance, raised for large values. `span` values share a variance."""
    squares = (rows * rows).reshape(-1, span)
    variance = F(factor) * total(squares.T) / F(span)
    weights: Array = importance * np.sqrt(variance[:, None] + squares).reshape(rows.shape)
    return weights


def _small(bits: int, offset: bool, rows: Array, importance: Array | None) -> Fields:
    """Q4_0, Q4_1, Q5_0 and Q5_1."""
    x, top, half = in_groups(rows, 32, 32), (1 << bits) - 1, 1 << bits - 1
    if importance is not None:
        w = in_groups(raised_importance(rows, importance, rows.shape[1], 1), 32, 32)
        if offset:
            step, low, codes = fit_offset(x, w, top, WITH_IMPORTANCE)
        else:
            step, codes = fit_centred(x, w, half)
    else:
        low, high = extremes(x)
        step = (high - low) / F(top) if offset else peak_of(x) / F(-half)
        inverse = reciprocal(step)
        codes = (x - low) * inverse + F(0.5) if offset else x * inverse + F(half + 0.5)
        # C leaves these codes undefined. On x86-64 they are zero.
        codes = np.where(np.isinf(inverse), F(0), np.minimum(codes, F(top)))
    codes = in_order(codes)
    return [
        as_half(step)[0],
        *([as_half(low)[0]] if offset else []),
        *([packed(codes >> 4, 1, 1)] if bits == 5 else []),
        packed(codes, 4, 16),
    ]


def _with_mins(bits: int, rows: Array, importance: Array | None) -> Fields:
    """Q2_K, Q4_K and Q5_K, whose groups each have a scale and a minimum to subtract."""
    size, most = (16, 15) if bits == 2 else (32, 63)
    x, top = in_groups(rows, size), (1 << bits) - 1
    if importance is None:
        w = np.abs(x) if bits == 2 else np.sqrt(total(x * x) / F(32)) + np.abs(x)
        steps, offsets, codes = fit_offset(x, w, top, WITHOUT[bits])
        (d, scales), (dmin, mins) = _evenly(steps, most), _evenly(-offsets, most)
    else:
        w = in_groups(raised_importance(rows, importance, 256, 1 if bits == 2 else 2), size)
        steps, offsets, codes = fit_offset(x, w, top, WITH_IMPORTANCE)
        d, scales = fit_scales(steps, total(w), most)
        dmin, mins = fit_scales(-offsets, total(w), most)
    # A code that wrapped spills into its neighbour's bits, so both are read back from the bytes.
    if bits == 2:
        table = (scales | mins << 4) & 0xFF
        scales, mins = table & 15, table >> 4
    else:
        both = np.stack([scales, mins])
        if importance is None or bits == 5:
            both = np.minimum(both, 63)
        heads, tails = (both[:, :4] | both[:, 4:] >> 4 << 6) & 0xFF, both[:, 4:] & 15
        table = np.concatenate([*heads, tails[0] | tails[1] << 4])
        scales, mins = np.concatenate([heads & 63, tails | heads >> 6 << 4], axis=1)
    (d_bytes, d), (dmin_bytes, dmin) = as_half(d), as_half(dmin)
    steps = d * scales.astype(F)
    final = coded((x + dmin * mins.astype(F)) / steps, 0, top)
    codes = in_order(np.where(steps != 0, final, codes))
    if bits == 2:
        return [table, packed(codes, 2, 32), d_bytes, dmin_bytes]
    fifth = [packed(codes >> 4, 1, 32)] if bits == 5 else []
    return [d_bytes, dmin_bytes, table, *fifth, packed(codes, 4, 32)]


def _evenly(values: Array, top: int) -> tuple[Array, Array]:
    """A step that gives the largest value the code `top`, and each value's code as a byte."""
    high = first_best(values, values)
    return high / F(top), np.where(high > 0, rounded(F(top) / high * values) & 0xFF, 0)


def _centred_codes(x: Array, steps: Array, searched: Array, half: int) -> Array:
    """Codes for the steps as they are stored. A group whose step is zero keeps the search's."""
    return in_order(np.where(steps != 0, coded(x / steps, -half, half - 1) + F(half), searched))


def _q3_k(rows: Array, importance: Array | None) -> Fields:
    x = in_groups(rows, 16)
    if importance is None:
        steps, codes = fit_three_bits(x)
        peak = peak_of(steps)
        inverse = F(-32) / peak
        scales = rounded(inverse * steps).astype(np.int8).clip(-32, 31) + 32
        d, scales = np.where(peak != 0, F(1) / inverse, F(0)), np.where(peak != 0, scales, 0)
    else:
        w = in_groups(raised_importance(rows, importance, 256, 2), 16)
        steps, codes = fit_centred(x, w, 4)
        d, scales = fit_centred(steps, total(w), 32)
    (d_bytes, d), scales = as_half(d), scales.astype(np.int32)
    codes = _centred_codes(x, d * (scales - 32).astype(F), codes, 4)
    table = [packed(scales, 4, 8), packed(scales >> 4, 2, 4)]
    return [packed(codes >> 2, 1, 32), packed(codes, 2, 32), *table, d_bytes]


def _q6_k(rows: Array, importance: Array | None) -> Fields:
    x = in_groups(rows, 16)
    steps, codes = fit_centred(x, x * x if importance is None else in_groups(importance, 16), 32)
    peak = peak_of(steps)
    used, inverse = np.abs(peak) >= NEGLIGIBLE, F(-128) / peak
    d_bytes, d = as_half(np.where(used, F(1) / inverse, F(0)))
    scales = np.minimum(rounded(inverse * steps), 127).astype(np.int8) * used
    codes = _centred_codes(x, d * scales.astype(F), codes, 32) * used
    return [packed(codes, 4, 64), packed(codes >> 4, 2, 32), scales, d_bytes]


def _iq4(block: int, rows: Array, importance: Array | None) -> Fields:
    """IQ4_NL, and IQ4_XS, whose blocks of 256 have a scale for each group."""
    x = in_groups(rows, 32, block)
    w = (
        x * x
        if importance is None
        else in_groups(raised_importance(rows, importance, block, 2), 32, block)
    )
    d = steps = fit_levels(x, w)
    table = []
    if block == 256:
        d = -peak_of(steps) / F(32)
        scales = coded(reciprocal(d) * steps, -32, 31)
        steps, scales = d * scales, scales.astype(np.int32) + 32
        table = [packed(scales >> 4, 2, 1), packed(scales, 4, 1)]
    return [as_half(d)[0], *table, packed(in_order(level_codes(reciprocal(steps) * x)), 4, 16)]


def _ternary(in_trits: bool, rows: Array, importance: Array | None) -> Fields:
    """TQ1_0 and TQ2_0: -1, 0 or 1 times the block's largest magnitude."""
    x = rows.reshape(-1, 256).T
    d = np.abs(x).max(axis=0)
    scaled = x * np.where(np.isinf(F(1) / d), F(0), F(1) / d)
    codes = 1 + (scaled >= 0.5).astype(np.int32) - (scaled <= -0.5)
    if not in_trits:
        return [packed(codes, 2, 32), as_half(d)[0]]
    fields: Fields = []
    for part, nbytes in zip(np.split(codes, [160, 240]), (32, 16, 4), strict=True):
        # Five digits in base 3, as a fraction of 256 that is rounded up.
        digits = part.reshape(-1, nbytes, len(d))
        number = (digits * 3 ** (4 - np.arange(len(digits)))[:, None, None]).sum(axis=0)
        fields.append((number * 256 + 242) // 243)
    return [*fields, as_half(d)[0]]


def _mxfp4(rows: Array, importance: Array | None) -> Fields:
    x = rows.reshape(-1, 32).T
    fraction, above = np.frexp(np.abs(x).max(axis=0))
    # ggml floors log2f, which rounds up to a whole number from just below a power of two.
    rounds_up = above.astype(F) - (F(1) - fraction) * F(1.442695) == above
    exponent = np.minimum(np.where(fraction == 0, 0, (above + rounds_up + 124) & 0xFF), 254)
    levels = _DOUBLED_FP4[:, None, None] * np.ldexp(F(1), exponent - 128)
    codes = np.abs(levels - np.abs(x)).argmin(axis=0)
    return [exponent[None], packed(codes | ((codes != 0) & (x < 0)) << 3, 4, 16)]


TWINS: dict[str, Callable[[Array, Array | None], Fields]] = {
    "q4_0": partial(_small, 4, False),
    "q4_1": partial(_small, 4, True),
    "q5_0": partial(_small, 5, False),
    "q5_1": partial(_small, 5, True),
    "q2_k": partial(_with_mins, 2),
    "q3_k": _q3_k,
    "q4_k": partial(_with_mins, 4),
    "q5_k": partial(_with_mins, 5),
    "q6_k": _q6_k,
    "iq4_nl": partial(_iq4, 32),
    "iq4_xs": partial(_iq4, 256),
    "tq1_0": partial(_ternary, True),
    "tq2_0": partial(_ternary, False),
    "mxfp4": _mxfp4,
}
