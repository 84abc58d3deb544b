"""How a file's values follow the source's, and an adapter's change, on a sample of their rows."""

import math
from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any, NamedTuple

import numpy as np

from weightmill.dtypes import NUMPY, Array
from weightmill.tensors.recipes.lora import LowRank
from weightmill.tensors.recipes.rounded import rounded
from weightmill.tensors.recipes.tensor import Tensor

BANDS = 4
FEWEST_ROWS, WANTED_ROWS = 16, 128
GAIN_VALUES, CHANGE_VALUES, MOST_VALUES = 1 << 16, 1 << 18, 1 << 21
GROUP = 32  # the values under one scale, in most types
# A column's importance goes about as this power of its squared error, in all of ggml's types.
IMPORTANCE_POWER = -3


class Gain(NamedTuple):
    value: float  # the file's values over the source's
    scatter: float  # the relative error that no slope explains
    doubt: float  # the standard error of the value


class Change(NamedTuple):
    """The slope of (file - base) on the adapter's change."""

    slope: float
    doubt: float  # its standard error
    in_bf16: float  # the same slope for the source in BF16, which loses a very small change


def gain_of(true: Tensor, held: Tensor, block: int, faint: float) -> Gain | None:
    """The median slope of the groups, as their encoder saw it. None if too few rows have values.

    An importance matrix lets some columns shrink by any amount, so the plain slope says little.
    But a scale is fitted by least squares, which leaves the error at right angles to the file's
    values once each column has its importance. That is estimated from how well it was kept.
    """
    source, file = (_sample(each, GAIN_VALUES).reshape(-1, block) for each in (true, held))
    live = (np.abs(source).max(1) > faint) & file.any(1)
    if live.sum() * block < FEWEST_ROWS * true.cols:
        return None
    # Each block counts alike, however large its values are.
    sizes = np.where(live, np.square(source).mean(1) ** -0.5, 0)[:, None]
    source, file = ((each * sizes).reshape(-1, true.cols) for each in (source, file))
    errors = np.square(file - source).mean(0) + np.float32(1e-12)
    importance = (errors / np.median(errors)).clip(1e-3, 1e3) ** IMPORTANCE_POWER
    weighted = importance * np.sqrt(1 + np.square(source)) * file
    shape = (-1, math.gcd(block, GROUP))
    own, products = ((weighted * each).reshape(shape).sum(1) for each in (file, source))
    gains = (own / products)[(own > 0) & (products != 0)]
    if not len(gains):
        return Gain(0.0, 0.0, 0.0)
    low, middle, high = np.quantile(gains, (0.25, 0.5, 0.75)).tolist()
    explained = _dot(source, file) ** 2 / (_dot(source, source) * _dot(file, file))
    return Gain(middle, math.sqrt(max(0, 1 - explained)), (high - low) / math.sqrt(len(gains)))


def change_of(true: Tensor, held: Tensor) -> Change | None:
    """None for a tensor that no adapter changes."""
    if (base := _without_adapter(true)) is true or true.size == 0:
        return None
    merged, before, file = (_sample(each, CHANGE_VALUES) for each in (true, base, held))
    if not (squares := _dot(merged, merged)):
        return None
    # Only across the weights, since an encoder may shrink them as a whole.
    change = merged - before
    change -= np.float32(_dot(change, merged) / squares) * merged
    gain, size = _dot(file, merged) / squares, np.square(change).sum(1, dtype=np.float64)
    if not (gain > 0 and size.sum() > 0):
        return None
    terms = (file / np.float32(gain) - merged) * change
    by_row = terms.sum(1, dtype=np.float64)
    shortfall = by_row.sum() / size.sum()
    # Error feedback ties the errors of a row to each other.
    variance = max(_dot(terms, terms), np.square(by_row - shortfall * size).sum())
    lost = _dot(merged.astype(NUMPY["BF16"]).astype(np.float32) - merged, change) / size.sum()
    return Change(float(1 + shortfall), float(math.sqrt(variance) / size.sum()), float(1 + lost))


def together(changes: Sequence[Change]) -> Change:
    """Their mean, in which the surer count for more."""
    slopes, doubts, in_bf16 = np.array(changes).T
    # No tensor is so sure that it speaks for all.
    weights = np.maximum(doubts, 0.01) ** -2
    slope, rounded_slope = (float(np.average(each, weights=weights)) for each in (slopes, in_bf16))
    return Change(slope, float(weights.sum() ** -0.5), rounded_slope)


def _without_adapter(value: Any) -> Any:
    """The same object if no adapter is in it."""
    if isinstance(value, LowRank):
        return rounded(_without_adapter(value.base), value.dtype)
    if isinstance(value, tuple) and value and isinstance(value[0], Tensor):
        parts = tuple(map(_without_adapter, value))
        return value if all(new is old for new, old in zip(parts, value, strict=True)) else parts
    if not isinstance(value, Tensor):
        return value
    inputs = {field.name: getattr(value, field.name) for field in fields(value)}
    changed = {key: new for key, old in inputs.items() if (new := _without_adapter(old)) is not old}
    return replace(value, **changed) if changed else value


def _sample(tensor: Tensor, values: int) -> Array:
    values = max(values, min(WANTED_ROWS * tensor.cols, MOST_VALUES))
    height = max(1, values // tensor.cols // BANDS)
    bands = [range(tensor.rows)]
    if height * BANDS < tensor.rows:
        starts = (band * tensor.rows // BANDS for band in range(BANDS))
        bands = [range(start, start + height) for start in starts]
    return np.vstack([tensor.read(rows, range(tensor.cols)).astype(np.float32) for rows in bands])


def _dot(first: Array, second: Array) -> float:
    return float(np.einsum("ij,ij->", first, second, dtype=np.float64))
