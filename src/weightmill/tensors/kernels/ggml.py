"""ggml's Q8_0 and Q4_0: blocks of 32 along a row, each an f16 step and then the codes."""

from collections.abc import Callable

import numpy as np

from weightmill.dtypes import NUMPY, Array
from weightmill.tensors.kernels.backend import KIND, native, raise_fault, raw
from weightmill.tensors.kernels.cast import cast_twin, readable

BLOCK = 32
Q8_0_BYTES = 2 + BLOCK
Q4_0_BYTES = 2 + BLOCK // 2


def quantize_q8_0(matrix: Array) -> Array:
    """A row of bytes for each row. Raises NotFinite or Overflow."""
    return _quantize(matrix, 8, quantize_q8_0_twin)


def quantize_q4_0(matrix: Array) -> Array:
    """A row of bytes for each row. Raises NotFinite or Overflow."""
    return _quantize(matrix, 4, quantize_q4_0_twin)


def dequantize_q8_0(data: Array) -> Array:
    """A row of float32 for each row of bytes, at twice the speed of the gguf package."""
    blocks = data.reshape(-1, Q8_0_BYTES)
    values = blocks[:, 2:].view(np.int8).astype(np.float32)
    values *= blocks[:, :2].view(np.float16).astype(np.float32)
    return values.reshape(len(data), -1)


def _quantize(matrix: Array, bits: int, twin: Callable[[Array], Array]) -> Array:
    shape = _encoded_shape(matrix, Q8_0_BYTES if bits == 8 else Q4_0_BYTES)
    kernel = native("quantize_ggml")
    if kernel is None:
        return twin(matrix)
    matrix = readable(matrix)
    out = np.empty(shape, np.uint8)
    raise_fault(kernel(raw(matrix), KIND[matrix.dtype], raw(out), bits))
    return out


def quantize_q8_0_twin(matrix: Array) -> Array:
    blocks = cast_twin(matrix, NUMPY["F32"]).reshape(-1, BLOCK)
    steps = np.abs(blocks).max(axis=1, keepdims=True) / np.float32(127)
    inverses = _inverse(steps)
    scaled = blocks * np.where(np.isinf(inverses), np.float32(0), inverses)
    whole = np.trunc(scaled)
    # C's roundf: ties go away from zero.
    codes = whole + np.trunc(2 * (scaled - whole))
    return _joined(matrix, steps, codes.astype(np.int8).view(np.uint8))


def quantize_q4_0_twin(matrix: Array) -> Array:
    blocks = cast_twin(matrix, NUMPY["F32"]).reshape(-1, BLOCK)
    first_peak = np.abs(blocks).argmax(axis=1, keepdims=True)
    # Adding zero turns -0 into the +0 that ggml starts its search from.
    steps = (np.take_along_axis(blocks, first_peak, axis=1) + np.float32(0)) / np.float32(-8)
    inverses = _inverse(steps)
    with np.errstate(invalid="ignore"):
        shifted = np.where(np.isinf(inverses), np.float32(0), blocks * inverses + np.float32(8.5))
    codes = np.minimum(shifted, 15).astype(np.uint8)
    return _joined(matrix, steps, codes[:, : BLOCK // 2] | codes[:, BLOCK // 2 :] << 4)


def _inverse(steps: Array) -> Array:
    """Infinite for a step under 2^-128.

    ggml's codes are then undefined, and read back as zero whatever they are. We write zeros, as
    the gguf package does on x86-64.
    """
    with np.errstate(divide="ignore", over="ignore"):
        return np.where(steps == 0, np.float32(0), np.float32(1) / steps)


def _joined(matrix: Array, steps: Array, codes: Array) -> Array:
    blocks = np.concatenate([cast_twin(steps, NUMPY["F16"]).view(np.uint8), codes], axis=1)
    return blocks.reshape(_encoded_shape(matrix, blocks.shape[1]))


def _encoded_shape(matrix: Array, block_bytes: int) -> tuple[int, ...]:
    if matrix.shape[-1] % BLOCK:
        raise ValueError(f"a row of {matrix.shape[-1]} values is not whole blocks of {BLOCK}")
    return (*matrix.shape[:-1], matrix.shape[-1] // BLOCK * block_bytes)
