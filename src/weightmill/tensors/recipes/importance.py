"""An entry of an importance matrix, as the encoders take it."""

from dataclasses import dataclass

import numpy as np

from weightmill.dtypes import Array
from weightmill.tensors.recipes.tensor import Tensor

# Below this an encoder's sums underflow, and it writes zeros.
NEGLIGIBLE = 1e-15


@dataclass(frozen=True, eq=False)
class Averaged(Tensor):
    """The mean square of each input. A row that no token reached weighs every input alike."""

    sums: Tensor
    counts: Tensor  # one column

    def read(self, rows: range, cols: range) -> Array:
        sums, counts = self.sums.read(rows, cols), self.counts.read(rows, range(1))
        with np.errstate(all="ignore"):  # Whoever opens the matrix refuses what is not finite.
            return np.where(counts > 0, sums / counts, np.float32(1))


@dataclass(frozen=True, eq=False)
class Telling(Tensor):
    """A row for each matrix. One of zeros tells nothing, so it weighs every input alike."""

    means: Tensor

    def read(self, rows: range, cols: range) -> Array:
        means = self.means.read(rows, range(self.cols))
        is_telling = means.max(axis=1, keepdims=True) >= NEGLIGIBLE
        return np.where(is_telling, means[:, cols.start : cols.stop], np.float32(1))
