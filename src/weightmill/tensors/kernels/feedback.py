"""Rounding with error feedback, a panel of 256 columns at a time.

Let H be the second moment of a matrix's inputs, and H = (I + M) D (I + M)ᵀ with M strictly upper
triangular and D diagonal. A row whose errors are e then costs e H eᵀ = Σ D[j] (t[j] - q[j])², where
q[j] is the rounded value and t[j], its target, is the true value plus Σ e[i] M[i, j] over the
earlier columns. So each column is rounded to its target, and each group of columns takes the scale
under which that sum is least.

Arrays are tiled: [tile, column, row], with 16 rows in a tile.
"""

import struct
from typing import NamedTuple

import numpy as np

from weightmill.dtypes import NUMPY, Array
from weightmill.tensors.kernels.backend import KIND, native, raw

# As in feedback.h.
PANEL, TILE_ROWS, TRIALS_AT_ONCE = 256, 16, 4
SCALES, OFFSETS, UNITS, COST, RESULTS = PANEL, PANEL + 16, PANEL + 32, PANEL + 34, PANEL + 35
EVEN, CURVED, EXACT = range(3)
LARGEST_HALF = 65504

_CURVE = np.array(
    [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], np.float32
)
_BOUNDARIES = (_CURVE[:-1] + _CURVE[1:]) / 2
_ZERO, _LEAST_STEP = np.float32(0), np.float32(1e-30)
# Vectors of this length have elements that fit int16, and products that fit int32.
_WHOLE_LENGTH = np.float32(32000)

# Where a trial puts a group's far end and its origin, in levels, and 1 if that is counted from the
# best trial so far. Trials run in fours.
Trial = tuple[float, float, int]


class Rounding(NamedTuple):
    """The values that a group can take: level * step + offset."""

    levels: int  # EVEN, the CURVED ones of iq4, or EXACT, which keeps each target as its code
    group: int
    low: int
    high: int
    trials: tuple[Trial, ...]
    has_offset: bool = False
    # A step is a whole multiple of its panel's unit, between these. If the most is 0, it is a float
    # of `scale_dtype`. If the least is 0, it is positive.
    least_scale: int = -1
    most_scale: int = 0
    scale_dtype: str = "F16"
    # The units, as shares of the panel's widest span and of its deepest origin.
    step_unit: float = 0
    offset_unit: float = 0


def round_panel(
    rounding: Rounding, values: Array, factor: Array, weights: Array, errors: Array
) -> Array:
    """The tiled codes, then each group's scale, each group's offset, the two units and the cost.

    `factor` is Mᵀ's BF16 squares for these columns, up to the diagonal, and `weights` their D.
    `errors` has those of the earlier panels, and this one's are written after them.
    """
    out = np.zeros((len(values), RESULTS, TILE_ROWS), np.float32)
    trials = np.array(rounding.trials, np.float32).reshape(-1, 3)
    if kernel := native("round_panel"):
        inputs = (raw(array) for array in (trials, values, factor, weights))
        kernel(_packed(rounding), *inputs, raw(errors), raw(out))
    else:
        shares = factor.astype(np.float32).reshape(-1, PANEL, PANEL)
        with np.errstate(all="ignore"):
            _twin(rounding, trials, values, shares, weights, errors, out)
    out[:, SCALES:] += _ZERO  # Processors differ in the sign of a rounded zero.
    return out


def _packed(rounding: Rounding) -> bytes:
    ladder = (rounding.levels, rounding.group, rounding.low, rounding.high, rounding.has_offset)
    scales = (rounding.least_scale, rounding.most_scale, KIND[NUMPY[rounding.scale_dtype]])
    return struct.pack("<8i2f", *ladder, *scales, rounding.step_unit, rounding.offset_unit)


def _twin(
    rounding: Rounding,
    trials: Array,
    values: Array,
    shares: Array,
    weights: Array,
    errors: Array,
    out: Array,
) -> None:
    targets, size = out[:, :PANEL], rounding.group
    targets[:] = values
    for earlier, square in zip(errors[:-1], shares[:-1], strict=True):
        _carry_whole(targets, earlier, square)
    spans, origins = _span(rounding, targets.reshape(len(values), -1, size, TILE_ROWS))
    out[:, UNITS] = _stored(np.abs(spans).max(axis=1) * np.float32(rounding.step_unit), "F16")
    out[:, UNITS + 1] = _stored((-origins).max(axis=1) * np.float32(rounding.offset_unit), "F16")
    units = out[:, UNITS], out[:, UNITS + 1]
    for number, first in enumerate(range(0, PANEL, size)):
        own, later = slice(first, first + size), slice(first + size, PANEL)
        group = _Group(
            rounding, values[:, own], targets[:, own], shares[-1, own, own], weights[own]
        )
        best = _ladder(group, units, *_search(group, units, trials))
        costs, codes, misses = _climb(group, best[0][None], best[1][None])
        out[:, COST] += costs[0]
        targets[:, own], errors[-1][:, own] = codes[0], misses[0]
        out[:, SCALES + number], out[:, OFFSETS + number] = best[2:]
        _carry(targets[:, later], misses[0], shares[-1, later, own])


class _Group(NamedTuple):
    rounding: Rounding
    values: Array
    targets: Array
    shares: Array
    weights: Array


def _carry(targets: Array, errors: Array, shares: Array) -> None:
    for column in range(errors.shape[1]):
        targets += errors[:, column, None] * shares[:, column, None]


def _carry_whole(targets: Array, errors: Array, shares: Array) -> None:
    """From an earlier panel. That is most of the work, and whole numbers halve its time."""
    squares = (shares * shares).reshape(PANEL, -1, TILE_ROWS)
    share_units = _whole_unit(np.cumsum(squares, axis=1)[:, -1])
    units = _whole_unit(errors * errors)
    # These sums are exact in any order, once a zero has lost its sign.
    sums = np.rint(shares * (1 / share_units)).astype(np.float64) @ np.rint(errors * (1 / units))
    targets += (sums + 0).astype(np.float32) * units * share_units


def _whole_unit(squares: Array) -> Array:
    unit: Array = np.sqrt(np.cumsum(squares, axis=1)[:, -1:] + _LEAST_STEP) / _WHOLE_LENGTH
    return unit


def _span(rounding: Rounding, targets: Array) -> tuple[Array, Array]:
    low, high = np.minimum(targets.min(axis=-2), _ZERO), targets.max(axis=-2)
    if rounding.has_offset:
        return high - low, low
    return np.where(high < -low, low, high), np.zeros_like(low)


def _stored(values: Array, dtype: str) -> Array:
    within: Array = np.clip(values, -LARGEST_HALF, LARGEST_HALF)
    return within.astype(NUMPY[dtype]).astype(np.float32)


def _inverse(values: Array) -> Array:
    return np.where(np.abs(values) > _LEAST_STEP, 1 / values, _ZERO)


def _ladder(
    group: _Group, units: tuple[Array, Array], top: Array, bottom: Array
) -> tuple[Array, Array, Array, Array]:
    """The step and the offset, as they are computed with and as they are stored."""
    rounding = group.rounding
    span, origin = _span(rounding, group.targets)
    step = span / (top - bottom)
    offset = origin - bottom * step
    if rounding.least_scale == 0:
        step = np.abs(step)
    if rounding.most_scale == 0:
        step, offset = _stored(step, rounding.scale_dtype), _stored(offset, "F16")
        return step, offset, step, offset
    scale = np.rint(np.clip(step * _inverse(units[0]), rounding.least_scale, rounding.most_scale))
    depth = np.rint(np.clip(-offset * _inverse(units[1]), 0, rounding.most_scale))
    return scale * units[0], -(depth * units[1]), scale, depth


def _search(group: _Group, units: tuple[Array, Array], trials: Array) -> tuple[Array, Array]:
    top, bottom = np.ones_like(units[0]), np.zeros_like(units[0])
    least = np.full_like(top, np.inf)
    for four in trials.reshape(-1, TRIALS_AT_ONCE, 3, 1, 1):
        tops, bottoms = top * four[:, 2] + four[:, 0], bottom * four[:, 2] + four[:, 1]
        costs = _climb(group, *_ladder(group, units, tops, bottoms)[:2])[0]
        for cost, tried_top, tried_bottom in zip(costs, tops, bottoms, strict=True):
            better = cost < least
            top, bottom = np.where(better, tried_top, top), np.where(better, tried_bottom, bottom)
            least = np.where(better, cost, least)
    return top, bottom


def _climb(group: _Group, steps: Array, offsets: Array) -> tuple[Array, Array, Array]:
    """For each ladder the cost, the codes and the errors."""
    rounding, inverses, costs = group.rounding, _inverse(steps), np.zeros_like(steps)
    targets = np.repeat(group.targets[None], len(steps), axis=0)
    codes, errors = np.empty_like(targets), np.empty_like(targets)
    for column in range(rounding.group):
        code = value = target = targets[:, :, column]
        if rounding.levels != EXACT:
            scaled = np.clip((target - offsets) * inverses, rounding.low, rounding.high)
            code = level = np.rint(scaled)
            if rounding.levels == CURVED:
                code = np.searchsorted(_BOUNDARIES, scaled, "right")
                level = _CURVE[code]
            value = level * steps + offsets
        miss = target - value
        costs += miss * miss * group.weights[column]
        codes[:, :, column], errors[:, :, column] = code, group.values[:, column] - value
        later = slice(column + 1, None)
        targets[:, :, later] += errors[:, :, column, None] * group.shares[later, column, None]
    return costs, codes, errors
