"""A model's weights as float32, in bounded memory whatever the model's size."""

from collections.abc import Mapping, Sequence

import numpy as np

from weightmill.dtypes import NUMPY, Array
from weightmill.tensors.kernels.cast import cast
from weightmill.tensors.recipes.tensor import Tensor
from weightmill.tensors.recipes.views import Transposed

# Decoding a matrix a chunk at a time, in the processor's cache, takes about twice as long as
# reading a float32 copy from memory. So only small models are worth keeping.
KEPT_BYTES = 64 << 20


def _widened(values: Array) -> Array:
    return cast(values, NUMPY["F32"], check=False)


class Weights:
    """A matrix is decoded when it is first used, and kept while there is room.

    Nothing is evicted: layers are used in a cycle, so whatever went would be the next one needed.
    """

    def __init__(self, tensors: Mapping[str, Tensor], room: int) -> None:
        self._tensors = tensors
        self._kept: dict[str, Array] = {}
        self._room = room

    def vector(self, name: str) -> Array:
        if name not in self._kept:
            self._kept[name] = _widened(self._tensors[name].load())
        return self._kept[name]

    def rows(self, name: str, numbers: Sequence[int]) -> Array:
        table = self._tensors[name]
        rows = [table.read(range(number, number + 1), range(table.cols)) for number in numbers]
        return _widened(np.concatenate(rows))

    def apply(self, name: str, x: Array) -> Array:
        """Each row of `x` through the matrix, and its bias if it has one."""
        y = self._product(name, x)
        return y + self.vector(f"{name}.bias") if f"{name}.bias" in self._tensors else y

    def _product(self, name: str, x: Array) -> Array:
        matrix = self._tensors[name]
        # A matrix that is stored (in, out) is used as it lies, and never transposed in memory.
        stored = matrix.source if isinstance(matrix, Transposed) else matrix
        if name not in self._kept and self._room >= 4 * matrix.size:
            self._room -= 4 * matrix.size
            self._kept[name] = _widened(stored.read(range(stored.rows), range(stored.cols)))
        chunks = [self._kept[name]] if name in self._kept else map(_widened, stored.chunks())
        y, start = np.zeros((len(x), matrix.rows), np.float32), 0
        for chunk in chunks:
            span = slice(start, start + len(chunk))
            if stored is matrix:
                y[:, span] = x @ chunk.T
            else:
                y += x[:, span] @ chunk
            start = span.stop
        return y
