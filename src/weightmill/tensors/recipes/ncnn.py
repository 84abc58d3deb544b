"""Steps of the ncnn targets: rotary tables, and reading repeated rows back."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from weightmill.dtypes import Array
from weightmill.tensors.recipes.tensor import Tensor

# Taylor coefficients in x squared, highest first: enough for float64 up to an eighth of a turn.
_COSINE = [(-1) ** n / math.factorial(2 * n) for n in reversed(range(10))]
_SINE = [(-1) ** n / math.factorial(2 * n + 1) for n in reversed(range(10))]


@dataclass(frozen=True, eq=False)
class RotaryTable(Tensor):
    """(positions, pairs) in float32, computed in float64."""

    function: Literal["cos", "sin"]
    frequencies: tuple[float, ...]  # radians per position
    amplitude: float

    @property
    def grain(self) -> int:
        return max(1, (1 << 15) // self.cols)  # The series keeps several float64 arrays at once.

    def read(self, rows: range, cols: range) -> Array:
        positions = np.arange(rows.start, rows.stop, dtype=np.float64)[:, None]
        angles = positions * np.array(self.frequencies[cols.start : cols.stop])
        # Only sums and products: the last bit of a library's sine depends on the processor.
        quarters = np.rint(angles * (2 / math.pi))
        rest = angles - quarters * (math.pi / 2)
        cos, sin = np.polyval(_COSINE, rest * rest), rest * np.polyval(_SINE, rest * rest)
        quadrant = (quarters.astype(np.int64) + (self.function == "cos")) % 4
        values: Array = np.choose(quadrant, [sin, cos, -sin, -cos]) * self.amplitude
        return values.astype(np.float32)


@dataclass(frozen=True, eq=False)
class Agreed(Tensor):
    """The value that all copies hold, or NaN where they differ, which no comparison passes."""

    copies: tuple[Tensor, ...]

    def read(self, rows: range, cols: range) -> Array:
        agreed = self.copies[0].read(rows, cols)
        for copy in self.copies[1:]:
            agreed = np.where(agreed == copy.read(rows, cols), agreed, np.float32("nan"))
        return agreed
