"""The lazy tensor, and the two kinds that have no inputs."""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from weightmill.dtypes import NAME, NUMPY, Array
from weightmill.errors import WeightmillError
from weightmill.tensors.kernels.columns import read_columns

# Small enough that a chunk stays in the processor's cache from one step to the next.
CHUNK_ELEMENTS = 1 << 19


@dataclass(frozen=True, eq=False)
class Tensor:
    """Values that can be read a window at a time.

    Every tensor reads as a matrix: the last axis is its columns, and all others are its rows.

    A step is a frozen subclass whose fields are tensors, tuples of tensors or plain values. Those
    fields and the code of its module make its key, so `read` may depend on nothing else. `name` is
    the source tensor's. It serves messages and groups tensors into layers, and is in no key.
    """

    name: str
    dtype: str
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * NUMPY[self.dtype].itemsize

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def cols(self) -> int:
        return self.shape[-1] if self.shape else 1

    @property
    def grain(self) -> int:
        """How many whole rows are best read at once."""
        return max(1, CHUNK_ELEMENTS // max(1, self.cols))

    def read(self, rows: range, cols: range) -> Array:
        """A C-contiguous window. Both ranges have step 1. The caller must not write to it."""
        raise NotImplementedError

    def chunks(self) -> Iterator[Array]:
        """All values in order, as matrices of whole rows, in bounded memory."""
        if self.size == 0:
            return
        rows, cols, grain = self.rows, range(self.cols), self.grain
        height = max(1, CHUNK_ELEMENTS // self.cols)
        for start in range(0, rows, grain):
            band = self.read(range(start, min(start + grain, rows)), cols)
            for top in range(0, len(band), height):
                yield band[top : top + height]

    def load(self) -> Array:
        """The whole tensor in its shape. Not bounded in memory."""
        return self.read(range(self.rows), range(self.cols)).reshape(self.shape)


@dataclass(frozen=True, eq=False)
class Stored(Tensor):
    """Row-major little-endian values in a file. Its key is the digest of its bytes."""

    path: str
    offset: int

    def read(self, rows: range, cols: range) -> Array:
        dtype = NUMPY[self.dtype]
        window = np.empty((len(rows), len(cols) * dtype.itemsize), np.uint8)
        stride = self.cols * dtype.itemsize
        start = self.offset + rows.start * stride + cols.start * dtype.itemsize
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            if len(cols) == self.cols:
                self._fill(descriptor, window.reshape(-1), start)
            else:
                for index in range(read_columns(descriptor, window, start, stride), len(rows)):
                    self._fill(descriptor, window[index], start + index * stride)
        finally:
            os.close(descriptor)
        return window.view(dtype)

    def _fill(self, descriptor: int, buffer: Array, offset: int) -> None:
        view = buffer.data
        while view:
            count = os.preadv(descriptor, [view], offset)
            if count == 0:
                raise WeightmillError(
                    f"{self.path} ends inside {self.name}: it is truncated, or changed while it "
                    "was being read."
                )
            view, offset = view[count:], offset + count


@dataclass(frozen=True, eq=False)
class Constant(Tensor):
    """A small table that we computed."""

    data: bytes

    def read(self, rows: range, cols: range) -> Array:
        matrix = np.frombuffer(self.data, NUMPY[self.dtype]).reshape(self.rows, self.cols)
        return np.ascontiguousarray(matrix[rows.start : rows.stop, cols.start : cols.stop])


def constant(name: str, values: Array) -> Constant:
    return Constant(name, NAME[values.dtype], values.shape, values.tobytes())
