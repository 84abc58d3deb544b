"""What low-rank products add to a lazy tensor, carried through its steps as factors.

A step on a weight's rows becomes that step on the left factor, and one on its columns that step on
the right one. No value of the weight itself is read.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from weightmill.dtypes import NUMPY, Array
from weightmill.tensors.recipes import views
from weightmill.tensors.recipes.arithmetic import Scaled, Shifted, scale
from weightmill.tensors.recipes.lora import LowRank
from weightmill.tensors.recipes.tensor import Tensor, constant
from weightmill.tensors.recipes.views import concatenate, slice_cols, slice_rows, take, transpose


class NoFactors(Exception):
    """A product passes through a step that mixes rows with columns, or is not linear."""


@dataclass(frozen=True)
class Band:
    """`scale * left @ right`, added to the rows from `first` on."""

    first: int
    left: Tensor
    right: Tensor
    scale: float

    @property
    def stop(self) -> int:
        return self.first + self.left.rows


def products_in(tensor: Tensor) -> Iterator[LowRank]:
    if isinstance(tensor, LowRank):
        yield tensor
    for value in vars(tensor).values():
        for each in value if isinstance(value, tuple) else (value,):
            if isinstance(each, Tensor):
                yield from products_in(each)


def bands_of(tensor: Tensor) -> list[Band]:
    match tensor:
        case LowRank():
            return [*bands_of(tensor.base), Band(0, tensor.left, tensor.right, tensor.scale)]
        case views.Concatenated():
            return bands_in_turn(tensor.sources)
        case views.Window():
            bands = within(bands_of(tensor.source), tensor.first_row, tensor.rows)
            if tensor.cols == tensor.source.cols:
                return bands
            cols = tensor.first_col, tensor.first_col + tensor.cols
            return [replace(band, right=slice_cols(band.right, *cols)) for band in bands]
        case views.Taken():
            order = np.frombuffer(tensor.order, np.int64)
            return [
                replace(band, first=0, left=_left_rows([band], order))
                for band in bands_of(tensor.source)
                if ((band.first <= order) & (order < band.stop)).any()
            ]
        case views.TakenColumns():
            order = np.frombuffer(tensor.order, np.int64)
            bands = bands_of(tensor.source)
            return [replace(band, right=views.take_cols(band.right, order)) for band in bands]
        case views.Transposed():
            rows = np.arange(tensor.source.rows)
            return [
                Band(0, transpose(band.right), transpose(_left_rows([band], rows)), band.scale)
                for band in bands_of(tensor.source)
            ]
        case Scaled():
            bands = bands_of(tensor.source)
            return [replace(band, scale=band.scale * tensor.factor) for band in bands]
        case Shifted():
            return bands_of(tensor.source)
    if any(products_in(tensor)):
        raise NoFactors
    return []


def bands_in_turn(tensors: Sequence[Tensor]) -> list[Band]:
    """Those of tensors whose rows follow each other."""
    bands, first = [], 0
    for tensor in tensors:
        bands += [replace(band, first=first + band.first) for band in bands_of(tensor)]
        first += tensor.rows
    return bands


def within(bands: Sequence[Band], first: int, rows: int) -> list[Band]:
    """The parts of the bands in these rows, counted from the first."""
    found = []
    for band in bands:
        start, stop = max(first, band.first), min(first + rows, band.stop)
        if start < stop:
            left = slice_rows(band.left, start - band.first, stop - band.first)
            found.append(replace(band, first=start - first, left=left))
    return found


def rank_of(bands: Sequence[Band]) -> int:
    return sum(group[0].right.rows for group in _groups(bands))


def factors(
    bands: Sequence[Band], shape: tuple[int, int], rank: int, divisor: float
) -> tuple[Tensor, Tensor]:
    """Left and right, of this rank, whose product is the sum of the bands over `divisor`."""
    lefts, rights = [], []
    for group in _groups(bands):
        lefts.append(scale(_left_rows(group, np.arange(shape[0])), group[0].scale / divisor))
        rights.append(group[0].right)
    if spare := rank - rank_of(bands):
        name = rights[0].name if rights else "lora"
        lefts.append(_zeros(name, shape[0], spare))
        rights.append(_zeros(name, spare, shape[1]))
    if len(lefts) == 1:
        return lefts[0], rights[0]
    return transpose(concatenate(list(map(transpose, lefts)))), concatenate(rights)


def _groups(bands: Sequence[Band]) -> list[list[Band]]:
    """Parts of one product that was cut up and joined again share their right factor."""
    groups: list[list[Band]] = []
    for band in bands:
        last = groups[-1][-1] if groups else None
        if (
            last
            and (last.right, last.scale) == (band.right, band.scale)
            and last.stop <= band.first
        ):
            groups[-1].append(band)
        else:
            groups.append([band])
    return groups


def _left_rows(bands: Sequence[Band], rows: Array) -> Tensor:
    """The left factor for these rows of the weight: zeros where no band is."""
    lefts, order, count = [band.left for band in bands], np.full(len(rows), -1), 0
    for band in bands:
        is_inside = (band.first <= rows) & (rows < band.stop)
        order[is_inside] = count + rows[is_inside] - band.first
        count += band.left.rows
    if (order < 0).any():
        order[order < 0] = count
        lefts.append(constant(lefts[0].name, np.zeros((1, lefts[0].cols), NUMPY[lefts[0].dtype])))
    return take(lefts[0] if len(lefts) == 1 else concatenate(lefts), order)


def _zeros(name: str, rows: int, cols: int) -> Tensor:
    return take(constant(name, np.zeros((1, cols), np.float32)), np.zeros(rows, np.int64))
