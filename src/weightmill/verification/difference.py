"""How far one tensor is from another, measured in bounded memory."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from weightmill.dtypes import FLOATS, FP8, Array
from weightmill.tensors.recipes.tensor import Tensor

WINDOW_ELEMENTS = 1 << 22
# A multiple of every block size, and small enough that its temporaries stay in cache.
RUN_ELEMENTS = 1 << 16
# Windows start at a multiple of this many rows, so on a boundary of blocks that cross rows.
ROW_STEP = 32

# From a run of true values to the error that each may have.
Bound = Callable[[Array], Array]


@dataclass
class Difference:
    """Sums over elements, so that those of several tensors add up to a layer's."""

    elements: int = 0
    changed: int = 0
    beyond_bound: int = 0
    largest: float = 0.0
    squared_error: float = 0.0
    squared_norm: float = 0.0

    @property
    def relative(self) -> float:
        """The norm of the error over the norm of the true values."""
        if self.squared_error == 0:
            return 0.0
        return math.sqrt(self.squared_error / self.squared_norm) if self.squared_norm else math.inf

    def add(self, other: "Difference") -> None:
        self.elements += other.elements
        self.changed += other.changed
        self.beyond_bound += other.beyond_bound
        self.largest = max(self.largest, other.largest)
        self.squared_error += other.squared_error
        self.squared_norm += other.squared_norm


def difference(expected: Tensor, actual: Tensor, bound: Bound | None = None) -> Difference:
    """Compare tensors of one shape. Without a bound, every change is beyond it."""
    total = Difference()
    narrow = {expected.dtype, actual.dtype} <= (FLOATS | FP8) - {"F64"}
    kind = np.complex128 if "C64" in (expected.dtype, actual.dtype) else np.float64
    with np.errstate(all="ignore"):
        for want, got in runs(expected, actual):
            total.add(_of_run(want, got, np.float32 if narrow else kind, bound))
    return total


def windows(expected: Tensor, actual: Tensor) -> Iterator[range]:
    """The rows, as many at a time as both are best read."""
    if expected.size == 0:
        return
    rows = min(max(expected.grain, actual.grain), WINDOW_ELEMENTS // expected.cols)
    step = max(ROW_STEP, rows - rows % ROW_STEP)
    for first in range(0, expected.rows, step):
        yield range(first, min(first + step, expected.rows))


def runs(expected: Tensor, actual: Tensor) -> Iterator[tuple[Array, Array]]:
    """The values of both in order, as pairs of flat runs."""
    for rows in windows(expected, actual):
        want, got = (each.read(rows, range(each.cols)).reshape(-1) for each in (expected, actual))
        for start in range(0, len(want), RUN_ELEMENTS):
            yield want[start : start + RUN_ELEMENTS], got[start : start + RUN_ELEMENTS]


def largest(values: Array, block: int) -> Array:
    """The maximum of each block of flat values. The last block may be short."""
    peaks: Array = np.maximum.reduceat(values, np.arange(0, len(values), block))
    return peaks


def of_values(true: Array, found: Array, error: Array) -> Difference:
    """For flat floats whose distances are known, with none yet counted as beyond a bound."""
    if not math.isfinite(most := float(error.max())):
        return _of_run(true, found, np.float32, None)
    changed = int(np.count_nonzero(error != 0))
    return Difference(len(true), changed, 0, most, _squares(error), _squares(true))


def same_bytes(first: Tensor, second: Tensor) -> bool:
    if (first.dtype, first.shape) != (second.dtype, second.shape):
        return False
    return all(a.tobytes() == b.tobytes() for a, b in runs(first, second))


def _of_run(want: Array, got: Array, kind: type[np.generic], bound: Bound | None) -> Difference:
    true = want.astype(kind, copy=False)
    norm = _squares(true)
    if not math.isfinite(norm):
        norm = _squares(true[np.isfinite(true)])
    if want.dtype == got.dtype and want.tobytes() == got.tobytes():
        return Difference(len(want), squared_norm=norm)
    found = got.astype(kind, copy=False)
    error = np.abs(found - true)
    if not math.isfinite(error.max()):
        # A NaN or infinity that both hold is no error, and any other is the largest possible.
        alike = (found == true) | (np.isnan(found) & np.isnan(true))
        error = np.where(alike, 0, np.where(np.isnan(error), np.inf, error))
    changed = int(np.count_nonzero(want != got if want.dtype.kind in "iu" else error != 0))
    beyond = changed
    if bound is not None:
        beyond = int(np.count_nonzero((error > bound(true)) | np.isinf(error)))
    return Difference(len(want), changed, beyond, float(error.max()), _squares(error), norm)


def _squares(values: Array) -> float:
    # einsum's own loop, because BLAS would make the figure depend on the library at hand.
    magnitudes = np.abs(values) if values.dtype.kind == "c" else values
    total = float(np.einsum("i,i->", magnitudes, magnitudes))
    if 1e-20 < total < math.inf:
        return total
    return float(np.square(magnitudes, dtype=np.float64).sum())
