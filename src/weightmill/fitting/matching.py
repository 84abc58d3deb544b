"""Which of transformers' matrices the rows of a file's tensor are.

Both come from the source, by different splits, stackings, permutations and scalings. None of those
changes a value's sign, so a row is known by its signs, and no table of names is needed.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch

from weightmill.dtypes import Array
from weightmill.fitting.watching import Use
from weightmill.tensors.kernels.cast import cast
from weightmill.tensors.recipes.recipe import naming_faults
from weightmill.tensors.recipes.tensor import Tensor

_ROWS_AT_ONCE = 4096


class Match(NamedTuple):
    use: Use
    matrix: int
    importance: Array  # of each row: what it costs to lose all of it, if H has a trace of 1
    columns: Array | None = None  # transformers' column for each of the file's, if they differ


class Rows:
    """Those of some uses of weights, by their signs."""

    def __init__(
        self, stacks: Mapping[Use, torch.Tensor], sums: Mapping[Use, torch.Tensor]
    ) -> None:
        """`sums` are `Moments.rows`."""
        self._matrices = [
            (use, number, matrix) for use in stacks for number, matrix in enumerate(stacks[use])
        ]
        self._starts = np.cumsum([0, *(len(matrix) for _, _, matrix in self._matrices)])
        self._places: dict[bytes, int] = {}
        importance, place = [np.empty(0, np.float32)], 0
        for use, number, matrix in self._matrices:
            for top in range(0, len(matrix), _ROWS_AT_ONCE):
                own = slice(top, top + _ROWS_AT_ONCE)
                rows, sizes = matrix[own], sums[use][number, own]
                signs = _signs((rows > 0).cpu().numpy())
                self._places.update(zip(signs, range(place, place + len(rows)), strict=True))
                importance.append((rows.float().square().sum(1) * sizes).cpu().numpy())
                place += len(rows)
        self._importance = np.concatenate([*importance, np.zeros(1, np.float32)])

    def find(self, tensor: Tensor) -> Match | None:
        signs = (sign for chunk in tensor.chunks() for sign in _signs(_positive(tensor, chunk)))
        places = np.array([self._places.get(sign, -1) for sign in signs])
        found = places[places >= 0]
        if 2 * len(found) <= len(places):
            return self._by_columns(tensor)
        owners = np.searchsorted(self._starts, found, "right") - 1
        use, number, _ = self._matrices[np.bincount(owners).argmax()]
        return Match(use, number, self._importance[places])

    def _by_columns(self, tensor: Tensor) -> Match | None:
        """A whole matrix whose columns were reordered."""
        height = min(tensor.rows, _ROWS_AT_ONCE)
        wanted = _signs(_positive(tensor, tensor.read(range(height), range(tensor.cols))).T)
        for (use, number, matrix), start in zip(self._matrices, self._starts, strict=False):
            if matrix.shape != (tensor.rows, tensor.cols):
                continue
            places: dict[bytes, list[int]] = {}
            for place, sign in enumerate(_signs((matrix[:height] > 0).cpu().numpy().T)):
                places.setdefault(sign, []).append(place)
            columns = [places[sign].pop() for sign in wanted if places.get(sign)]
            if len(columns) == tensor.cols:
                importance = self._importance[start : start + tensor.rows]
                return Match(use, number, importance, np.array(columns))
        return None


def _positive(tensor: Tensor, values: Array) -> Array:
    with naming_faults(tensor, "f32"):
        return cast(values, np.float32) > 0


def _signs(positive: Array) -> list[bytes]:
    packed = np.ascontiguousarray(np.packbits(positive, axis=1))
    signs: list[bytes] = packed.view(f"V{packed.shape[1]}").ravel().tolist()
    return signs
