"""Holds a quantised tensor to the source, by what its own scales allow."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np

from weightmill.dtypes import Array
from weightmill.tensors.recipes.tensor import Tensor
from weightmill.verification import codes
from weightmill.verification.difference import Difference, largest, of_values, windows
from weightmill.verification.scales import BF16_RELATIVE, Scales
from weightmill.verification.slopes import FEWEST_ROWS, gain_of

RUN_VALUES = 1 << 18  # at a time
# No error is fed back into a fitted tensor's first column, nor into a grid type's first block.
ANCHORS = 1
MOST_FAR = 0.25  # the share of a fitted tensor's values that may be over a step from the source's
ROW_LEEWAY = 0.25  # by which a row's slope may differ from the tensor's, beyond chance
FITTED_ROW_LEEWAY = 0.7  # the rest of a row makes up for the error in a massive input
EXCESS = 0.02  # of a tensor's leeway above, where a grid type overshoots the small values
DOUBTS = 3  # standard errors that the tensor's slope is given
ROW_DOUBTS = 4  # times what 19 in 20 rows stay within
BLOCK_SLOPES = (-1, 3)  # one block that a matrix has spoilt must not decide for its row
OUTLIER = 5  # in root mean squares of its block. An encoder may give up one that matters little


@dataclass(frozen=True)
class Quantised:
    """What the encoders of a type keep of the source."""

    block: int  # the values under one floating-point scale
    error: float  # the most that a value is off, as a share of its block's largest
    faint: float  # the largest value of a block whose scale may round to nothing
    scales: Callable[[range], Scales] | None = None  # of some rows, if each value has its own code
    refits: bool = False  # whether the scales are fitted again once the codes are chosen
    # The values at its start whose order is checked too. That shows what a coarse scale hides.
    ordered: int = 0
    free_signs: int | None = None  # how many of eight signs a grid type may change
    gain: float = 1.0  # the slope on the source that its encoder gives
    leeway: float = 0.04  # as a share of that
    weighted: bool = False  # whether an importance matrix may have steered the encoder
    fitted: bool = False  # whether errors were fed back into later columns
    # How far another program's copy of the values may be off, as a share of a block's largest.
    slack: float = 0.0


@dataclass(frozen=True)
class Rounding:
    error: Difference
    faults: list[str]  # each goes on from the tensor's name
    slope: float | None
    is_nearest: bool  # whether every code is shown to be the nearest to the source's very value


@dataclass
class _Tally:
    blank: Array  # by column of blocks: how many are all zeros
    lost: Array  # how many of those the source has values in
    row_slopes: Array  # by row: the sum of its blocks' slopes
    row_blocks: Array  # and their number
    error: Difference = field(default_factory=Difference)
    is_nearest: bool = True
    wrong_codes: int = 0
    first_wrong: int | None = None  # the row
    first_lost: int | None = None
    far: int = 0


def check_rounding(true: Tensor, held: Tensor, kind: Quantised) -> Rounding:
    by_column, by_row = np.zeros((2, true.cols // kind.block), int), np.zeros((2, true.rows), "f4")
    tally = _Tally(by_column[0], by_column[1], by_row[0], by_row[1])
    with np.errstate(all="ignore"):
        for rows, source, file in _runs(true, held):
            _count(tally, rows, source, file, kind)
        if not math.isfinite(tally.error.largest):
            return Rounding(tally.error, ["holds values that are NaN or infinite"], None, False)
        slope, faults = _slope_faults(true, held, tally, kind)
        faults = [*_code_faults(tally, true, kind), *faults, *_row_faults(tally, kind)]
    is_nearest = tally.is_nearest and kind.scales is not None and not kind.fitted
    return Rounding(tally.error, faults, slope, is_nearest)


def _runs(true: Tensor, held: Tensor) -> Iterator[tuple[range, Array, Array]]:
    height = max(1, RUN_VALUES // true.cols)
    for window in windows(true, held):
        source = true.read(window, range(true.cols))
        for top in range(0, len(window), height):
            rows = window[top : top + height]
            values = source[top : top + height].astype(np.float32, copy=False)
            yield rows, values, held.read(rows, range(true.cols)).astype(np.float32, copy=False)


def _count(tally: _Tally, rows: range, source: Array, file: Array, kind: Quantised) -> None:
    error = np.abs(file - source)
    peaks = largest(np.abs(source).reshape(-1), kind.block)
    difference = of_values(source.reshape(-1), file.reshape(-1), error.reshape(-1))
    # Errors that are fed back may come from anywhere in the row.
    sizes = peaks.reshape(len(rows), -1).max(1) if kind.fitted else peaks
    bounds = sizes * np.float32(kind.error + BF16_RELATIVE + kind.slack) + kind.faint
    difference.beyond_bound = int(np.count_nonzero(error.reshape(len(sizes), -1) > bounds[:, None]))
    tally.error.add(difference)
    _count_blocks(tally, rows, source, file, peaks, kind)
    scales = kind.scales(rows) if kind.scales else None
    if kind.fitted and scales:
        # The errors of a row's coarsest group may be fed into any other.
        steps = np.abs(scales.step).reshape(len(rows), -1).max(1, keepdims=True)
        steps *= np.diff(scales.levels).mean()
        tally.far += int(np.count_nonzero((error > steps) & (steps > 0)))
        error[:, ANCHORS:] = 0
    wrong = _wrong_codes(tally, source, file, error, scales, kind, None)
    if len(wrong) and kind.slack:
        slack = peaks.repeat(kind.block).reshape(source.shape) * kind.slack
        slack += np.abs(source) * BF16_RELATIVE
        wrong = _wrong_codes(tally, source, file, error, scales, kind, slack)
    if len(wrong) and tally.first_wrong is None:
        tally.first_wrong = rows[wrong[0]]
    tally.wrong_codes += len(wrong)


def _count_blocks(
    tally: _Tally, rows: range, source: Array, file: Array, peaks: Array, kind: Quantised
) -> None:
    shape = (len(rows), -1, kind.block)
    source, file, peaks = source.reshape(shape), file.reshape(shape), peaks.reshape(shape[:2])
    squares, products = (np.einsum("ijk,ijk->ij", source, each) for each in (source, file))
    blank = products == 0
    blank[blank] = ~file[blank].any(1)
    even = peaks**2 * kind.block < OUTLIER**2 * squares
    # Beside an outlier of no importance, all codes are zero, and so is a scale fitted to them.
    lost = blank & (peaks > kind.faint) & (even | (not kind.refits))
    if lost.any() and tally.first_lost is None:
        tally.first_lost = rows[int(lost.any(1).argmax())]
    tally.blank += blank.sum(0)
    tally.lost += lost.sum(0)
    counted = ~blank & (peaks > 4 * kind.faint) & even
    slopes = np.where(counted, products / squares, 0).clip(*BLOCK_SLOPES)
    tally.row_slopes[rows.start : rows.stop] = slopes.sum(1)
    tally.row_blocks[rows.start : rows.stop] = counted.sum(1)


def _wrong_codes(
    tally: _Tally,
    source: Array,
    file: Array,
    error: Array,
    scales: Scales | None,
    kind: Quantised,
    slack: Array | None,
) -> Array:
    """The row of each fault."""
    cols = source.shape[1]
    if scales is None:
        if kind.free_signs is None:
            return np.empty(0, int)
        groups = codes.wrong_signs(source, file, kind.free_signs, slack)
        rows, first = np.divmod(groups * codes.SIGNS, cols)
        return np.asarray(rows[first < (kind.block if kind.fitted else cols)])
    source, file, error = (each.reshape(len(scales.step), -1) for each in (source, file, error))
    groups = codes.not_nearest(source, file, error, scales, slack)
    tally.is_nearest &= not len(groups)
    slack = None if slack is None else slack.reshape(source.shape)
    if kind.refits and len(groups):
        groups = np.unique(groups)
        slack = None if slack is None else slack[groups]
        groups = groups[codes.out_of_order(source[groups], file[groups], slack)]
    elif not len(groups) and tally.error.elements <= kind.ordered:
        groups = np.flatnonzero(codes.out_of_order(source, file, slack))
        tally.is_nearest &= not len(groups)
    return np.asarray(groups * source.shape[1] // cols)


def _code_faults(tally: _Tally, true: Tensor, kind: Quantised) -> Iterator[str]:
    # Where a matrix gives whole blocks of columns no importance, every row loses them.
    unimportant = (tally.blank > max(1, true.rows // 2)) & kind.weighted
    if lost := int(tally.lost[~unimportant | unimportant.all()].sum()):
        yield f"has {lost} blocks of zeros where the source has values, from row {tally.first_lost}"
    if tally.wrong_codes:
        what = "codes that are not the nearest to the source under its scales"
        if kind.scales is None:
            what = "groups with other signs than the source's"
        elif kind.refits:
            what = "groups of codes that are not in the order of the source's values"
        yield f"has {tally.wrong_codes} {what}, from row {tally.first_wrong}"
    if tally.error.beyond_bound:
        yield f"has {tally.error.beyond_bound} of {true.size} values beyond the bound of its type"
    if tally.far > MOST_FAR * true.size:
        yield f"has {tally.far / true.size:.0%} of its values over a step from the source's"


def _slope_faults(
    true: Tensor, held: Tensor, tally: _Tally, kind: Quantised
) -> tuple[float | None, list[str]]:
    blocks = float(tally.row_blocks.sum(dtype=np.float64))
    slope = float(tally.row_slopes.sum(dtype=np.float64)) / blocks if blocks else None
    if (gain := gain_of(true, held, kind.block, 4 * kind.faint)) is None:
        return slope, []
    # Nearest codes say more than a slope, and a source of few values may all be rounded one way.
    leeway = kind.leeway + DOUBTS * gain.doubt
    leeway += gain.scatter if kind.scales and not (kind.refits or kind.fitted) else 0
    # Rounding errors raise the first of these and lower the second, so each bounds one side.
    most, least = gain.value / kind.gain, (slope or 0) / kind.gain
    if most < 1 - leeway or least > 1 + leeway + EXCESS:
        return slope, [f"has a slope of {most if most < 1 else least:.3f} on the source"]
    return slope, []


def _row_faults(tally: _Tally, kind: Quantised) -> Iterator[str]:
    rows = np.flatnonzero(tally.row_blocks)
    if len(rows) < FEWEST_ROWS:
        return
    slopes, roots = tally.row_slopes[rows] / tally.row_blocks[rows], np.sqrt(tally.row_blocks[rows])
    apart = np.abs(slopes - np.median(slopes))
    chance = ROW_DOUBTS * np.quantile(apart * roots, 0.95) / roots
    leeway = FITTED_ROW_LEEWAY if kind.fitted else ROW_LEEWAY
    if len(odd := np.flatnonzero(apart > leeway + chance)):
        first = f"row {rows[odd[0]]} has a slope of {slopes[odd[0]]:.2f}"
        yield f"has {len(odd)} rows out of scale with the others: {first}"
