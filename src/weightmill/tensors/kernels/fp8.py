"""FP8 codes times their block's scale, as BF16: one F32 multiply and one rounding."""

from functools import cache
from typing import Any

import numpy as np

from weightmill.dtypes import NUMPY, Array
from weightmill.tensors.kernels.backend import native, raw

TYPES = (NUMPY["F8_E4M3"], NUMPY["F8_E4M3FNUZ"], NUMPY["F8_E5M2"])

# Processors disagree on the sign and payload of a NaN product, so one pattern stands for all:
# the one that torch writes for a contiguous tensor on x86-64.
NAN_BITS = 0xFFFF


def widen_fp8(codes: Array, scales: Array, block: tuple[int, int]) -> Array:
    """`codes[0, 0]` is the corner of the block of `scales[0, 0]`. NaN and infinity pass."""
    rows, columns = codes.shape
    down, across = -(-rows // block[0]), -(-columns // block[1])
    scales = scales[:down, :across].astype(np.float32, copy=False)
    if scales.shape != (down, across):
        raise ValueError(f"{scales.shape} scales do not cover {codes.shape} in blocks of {block}")
    kernel = native("widen_fp8")
    if kernel is None:
        return widen_fp8_twin(codes, scales, block)
    out = np.empty(codes.shape, NUMPY["BF16"])
    kernel(raw(codes), TYPES.index(codes.dtype), raw(scales), raw(out), rows, columns, *block)
    return out


def widen_fp8_twin(codes: Array, scales: Array, block: tuple[int, int]) -> Array:
    rows, columns = codes.shape
    spread = scales[:, np.arange(columns) // block[1]][np.arange(rows) // block[0]]
    with np.errstate(all="ignore"):
        product = _values(codes.dtype)[codes.view(np.uint8)] * spread
        out: Array = product.astype(NUMPY["BF16"], order="C")
    out.view(np.uint16)[np.isnan(product)] = NAN_BITS
    return out


@cache
def _values(dtype: np.dtype[Any]) -> Array:
    """What each of the 256 codes means."""
    return np.arange(256, dtype=np.uint8).view(dtype).astype(np.float32)
