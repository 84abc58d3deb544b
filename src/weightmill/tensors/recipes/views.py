"""Steps that move values without changing them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

import numpy as np

from weightmill.dtypes import NUMPY, Array
from weightmill.tensors.kernels.transpose import transpose as transpose_matrix
from weightmill.tensors.recipes.tensor import CHUNK_ELEMENTS, Constant, Stored, Tensor

# A band of a transposed matrix costs one pass over the source's rows, so bands are wide. Three
# are in memory at once: the last one, and this one before and after transposing.
BAND_BYTES = 48 << 20


def _shifted(span: range, by: int) -> range:
    return range(span.start + by, span.stop + by)


@dataclass(frozen=True, eq=False)
class Window(Tensor):
    source: Tensor
    first_row: int
    first_col: int

    @property
    def grain(self) -> int:
        return self.source.grain

    def read(self, rows: range, cols: range) -> Array:
        return self.source.read(_shifted(rows, self.first_row), _shifted(cols, self.first_col))


@dataclass(frozen=True, eq=False)
class Reshaped(Tensor):
    source: Tensor

    def read(self, rows: range, cols: range) -> Array:
        width = self.source.cols
        start, stop = rows.start * self.cols, rows.stop * self.cols
        first = start // width
        flat = self.source.read(range(first, -(-stop // width)), range(width)).reshape(-1)
        matrix = flat[start - first * width : stop - first * width].reshape(len(rows), self.cols)
        return np.ascontiguousarray(matrix[:, cols.start : cols.stop])


@dataclass(frozen=True, eq=False)
class Transposed(Tensor):
    source: Tensor

    @property
    def grain(self) -> int:
        # A step beneath this one may hold its own copies of the band, as float32.
        size = NUMPY[self.dtype].itemsize if isinstance(self.source, Stored) else 6
        return max(1, BAND_BYTES // (size * max(1, self.cols)))

    def read(self, rows: range, cols: range) -> Array:
        return transpose_matrix(self.source.read(cols, rows))


@dataclass(frozen=True, eq=False)
class Taken(Tensor):
    source: Tensor
    order: bytes  # int64 row numbers

    def read(self, rows: range, cols: range) -> Array:
        wanted = np.frombuffer(self.order, np.int64)[rows.start : rows.stop]
        window = np.empty((len(rows), len(cols)), NUMPY[self.dtype])
        # Rows that lie near each other in the source are read together.
        reach = max(1, CHUNK_ELEMENTS // max(1, len(cols)))
        blocks = wanted // reach
        for block in set(blocks.tolist()):
            places = np.flatnonzero(blocks == block)
            near = wanted[places]
            first, last = int(near.min()), int(near.max())
            window[places] = self.source.read(range(first, last + 1), cols)[near - first]
        return window


@dataclass(frozen=True, eq=False)
class TakenColumns(Tensor):
    source: Tensor
    order: bytes  # int64 column numbers

    def read(self, rows: range, cols: range) -> Array:
        wanted = np.frombuffer(self.order, np.int64)[cols.start : cols.stop]
        return np.take(self.source.read(rows, range(self.source.cols)), wanted, axis=1)


@dataclass(frozen=True, eq=False)
class Concatenated(Tensor):
    sources: tuple[Tensor, ...]

    @property
    def grain(self) -> int:
        return min(self.sources[0].grain, max(1, self.sources[0].rows))

    def read(self, rows: range, cols: range) -> Array:
        windows, first = [], 0
        for source in self.sources:
            overlap = range(max(rows.start - first, 0), min(rows.stop - first, source.rows))
            if overlap:
                windows.append(source.read(overlap, cols).astype(NUMPY[self.dtype], copy=False))
            first += source.rows
        return windows[0] if len(windows) == 1 else np.concatenate(windows)


def reshape(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    if math.prod(shape) != tensor.size:
        raise ValueError(f"{tensor.name}: cannot reshape {tensor.shape} to {shape}")
    if shape == tensor.shape:
        return tensor
    if isinstance(tensor, Stored | Constant):
        return replace(tensor, shape=shape)
    if shape[-1:] == (tensor.cols,):
        return Window(tensor.name, tensor.dtype, shape, tensor, 0, 0)
    return Reshaped(tensor.name, tensor.dtype, shape, tensor)


def slice_rows(tensor: Tensor, start: int, stop: int) -> Tensor:
    """Rows `start` to `stop` as a matrix. Expert e of a stack is rows e * out to (e + 1) * out."""
    if not 0 <= start <= stop <= tensor.rows:
        raise ValueError(f"{tensor.name}: no rows {start} to {stop} in {tensor.shape}")
    if isinstance(tensor, Transposed):
        return transpose(slice_cols(tensor.source, start, stop))
    return Window(tensor.name, tensor.dtype, (stop - start, tensor.cols), tensor, start, 0)


def slice_cols(tensor: Tensor, start: int, stop: int) -> Tensor:
    """`tensor[..., start:stop]`."""
    if not 0 <= start <= stop <= tensor.cols:
        raise ValueError(f"{tensor.name}: no columns {start} to {stop} in {tensor.shape}")
    return Window(tensor.name, tensor.dtype, (*tensor.shape[:-1], stop - start), tensor, 0, start)


def transpose(tensor: Tensor) -> Tensor:
    """The transpose of the tensor as a matrix."""
    if isinstance(tensor, Transposed):
        return reshape(tensor.source, (tensor.cols, tensor.rows))
    return Transposed(tensor.name, tensor.dtype, (tensor.cols, tensor.rows), tensor)


def take(tensor: Tensor, order: Sequence[int] | Array) -> Tensor:
    """`tensor[order]` of a matrix or a vector: a permutation, a repetition, or both."""
    index = np.asarray(order, np.int64)
    if len(index) == tensor.shape[0] and np.array_equal(index, np.arange(len(index))):
        return tensor
    if len(tensor.shape) == 1:
        return reshape(take(reshape(tensor, (tensor.size, 1)), index), (len(index),))
    return Taken(tensor.name, tensor.dtype, (len(index), tensor.cols), tensor, index.tobytes())


def take_cols(tensor: Tensor, order: Sequence[int] | Array) -> Tensor:
    """`tensor[..., order]`."""
    index = np.asarray(order, np.int64)
    if np.array_equal(index, np.arange(tensor.cols)):
        return tensor
    shape = (*tensor.shape[:-1], len(index))
    return TakenColumns(tensor.name, tensor.dtype, shape, tensor, index.tobytes())


def permutation(shape: Sequence[int], axes: Sequence[int]) -> Array:
    """The order, for `take` or `take_cols`, that views an axis as `shape` and transposes it."""
    return np.arange(math.prod(shape)).reshape(shape).transpose(axes).reshape(-1)


def split(tensor: Tensor, *sizes: int) -> list[Tensor]:
    """Consecutive runs of a matrix's rows, or of a vector's values."""
    cut = slice_cols if len(tensor.shape) == 1 else slice_rows
    return [cut(tensor, start, stop) for start, stop in pairwise(accumulate(sizes, initial=0))]


def unstack(tensor: Tensor) -> list[Tensor]:
    """The matrices along the first of three axes."""
    return split(tensor, *[tensor.shape[1]] * tensor.shape[0])


def concatenate(tensors: Sequence[Tensor]) -> Tensor:
    """The rows of each tensor in turn, as a matrix. Mixed types widen to float32."""
    first = tensors[0]
    if any(tensor.cols != first.cols for tensor in tensors):
        raise ValueError(f"{first.name}: cannot concatenate rows of different lengths")
    dtype = first.dtype if all(tensor.dtype == first.dtype for tensor in tensors) else "F32"
    shape = (sum(tensor.rows for tensor in tensors), first.cols)
    return Concatenated(first.name, dtype, shape, tuple(tensors))


def stack(tensors: Sequence[Tensor]) -> Tensor:
    """Tensors of one shape along a new first axis."""
    return replace(concatenate(tensors), shape=(len(tensors), *tensors[0].shape))
