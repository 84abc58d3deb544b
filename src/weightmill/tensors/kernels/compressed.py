"""The weights of compressed-tensors, with the roundings of llm-compressor in its order.

That computes in the matrix's own type: F32, F16 or BF16.
"""

from typing import NamedTuple

import ml_dtypes
import numpy as np

from weightmill.dtypes import NUMPY, Array
from weightmill.tensors.kernels.backend import KIND, native, raise_fault, raw
from weightmill.tensors.kernels.cast import cast, cast_twin

F32, E4M3 = NUMPY["F32"], NUMPY["F8_E4M3"]
FP8, INT4, FP4 = range(3)  # `enum format` in compressed.c
LARGEST_FP8 = 448
_SMALLEST_FP4_SCALE = 0.125  # in place of zero
_EPSILON = {F32: 2.0**-23, NUMPY["F16"]: 2.0**-10, NUMPY["BF16"]: 2.0**-7}  # likewise


class Scheme(NamedTuple):
    codes: int
    top: float  # what the largest magnitude under a scale is divided by
    group: int | None = None  # so many columns share a scale, or all
    height: int = 1  # and so many rows

    @property
    def bits(self) -> int:
        return 8 if self.codes == FP8 else 4

    def scales_shape(self, rows: int, cols: int) -> tuple[int, int]:
        return -(-rows // self.height), -(-cols // (self.group or cols))


SCHEMES = {
    "fp8_dynamic": Scheme(FP8, LARGEST_FP8),
    "fp8_block": Scheme(FP8, LARGEST_FP8, 128, 128),
    "w4a16": Scheme(INT4, 7.5, 128),
    "nvfp4a16": Scheme(FP4, 6, 16),
}


def compress(matrix: Array, scheme: Scheme, overall: float = 1.0) -> tuple[Array, Array]:
    """A row of bytes for each row, and the scales. Raises NotFinite.

    FP4's scales are FP8, and `overall` times too large. The others have the matrix's type.
    """
    rows, cols = matrix.shape
    group = scheme.group or cols
    if scheme.bits == 4 and cols % group:
        raise ValueError(f"a row of {cols} values is not whole groups of {group}")
    peaks = group_peaks(matrix, group)
    if scheme.height > 1:
        peaks = np.maximum.reduceat(peaks, range(0, rows, scheme.height))
    scales = cast(peaks / np.float32(scheme.top), matrix.dtype)
    steps = cast(scales, F32)
    if scheme.codes == FP4:
        with np.errstate(over="ignore"):
            scales = _as_fp8(steps * np.float32(overall))
        raw(scales)[raw(scales) == 0] = np.array(_SMALLEST_FP4_SCALE, E4M3).view(np.uint8)
        values = np.arange(128, dtype=np.uint8).view(E4M3).astype(F32)
        steps = (values / np.float32(overall)).take(scales.view(np.uint8))
    elif not steps.all():
        steps = np.where(steps == 0, np.float32(_EPSILON[matrix.dtype]), steps)
        scales = cast(steps, matrix.dtype)
    return _codes(matrix, steps.repeat(scheme.height, axis=0)[:rows], scheme.codes, group), scales


def overall_scale(peak: float, dtype: np.dtype[np.generic]) -> float:
    """FP4's global scale, which gives the group with this largest magnitude the largest scale."""
    with np.errstate(all="ignore"):
        # In F16 it overflows under 0.042. llm-compressor then takes 1, and most scales underflow.
        for kind in (dtype, F32):
            inverse = np.float32(1) / np.float32(peak)
            scale = (inverse.astype(kind).astype(F32) * np.float32(6 * LARGEST_FP8)).astype(kind)
            if np.isfinite(scale):
                return float(scale)
    return 1.0


def group_peaks(matrix: Array, group: int) -> Array:
    """The largest magnitude of each group of a row, as F32. The last may be short."""
    rows, cols = matrix.shape
    kernel = native("group_peaks")
    if kernel is None:
        return np.maximum.reduceat(np.abs(cast_twin(matrix, F32)), range(0, cols, group), axis=1)
    peaks = np.empty((rows, -(-cols // group)), F32)
    raise_fault(kernel(raw(matrix), KIND[matrix.dtype], raw(peaks), rows, cols, group))
    return peaks


def paired(codes: Array) -> Array:
    """Codes of four bits, two to a byte, with the first in the low half."""
    pairs: Array = codes[:, ::2] | codes[:, 1::2] << 4
    return pairs


def _as_fp8(values: Array) -> Array:
    return _codes(values, np.ones((len(values), 1), F32), FP8, values.shape[1]).view(E4M3)


def _codes(matrix: Array, steps: Array, codes: int, group: int) -> Array:
    rows, cols = matrix.shape
    kernel = native("compressed_codes")
    if kernel is None:
        return _codes_twin(matrix, steps.repeat(group, axis=1)[:, :cols], codes)
    out = np.empty((rows, cols if codes == FP8 else cols // 2), np.uint8)
    kernel(raw(matrix), KIND[matrix.dtype], raw(steps), raw(out), codes, rows, cols, group)
    return out


def _codes_twin(matrix: Array, steps: Array, codes: int) -> Array:
    with np.errstate(over="ignore"):
        quotients = np.ascontiguousarray(matrix, F32) / steps
    if codes == FP4:
        sizes = np.abs(quotients).clip(0, 6).astype(ml_dtypes.float4_e2m1fn).view(np.uint8)
        return paired(sizes | (quotients < 0).astype(np.uint8) << 3)
    low, high = (-LARGEST_FP8, LARGEST_FP8) if codes == FP8 else (-8, 7)
    rounded = quotients.clip(low, high).astype(matrix.dtype).astype(F32)
    if codes == FP8:
        return np.asarray(rounded, E4M3).view(np.uint8)
    return paired((np.rint(rounded) + 8).astype(np.uint8))
