"""The values that a quantised tensor's stored scales let each group take."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from weightmill.dtypes import Array
from weightmill.tensors.recipes.affine import Packed

F16_RELATIVE = 2.0**-11
F16_SMALLEST = 2.0**-25  # half the spacing of subnormal numbers
BF16_RELATIVE = 2.0**-8
IQ4_LEVELS = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113])
FP4_LEVELS = np.array([-6, -4, -3, -2, -1.5, -1, -0.5, 0, 0.5, 1, 1.5, 2, 3, 4, 6])


@dataclass(frozen=True)
class Scales:
    """A value is `offset + step * level`. Each array but `levels` has a row for each group."""

    levels: Array  # ascending
    step: Array
    offset: Array | float = 0.0
    # An encoder may choose the codes first and round its scales after. These bound that rounding.
    step_error: Array | float = 0.0  # as a share of the step
    offset_error: Array | float = 0.0


def of_affine(matrix: Packed, rows: range) -> Scales:
    step, offset = (
        part.read(rows, range(part.cols)).astype(np.float32).reshape(-1, 1)
        for part in (matrix.scales, matrix.biases)
    )
    # Twice, since some releases of MLX also divide in the weights' own type.
    error = 2 * (_half_error(step) if matrix.scales.dtype == "F16" else BF16_RELATIVE)
    return Scales(np.arange(1 << matrix.bits), step, offset, error)


def _half(blocks: Array, place: int) -> Array:
    return np.ascontiguousarray(blocks[:, place:][:, :2]).view("<f2").astype(np.float32)


def _half_error(stored: Array) -> Array:
    """What a number that is stored in f16 may have been off by, as a share of it."""
    error: Array = np.maximum(F16_SMALLEST / np.maximum(np.abs(stored), F16_SMALLEST), F16_RELATIVE)
    return error


def _column(values: Array) -> Array:
    return values.reshape(-1, 1)


def _plain(levels: Array, place: int, blocks: Array) -> Scales:
    step = _half(blocks, place)
    return Scales(levels, step, step_error=_half_error(step))


def _with_offset(bits: int, blocks: Array) -> Scales:
    step, offset = _half(blocks, 0), _half(blocks, 2)
    offset_error = np.maximum(np.abs(offset) * F16_RELATIVE, F16_SMALLEST)
    return Scales(np.arange(1 << bits), step, offset, _half_error(step), offset_error)


def _mxfp4(blocks: Array) -> Scales:
    return Scales(FP4_LEVELS, np.ldexp(np.float32(1), blocks[:, :1].astype(np.int32) - 127))


def _q2_k(blocks: Array) -> Scales:
    step, offset = (
        _half(blocks, 80) * (blocks[:, :16] & 15),
        _half(blocks, 82) * (blocks[:, :16] >> 4),
    )
    return Scales(np.arange(4), _column(step), _column(-offset))


def _q3_k(blocks: Array) -> Scales:
    low, high = blocks[:, 96:104], blocks[:, 104:108]
    tops = np.hstack([high >> shift & 3 for shift in (0, 2, 4, 6)])
    sixes = (np.hstack([low & 15, low >> 4]) | tops << 4).view(np.int8) - 32
    return Scales(np.arange(-4, 4), _column(_half(blocks, 108) * sixes))


def _with_mins(bits: int, blocks: Array) -> Scales:
    """Q4_K and Q5_K. The last four scales and minima keep their top bits with the first four."""
    scales, mins, rest = blocks[:, 4:8], blocks[:, 8:12], blocks[:, 12:16]
    step = _half(blocks, 0) * np.hstack([scales & 63, rest & 15 | scales >> 6 << 4])
    offset = _half(blocks, 2) * np.hstack([mins & 63, rest >> 4 | mins >> 6 << 4])
    return Scales(np.arange(1 << bits), _column(step), _column(-offset))


def _q6_k(blocks: Array) -> Scales:
    step = _half(blocks, 208) * blocks[:, 192:208].view(np.int8)
    return Scales(np.arange(-32, 32), _column(step))


def _iq4_xs(blocks: Array) -> Scales:
    group, whole = np.arange(8, dtype=np.uint8), _half(blocks, 0)
    low = blocks[:, 4 + group // 2] >> group % 2 * 4 & 15
    high = blocks[:, 2 + group // 4] >> group % 4 * 2 & 3
    step = whole * ((low | high << 4).astype(np.int8) - 32)
    return Scales(IQ4_LEVELS, _column(step), step_error=_column(_half_error(whole).repeat(8)))


# From a row of bytes for each block, for the ggml types that round each value by itself.
OF_BLOCKS: dict[str, Callable[[Array], Scales]] = {
    "q8_0": partial(_plain, np.arange(-127, 128), 0),
    "q5_0": partial(_plain, np.arange(-16, 16), 0),
    "q4_0": partial(_plain, np.arange(-8, 8), 0),
    "iq4_nl": partial(_plain, IQ4_LEVELS, 0),
    "tq2_0": partial(_plain, np.arange(-1, 2), -2),
    "tq1_0": partial(_plain, np.arange(-1, 2), -2),
    "q5_1": partial(_with_offset, 5),
    "q4_1": partial(_with_offset, 4),
    "mxfp4": _mxfp4,
    "q6_k": _q6_k,
    "q5_k": partial(_with_mins, 5),
    "q4_k": partial(_with_mins, 4),
    "q3_k": _q3_k,
    "q2_k": _q2_k,
    "iq4_xs": _iq4_xs,
}
