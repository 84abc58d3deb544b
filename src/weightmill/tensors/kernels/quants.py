"""Every block encoding of ggml that we write, with the bytes of its `ggml_quantize_chunk`."""

import numpy as np

from weightmill.dtypes import NUMPY, Array
from weightmill.gguf_types import ENCODINGS
from weightmill.tensors.kernels.backend import KIND, native, raise_fault, raw
from weightmill.tensors.kernels.cast import cast_twin, readable
from weightmill.tensors.kernels.encoders import TWINS
from weightmill.tensors.kernels.faults import Overflow
from weightmill.tensors.kernels.ggml import quantize_q4_0, quantize_q8_0
from weightmill.tensors.kernels.grid_encoders import GRID_TWINS, ONLY_WEIGHTED
from weightmill.tensors.kernels.grids import grid_of

# No encoding reaches this. Far above it the searches overflow, and can end on a step of zero.
BEYOND_ALL = 2.0**29


def quantize(matrix: Array, encoding: str, importance: Array | None = None) -> Array:
    """A row of bytes for each row. Raises NotFinite or Overflow.

    `importance` has a weight for each column. Not every encoding uses it.
    """
    number, values, nbytes = ENCODINGS[encoding][:3]
    columns = matrix.shape[-1]
    if columns % values:
        raise ValueError(f"a row of {columns} values is not whole blocks of {values}")
    if importance is not None:
        if importance.size != columns:
            raise ValueError(f"{importance.size} importances do not fit {columns} columns")
        importance = cast_twin(importance.reshape(-1), NUMPY["F32"])
    elif encoding in ONLY_WEIGHTED:
        importance = np.ones(columns, np.float32)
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
        grid = grid_of(encoding).tables if encoding in GRID_TWINS else b""
        kind = KIND[rows.dtype]
        raise_fault(kernel(raw(rows), kind, weights, raw(out), number, *rows.shape, grid))
    else:
        out.reshape(-1, nbytes)[:] = _twin(rows, encoding, importance)
    return out


def _twin(matrix: Array, encoding: str, importance: Array | None) -> Array:
    rows = cast_twin(matrix, NUMPY["F32"])
    if np.abs(rows).max() >= BEYOND_ALL:
        raise Overflow
    spread = None if importance is None else np.broadcast_to(importance, rows.shape)
    with np.errstate(all="ignore"):
        fields = (TWINS | GRID_TWINS)[encoding](rows, spread)
    return np.concatenate([field.astype(np.uint8) for field in fields]).T
