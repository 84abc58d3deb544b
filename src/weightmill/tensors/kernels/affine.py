"""MLX's affine quantisation: a scale and a bias for each group, and codes in a bit stream."""

import numpy as np

from weightmill.dtypes import NUMPY, Array
from weightmill.tensors.kernels.backend import KIND, native, raise_fault, raw
from weightmill.tensors.kernels.cast import cast, cast_twin
from weightmill.tensors.kernels.faults import Overflow

BITS = (2, 3, 4, 5, 6, 8)
GROUP_SIZES = (32, 64, 128)


def quantize_affine(
    matrix: Array, bits: int, group: int, dtype: str = "BF16"
) -> tuple[Array, Array, Array]:
    """U32 codes, scales and biases of the matrix rounded to `dtype`, which the last two have.

    Raises NotFinite or Overflow.
    """
    *outer, columns = matrix.shape
    if bits not in BITS or group not in GROUP_SIZES or columns % group:
        raise ValueError(f"cannot quantise rows of {columns} to {bits} bits in groups of {group}")
    if matrix.dtype != NUMPY[dtype]:
        matrix = cast(matrix, NUMPY[dtype])
    kernel = native("quantize_affine")
    if kernel is None:
        return quantize_affine_twin(matrix, bits, group)
    weight = np.empty((*outer, columns * bits // 32), np.uint32)
    scales = np.empty((*outer, columns // group), matrix.dtype)
    biases = np.empty_like(scales)
    buffers = map(raw, (matrix, weight, scales, biases))
    raise_fault(kernel(*buffers, bits, group, KIND[matrix.dtype]))
    return weight, scales, biases


def quantize_affine_twin(matrix: Array, bits: int, group: int) -> tuple[Array, Array, Array]:
    *outer, columns = matrix.shape
    groups = cast_twin(matrix, NUMPY["F32"]).reshape(-1, group)
    top = np.float32(2**bits - 1)
    low, high = groups.min(axis=1, keepdims=True), groups.max(axis=1, keepdims=True)
    with np.errstate(all="ignore"):
        step = np.maximum((high - low) / top, np.float32(1e-7))
        from_low = np.abs(low) > np.abs(high)
        edge = np.where(from_low, low, high)
        step = np.where(from_low, step, -step)
        # The step is adjusted so that zero falls on a code.
        zero = np.rint(edge / step)
        scales = np.where(zero != 0, edge / zero, step)
    if np.isinf(step).any() or np.isinf(zero).any():
        raise Overflow
    biases = np.where(zero != 0, edge, np.float32(0))
    codes = np.clip(np.rint((groups - biases) / scales), 0, top).astype(np.uint8)
    stream = np.unpackbits(codes.reshape(-1, 1), axis=1, count=bits, bitorder="little")
    weight = np.packbits(stream, bitorder="little").view(np.uint32)
    return (
        weight.reshape(*outer, columns * bits // 32),
        scales.astype(matrix.dtype).reshape(*outer, columns // group),
        biases.astype(matrix.dtype).reshape(*outer, columns // group),
    )


def dequantize_affine(weight: Array, scales: Array, biases: Array, bits: int, group: int) -> Array:
    """`code * scale + bias`, in F32. Only reading back needs this, so it has no C."""
    # Eight codes fill `bits` whole bytes.
    words = np.zeros((weight.nbytes // bits, 8), np.uint8)
    words[:, :bits] = raw(weight).reshape(-1, bits)
    shifts = np.arange(0, 8 * bits, bits, dtype=np.uint64)
    codes = (words.view(np.uint64) >> shifts).astype(np.uint8) & np.uint8(2**bits - 1)
    values = codes.reshape(-1, group).astype(np.float32)
    values *= scales.reshape(-1, 1).astype(np.float32)
    values += biases.reshape(-1, 1).astype(np.float32)
    return values.reshape(*scales.shape[:-1], scales.shape[-1] * group)
