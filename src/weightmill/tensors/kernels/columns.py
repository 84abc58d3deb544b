"""Reading a few columns of a matrix in a file, which takes a system call for each row."""

from weightmill.dtypes import Array
from weightmill.tensors.kernels.backend import native


def read_columns(descriptor: int, window: Array, offset: int, stride: int) -> int:
    """Fill the first rows of a matrix of bytes, and return how many. The caller reads the rest."""
    kernel = native("read_columns")
    return 0 if kernel is None else kernel(descriptor, window, *window.shape, offset, stride)
