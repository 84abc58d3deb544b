"""A torch view: values at arbitrary strides in a storage."""

from dataclasses import dataclass

import numpy as np

from weightmill.dtypes import NUMPY, Array
from weightmill.tensors.recipes.tensor import CHUNK_ELEMENTS, Stored, Tensor
from weightmill.tensors.recipes.views import stack, transpose

_MOST_READ_AT_ONCE = 2 * CHUNK_ELEMENTS
_MOST_MATRICES_STACKED = 4096


@dataclass(frozen=True, eq=False)
class Strided(Tensor):
    source: Tensor  # one column: the storage, from the view's first element to its last
    strides: tuple[int, ...]

    def read(self, rows: range, cols: range) -> Array:
        window = np.empty((len(rows), len(cols)), NUMPY[self.dtype])
        row_starts, rest = np.zeros(len(rows), np.int64), np.arange(rows.start, rows.stop)
        for length, stride in zip(self.shape[-2::-1], self.strides[-2::-1], strict=True):
            rest, index = np.divmod(rest, length)
            row_starts += index * stride
        if window.size:
            self._gather(window, row_starts, np.arange(cols.start, cols.stop) * self.strides[-1])
        return window

    def _gather(self, window: Array, row_starts: Array, col_steps: Array) -> None:
        """Halve the window until it and the stretch of storage that it touches are small."""
        row_reach, col_reach = int(np.ptp(row_starts)), int(np.ptp(col_steps))
        if max(row_reach + col_reach, window.size) <= _MOST_READ_AT_ONCE:
            first = int(row_starts.min() + col_steps[0])
            stretch = self.source.read(range(first, first + row_reach + col_reach + 1), range(1))
            window[...] = stretch.reshape(-1)[row_starts[:, None] + (col_steps - first)]
        elif (row_reach, len(row_starts)) > (col_reach, len(col_steps)):
            half = len(row_starts) // 2
            self._gather(window[:half], row_starts[:half], col_steps)
            self._gather(window[half:], row_starts[half:], col_steps)
        else:
            half = len(col_steps) // 2
            self._gather(window[:, :half], row_starts, col_steps[:half])
            self._gather(window[:, half:], row_starts, col_steps[half:])


def extent(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    """How many elements of its storage a view spans."""
    if 0 in shape:
        return 0
    return 1 + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))


def view(
    name: str, dtype: str, shape: tuple[int, ...], strides: tuple[int, ...], path: str, offset: int
) -> Tensor:
    """The view whose first element is at this byte of the file."""
    if _is_row_major(shape, strides):
        return Stored(name, dtype, shape, path, offset)
    # Transposes are the common views, and have a step that reads them in wide bands.
    if len(shape) == 2 and strides[0] == 1 < strides[1]:
        return transpose(view(name, dtype, shape[::-1], strides[::-1], path, offset))
    if len(shape) == 3 and strides[1] == 1 < strides[2] and shape[0] <= _MOST_MATRICES_STACKED:
        step = strides[0] * NUMPY[dtype].itemsize
        offsets = (offset + index * step for index in range(shape[0]))
        return stack([view(name, dtype, shape[1:], strides[1:], path, at) for at in offsets])
    storage = Stored(name, dtype, (extent(shape, strides), 1), path, offset)
    return Strided(name, dtype, shape, storage, strides)


def _is_row_major(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    expected = 1
    for length, stride in zip(shape[::-1], strides[::-1], strict=True):
        if length != 1 and stride != expected:
            return 0 in shape
        expected *= length
    return True
