"""The q8 of .pap: blocks of 32, each its largest magnitude as f16 and then int8 values."""

import numpy as np

from weightmill.dtypes import NUMPY, Array
from weightmill.tensors.kernels.backend import KIND, native, raise_fault, raw
from weightmill.tensors.kernels.cast import cast_twin, readable

BLOCK = 32
BLOCK_BYTES = 2 + BLOCK


def q8_bytes(count: int) -> int:
    """The encoded size of `count` values. The last block may be short."""
    return count + 2 * -(-count // BLOCK)


def quantize_q8(values: Array) -> Array:
    """The blocks of the flattened values, as bytes. Raises NotFinite or Overflow."""
    kernel = native("quantize_q8")
    if kernel is None:
        return quantize_q8_twin(values)
    values = readable(values)
    out = np.empty(q8_bytes(values.size), np.uint8)
    raise_fault(kernel(raw(values), KIND[values.dtype], out))
    return out


def quantize_q8_twin(values: Array) -> Array:
    flat = cast_twin(values, NUMPY["F32"]).reshape(-1)
    blocks = np.pad(flat, (0, -flat.size % BLOCK)).reshape(-1, BLOCK)
    scales = np.maximum(np.abs(blocks).max(axis=1, keepdims=True), np.float32(1e-12))
    out = np.empty((len(blocks), BLOCK_BYTES), np.uint8)
    out[:, :2] = cast_twin(scales, NUMPY["F16"]).view(np.uint8)
    # No clip is needed: the quotient is within [-1, 1].
    out[:, 2:] = np.rint(blocks / scales * np.float32(127)).astype(np.int8).view(np.uint8)
    return out.reshape(-1)[: q8_bytes(flat.size)]


def dequantize_q8(data: Array, count: int) -> Array:
    """The first `count` values of the blocks in `data`, as flat F32."""
    data = raw(data)[: q8_bytes(count)]
    if data.size < q8_bytes(count):
        raise ValueError(f"{data.size} bytes are too few for {count} q8 values")
    kernel = native("dequantize_q8")
    if kernel is None:
        return dequantize_q8_twin(data, count)
    out = np.empty(count, np.float32)
    kernel(data, raw(out))
    return out


def dequantize_q8_twin(data: Array, count: int) -> Array:
    blocks = np.pad(data, (0, -data.size % BLOCK_BYTES)).reshape(-1, BLOCK_BYTES)
    with np.errstate(invalid="ignore"):
        steps = blocks[:, :2].copy().view(np.float16).astype(np.float32) / np.float32(127)
        values: Array = blocks[:, 2:].view(np.int8).astype(np.float32) * steps
    return values.reshape(-1)[:count]
