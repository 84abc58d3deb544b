"""An entry of an importance matrix, as the encoders take it."""

from dataclasses import dataclass

import numpy as np

from weightmill.dtypes import Array
from weightmill.tensors.recipes.tensor import Tensor


@dataclass(frozen=True, eq=False)
class Averaged(Tensor):
    """The mean square of each input. A row that no token reached weighs every input alike."""

    sums: Tensor
    counts: Tensor  # one column

    def read(self, rows: range, cols: range) -> Array:
        sums, counts = self.sums.read(rows, cols), self.counts.read(rows, range(1))
        with np.errstate(all="ignore"):  # Whoever opens the matrix refuses what is not finite.
            return np.where(counts > 0, sums / counts, np.float32(1))
