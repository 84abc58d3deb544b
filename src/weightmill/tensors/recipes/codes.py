"""Asking a lazy tensor for the codes and scales that its source holds."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from weightmill.dtypes import Array
from weightmill.errors import WeightmillError
from weightmill.tensors.recipes.coded import Coded, Rescaled
from weightmill.tensors.recipes.rounded import Rounded
from weightmill.tensors.recipes.tensor import Tensor
from weightmill.tensors.recipes.views import (
    Concatenated,
    Taken,
    TakenColumns,
    Window,
    concatenate,
    slice_rows,
    take,
    take_cols,
)


@dataclass(frozen=True, eq=False)
class _Checked(Tensor):
    """The scales of a weight, which refuse if it is not ordered or symmetric as its config says."""

    weight: Coded

    def read(self, rows: range, cols: range) -> Array:
        weight = self.weight
        in_turn = np.arange(weight.cols) // weight.group
        if not np.array_equal(weight.groups(range(weight.cols)), in_turn):
            raise self._refusal("its groups are not in order", "desc_act to true")
        zeros = weight.zeros if weight.is_symmetric else None
        if zeros is not None and (zeros.read(rows, cols) != weight.middle).any():
            raise self._refusal("its zeros are not all the middle code", "sym to false")
        return weight.scales.read(rows, cols)

    def _refusal(self, fault: str, remedy: str) -> WeightmillError:
        return WeightmillError(
            f"{self.weight.name} is not as the quantization_config says: {fault}. Check its "
            f"checkpoint_format, or set {remedy} there."
        )


def codes_of(tensor: Tensor) -> Coded | None:
    """The tensor as a matrix of its source's codes, with no `index`.

    None unless the source is packed, and every step since has only moved rows or whole groups.
    """
    match tensor:
        case Coded():
            return _plain(tensor)
        case Concatenated():
            return _joined([codes_of(source) for source in tensor.sources])
        case Window() | Taken() | TakenColumns() | Rounded():
            inner = codes_of(tensor.source)
            return inner and _viewed(inner, tensor)
    return None


def regrouped(coded: Coded, group: int) -> Coded | None:
    """With its scales repeated, for groups of this size. None if one would span two of its own."""
    if coded.cols % group or (coded.group % group and coded.scales.cols > 1):
        return None
    order = np.arange(0, coded.cols, group) // coded.group
    spread = _moved(coded, lambda plane: take_cols(plane, order), lambda codes: codes)
    return replace(spread, group=group)


def _plain(coded: Coded) -> Coded | None:
    if not coded.is_ordered:
        return None
    scales = coded.scales
    if coded.index is not None or coded.is_symmetric:
        scales = _Checked(scales.name, scales.dtype, scales.shape, coded)
    zeros = None if coded.is_symmetric else coded.zeros
    shape = (coded.rows, coded.cols)
    return replace(coded, shape=shape, scales=scales, zeros=zeros, index=None, is_symmetric=False)


def _viewed(inner: Coded, view: Tensor) -> Coded | None:
    match view:
        case Window(first_row=top, first_col=left):
            rows = _moved(inner, lambda plane: slice_rows(plane, top, top + view.rows))
            is_whole = view.cols == inner.cols
            return rows if is_whole else _columns(rows, np.arange(left, left + view.cols))
        case Taken(order=order):
            return _moved(inner, lambda plane: take(plane, np.frombuffer(order, np.int64)))
        case TakenColumns(order=order):
            return _columns(inner, np.frombuffer(order, np.int64))
    return inner


def _columns(coded: Coded, order: Array) -> Coded | None:
    group = len(order) if coded.scales.cols == 1 else coded.group
    groups = order[::group] // coded.group
    if not np.array_equal(order // coded.group, groups.repeat(group)):
        return None
    moved = _moved(coded, lambda each: take_cols(each, groups), lambda c: take_cols(c, order))
    return replace(moved, group=group)


def _moved(
    coded: Coded,
    move: Callable[[Tensor], Tensor],
    move_codes: Callable[[Tensor], Tensor] | None = None,
) -> Coded:
    codes, scales = (move_codes or move)(coded.codes), coded.scales
    if isinstance(scales, Rescaled):
        blocks = move(scales.blocks)
        scales = replace(scales, shape=blocks.shape, blocks=blocks)
    else:
        scales = move(scales)
    zeros, biases = coded.zeros and move(coded.zeros), coded.biases and move(coded.biases)
    return replace(coded, shape=codes.shape, codes=codes, scales=scales, zeros=zeros, biases=biases)


def _joined(parts: Sequence[Coded | None]) -> Coded | None:
    def kind(part: Coded) -> tuple[object, ...]:
        absent = (part.zeros is None, part.biases is None)
        return part.bits, part.group, part.levels, part.factor, absent

    found = [part for part in parts if part is not None]
    if len(found) < len(parts) or len(set(map(kind, found))) != 1:
        return None
    if len(found) == 1:
        return found[0]
    first, codes = found[0], concatenate([part.codes for part in found])
    return replace(
        first,
        shape=codes.shape,
        codes=codes,
        scales=concatenate([part.scales for part in found]),
        zeros=first.zeros and concatenate([part.zeros for part in found if part.zeros]),
        biases=first.biases and concatenate([part.biases for part in found if part.biases]),
    )
