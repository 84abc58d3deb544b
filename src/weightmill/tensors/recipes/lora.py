"""Adding an adapter's low-rank product to a weight."""

from dataclasses import dataclass

import numpy as np

from weightmill.dtypes import Array
from weightmill.tensors.kernels.lora import add_low_rank
from weightmill.tensors.recipes.tensor import CHUNK_ELEMENTS, Tensor


@dataclass(frozen=True, eq=False)
class LowRank(Tensor):
    """`base + scale * (left @ right)` in float32. No value depends on the window that is read."""

    base: Tensor
    left: Tensor  # (rows, rank)
    right: Tensor  # (rank, cols)
    scale: float

    @property
    def grain(self) -> int:
        # Each window reads `right` again, so it should be no smaller, within reason.
        return max(self.base.grain, min(self.right.rows, 4 * CHUNK_ELEMENTS // max(1, self.cols)))

    def read(self, rows: range, cols: range) -> Array:
        rank = range(self.right.rows)
        left, right = self.left.read(rows, rank), self.right.read(rank, cols)
        return add_low_rank(self.base.read(rows, cols), left, right, self.scale)


@dataclass(frozen=True, eq=False)
class EveryNthColumn(Tensor):
    """`source[:, first::step]`, which is how PEFT interleaves the factors of stacked experts."""

    source: Tensor
    first: int
    step: int

    def read(self, rows: range, cols: range) -> Array:
        window = self.source.read(rows, range(self.source.cols))[:, self.first :: self.step]
        return np.ascontiguousarray(window[:, cols.start : cols.stop])


def low_rank(base: Tensor, left: Tensor, right: Tensor, scale: float) -> Tensor:
    return LowRank(base.name, "F32", base.shape, base, left, right, scale)


def every_nth_column(matrix: Tensor, first: int, step: int) -> Tensor:
    shape = (matrix.rows, len(range(first, matrix.cols, step)))
    return EveryNthColumn(matrix.name, matrix.dtype, shape, matrix, first, step)
