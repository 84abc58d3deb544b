"""Transposition into a new, contiguous matrix."""

import numpy as np

from weightmill.dtypes import Array
from weightmill.tensors.kernels.backend import native, raw


def transpose(matrix: Array) -> Array:
    kernel = native("transpose")
    if kernel is None or matrix.itemsize not in (1, 2, 4):
        return transpose_twin(matrix)
    rows, columns = matrix.shape
    out = np.empty((columns, rows), matrix.dtype)
    kernel(raw(matrix), raw(out), rows, columns, matrix.itemsize)
    return out


def transpose_twin(matrix: Array) -> Array:
    return matrix.T.copy(order="C")
