"""Every block encoding of ggml that we write, with the bytes of its `ggml_quantize_chunk`."""

import numpy as np

from weightmill.dtypes import NUMPY, Array
from weightmill.gguf_types import ENCODINGS
from weightmill.tensors.kernels.backend import KIND, native, raise_fault, raw
from weightmill.tensors.kernels.cast import cast_twin, readable
from weightmill.tensors.kernels.encoders import TWINS
from weightmill.tensors.kernels.faults import Overflow
from weightmill.tensors.kernels.ggml import quantize_q4_0, quantize_q8_0

# No encoding reaches this. Far above it the searches overflow, and can end on a step of zero.
BEYOND_ALL = 2.0**29


def quantize(matrix: Array, encoding: str, importance: Array | None = None) -> Array:
    """A row of bytes for each row. Raises NotFinite or Overflow.

    `importance` has a weight for each column. q8_0 makes no use of it.
    """
    number, values, nbytes = ENCODINGS[encoding][:3]
    columns = matrix.shape[-1]
    if columns % values:
        raise ValueError(f"a row of {columns} values is not whole blocks of {values}")
    if importance is not None:
        if importance.size != columns:
            raise ValueError(f"{importance.size} importances do not fit {columns} columns")
        importance = cast_twin(importance.reshape(-1), NUMPY["F32"])
    if encoding == "q8_0":
        return quantize_q8_0(matrix)
    if encoding == "q4_0" and importance is None:
        return quantize_q4_0(matrix)
    out = np.empty((*matrix.shape[:-1], columns // values * nbytes), np.uint8)
    if out.size == 0:
        return out
    rows = readable(matrix).reshape(-1, columns)
    if kernel := native("quantize"):
        weights = b"" if importance is None else raw(importance)
        raise_fault(kernel(raw(rows), KIND[rows.dtype], weights, raw(out), number, *rows.shape))
    else:
        out.reshape(-1, nbytes)[:] = _twin(rows, encoding, importance)
    return out


def _twin(matrix: Array, encoding: str, importance: Array | None) -> Array:
    rows = cast_twin(matrix, NUMPY["F32"])
    if np.abs(rows).max() >= BEYOND_ALL:
        raise Overflow
    spread = None if importance is None else np.broadcast_to(importance, rows.shape)
    with np.errstate(all="ignore"):
        fields = TWINS[encoding](rows, spread)
    return np.concatenate([field.astype(np.uint8) for field in fields]).T
