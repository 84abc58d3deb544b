"""Every block encoding of ggml that we write, with the bytes of its `ggml_quantize_chunk`."""

from typing import NamedTuple

import numpy as np

from weightmill.dtypes import NUMPY, Array
from weightmill.tensors.kernels.backend import KIND, native, raise_fault, raw
from weightmill.tensors.kernels.cast import cast_twin, readable
from weightmill.tensors.kernels.encoders import TWINS
from weightmill.tensors.kernels.faults import Overflow
from weightmill.tensors.kernels.ggml import quantize_q4_0, quantize_q8_0


class Encoding(NamedTuple):
    number: int  # In ggml's `enum ggml_type`.
    values: int  # In a block.
    nbytes: int  # Of a block.


ENCODINGS = {
    "q4_0": Encoding(2, 32, 18),
    "q4_1": Encoding(3, 32, 20),
    "q5_0": Encoding(6, 32, 22),
    "q5_1": Encoding(7, 32, 24),
    "q8_0": Encoding(8, 32, 34),
    "q2_k": Encoding(10, 256, 84),
    "q3_k": Encoding(11, 256, 110),
    "q4_k": Encoding(12, 256, 144),
    "q5_k": Encoding(13, 256, 176),
    "q6_k": Encoding(14, 256, 210),
    "iq4_nl": Encoding(20, 32, 18),
    "iq4_xs": Encoding(23, 256, 136),
}
# No encoding reaches this. Far above it the searches overflow, and can end on a step of zero.
BEYOND_ALL = 2.0**29


def quantize(matrix: Array, encoding: str, importance: Array | None = None) -> Array:
    """A row of bytes for each row. Raises NotFinite or Overflow.

    `importance` has a weight for each column. q8_0 makes no use of it.
    """
    number, values, nbytes = ENCODINGS[encoding]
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
