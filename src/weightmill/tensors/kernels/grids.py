"""The grids of ggml's IQ1, IQ2 and IQ3 types, and the searches on them. grids.h has those in C.

Each run of 8 or 4 values takes a point: the levels of its values, 2 or 3 bits each, with the
first lowest. Few points are on the grid. For each of the others, a list of neighbours is searched.
Arrays are laid out as in searches.py.
"""

from dataclasses import dataclass
from functools import cache, reduce
from typing import Literal

import numpy as np

from weightmill.dtypes import Array
from weightmill.tensors.kernels.searches import F, coded, fit_scales, total

POINTS = 1 << 16
LIST_PADDING = 16
SPAN_COUNT_BITS = 12
SHIFT = F(0.125)
# A list holds the points at so many of the least distances.
_SHELLS = {"iq1_s": 3, "iq2_xxs": 2, "iq2_xs": 2, "iq2_s": 1, "iq3_xxs": 2, "iq3_s": 3}
_TERNARY = np.array([-1, 0, 1], F)
_POINTS_AT_ONCE = 729


@dataclass(frozen=True)
class Grid:
    run: int
    tables: Array  # the bytes of the next three, for the C
    spans: Array  # by point: its list's start, in paddings, above its length
    numbers: Array  # by point on the grid: what a block stores for it
    neighbours: Array  # the lists. That of a point on the grid holds itself.


@dataclass(frozen=True)
class Signed:
    """How the magnitudes of a group are fitted to a grid of odd levels."""

    size: int
    reach: int  # The trials go so many strides either way.
    stride: float
    negligible: float
    even_signs: bool  # Of eight signs, seven are stored.
    # Which runs look for a point again, once the best step is known.
    again: Literal["every run", "strays", "all if any strays"]


def _bits(run: int) -> int:
    return 2 if run == 8 else 3


def point_of(levels: Array) -> Array:
    bits = _bits(len(levels))
    shifted = [level.astype(np.int32) << bits * i for i, level in enumerate(levels)]
    point: Array = reduce(np.add, shifted)
    return point


def levels_of(points: Array, run: int) -> Array:
    return np.stack([points >> _bits(run) * i & (1 << _bits(run)) - 1 for i in range(run)])


@cache
def grid_of(encoding: str) -> Grid:
    if encoding == "iq1_m":
        return grid_of("iq1_s")
    from gguf import quants

    decoder = getattr(quants, encoding.upper())
    decoder.init_grid()
    on_grid = np.searchsorted(decoder.grid_map, decoder.grid[0, 0])
    run = on_grid.shape[1]
    every = np.indices((len(decoder.grid_map),) * run).reshape(run, -1).T
    parts = np.split(every, range(_POINTS_AT_ONCE, len(every), _POINTS_AT_ONCE))
    found = [_neighbours(part, on_grid, _SHELLS[encoding]) for part in parts]
    counts, listed = (np.concatenate(each) for each in zip(*found, strict=True))
    # A list is padded with its last point.
    lengths = -(-counts // LIST_PADDING)
    repeats = np.ones(len(listed), np.int64)
    repeats[np.cumsum(counts) - 1] += lengths * LIST_PADDING - counts
    points = point_of(on_grid.T)
    spans, numbers = np.zeros(POINTS, np.uint32), np.zeros(POINTS, np.uint16)
    spans[point_of(every.T)] = (np.cumsum(lengths) - lengths) << SPAN_COUNT_BITS | counts
    numbers[points] = np.arange(len(points))
    neighbours = points[listed].repeat(repeats).astype(np.uint16)
    tables = np.concatenate([each.view(np.uint8) for each in (spans, numbers, neighbours)])
    return Grid(run, tables, spans, numbers, neighbours)


def _neighbours(wanted: Array, on_grid: Array, shells: int) -> tuple[Array, Array]:
    """How many each has, and their numbers: the nearest first, and otherwise in order."""
    # Small whole numbers, so the product is exact on every processor.
    products = (wanted.astype(F) @ on_grid.T.astype(F)).astype(np.int16)
    squares = [(each**2).sum(axis=1, dtype=np.int16) for each in (wanted, on_grid)]
    distances = squares[0][:, None] + squares[1] - 2 * products
    limit = nearest = distances.min(axis=1, keepdims=True)
    for _ in range(shells - 1):
        # Those within the limit wrap round to the top.
        limit = limit + 1 + (distances - limit - 1).view(np.uint16).min(axis=1, keepdims=True)
        limit = limit.astype(np.int16)
    rows, numbers = np.nonzero(distances <= np.where(nearest == 0, 0, limit))
    return np.bincount(rows), numbers[np.lexsort((distances[rows, numbers], rows))]


def nearest_points(grid: Grid, x: Array, w: Array, levels: Array, wanted: Array) -> Array:
    """The wanted point if the grid has it, and otherwise the neighbour with the least error.

    `levels` has the value of each level, for each run.
    """
    misses = levels - x[:, None]
    errors = (w[:, None] * misses * misses).reshape(grid.run, len(levels), -1)
    spans = grid.spans[wanted.reshape(-1)]
    starts, counts = (spans >> SPAN_COUNT_BITS) * LIST_PADDING, spans & (1 << SPAN_COUNT_BITS) - 1
    best, least = grid.neighbours[starts].astype(np.int32), np.full(len(spans), F(np.inf))
    for done in range(0, counts.max(), LIST_PADDING):
        left = np.flatnonzero(counts > max(done, 1))
        points = grid.neighbours[starts[left] + done + np.arange(LIST_PADDING)[:, None]]
        terms = zip(errors, levels_of(points, grid.run), strict=True)
        error = np.fmin(reduce(np.add, (table[level, left] for table, level in terms)), F(np.inf))
        first = error.argmin(axis=0), np.arange(len(left))
        best[left] = np.where(error[first] < least[left], points[first], best[left])
        least[left] = np.minimum(error[first], least[left])
    return best.reshape(wanted.shape)


def _in_runs(values: Array, run: int) -> Array:
    """Indexed by place in the run, and then by run in the group."""
    return values.reshape(-1, run, *values.shape[1:]).swapaxes(0, 1)


def _from_runs(values: Array) -> Array:
    return values.swapaxes(0, 1).reshape(-1, *values.shape[2:])


def fit_signed(kind: Signed, grid: Grid, values: Array, w: Array) -> tuple[Array, Array, Array]:
    """Each group's step, each run's point, and whether each value is negated."""
    negated = _signs(kind.even_signs, values, w)
    x = np.where(negated, -values, values)
    peak = x.max(axis=0)
    used, step = peak >= F(kind.negligible), peak / F(5 if grid.run == 8 else 15)
    if kind.again == "every run":
        step = fit_scales(x, w, 4)[0]
        peak = step * F(3)
        used &= peak > 0
    step, points = _fit_runs(kind, grid, x, w, peak, step)
    return np.where(used, np.abs(step), F(0)), points * used, (negated ^ (step < 0)) & used


def _signs(even: bool, x: Array, w: Array) -> Array:
    negated = _in_runs(x < 0, 8)
    if even:
        cheapest = _in_runs(w * x * x, 8).argmin(axis=0)
        odd = negated.sum(axis=0) % 2 == 1
        negated = negated ^ np.stack([odd & (cheapest == i) for i in range(8)])
    return _from_runs(negated)


def _fit_runs(
    kind: Signed, grid: Grid, x: Array, w: Array, peak: Array, step: Array
) -> tuple[Array, Array]:
    top = 2 if grid.run == 8 else 7
    runs, roots = _in_runs(x, grid.run), _in_runs(np.sqrt(w), grid.run)
    odd = (2 * np.arange(top + 1, dtype=F) + 1).reshape(-1, *[1] * x.ndim)

    def choose(inverse: Array, step: Array) -> tuple[Array, Array]:
        wanted = point_of(coded(F(0.5) * (inverse * runs - F(1)), 0, top))
        points = nearest_points(grid, runs, roots, odd * step, wanted)
        return points, points != wanted

    def sums(points: Array) -> tuple[Array, Array]:
        codes = (2 * _from_runs(levels_of(points, grid.run)) + 1).astype(F)
        return total(w * x * codes), total(w * codes * codes)

    merit, points = np.zeros_like(peak), np.zeros(runs.shape[1:], np.int32)
    strays = np.full(points.shape, kind.again != "strays")
    for trial in range(-kind.reach, kind.reach + 1):
        inverse = (F(2 * top + 1) + F(trial) * F(kind.stride)) / peak
        tried, moved = choose(inverse, F(1) / inverse)
        sum_cx, sum_cc = sums(tried)
        better = (sum_cc > 0) & (sum_cx * sum_cx > merit * sum_cc)
        step = np.where(better, sum_cx / sum_cc, step)
        merit = np.where(better, step * sum_cx, merit)
        points, strays = np.where(better, tried, points), np.where(better, moved, strays)
    if kind.again != "strays":
        strays |= strays.any(axis=0) | (kind.again == "every run")
    strays &= step > 0
    points = np.where(strays, choose(F(1) / step, step)[0], points)
    sum_cx, sum_cc = sums(points)
    return np.where(strays.any(axis=0) & (sum_cc > 0), sum_cx / sum_cc, step), points


def shifted_codes(points: Array, down: Array) -> Array:
    """-1, 0 or 1 for each value, an eighth higher or, where its run is `down`, lower."""
    return _from_runs(levels_of(points, 8).astype(F) - F(1) + np.where(down, -SHIFT, SHIFT))


def fit_shifted(grid: Grid, x: Array, w: Array, negligible: float) -> tuple[Array, Array, Array]:
    """Each group's step, and each run's point and whether it is shifted down."""
    order = x.argsort(axis=0, kind="stable")
    step, first, second, down = _best_split(x, w, order)
    used = (first >= 0) & (np.abs(x).max(axis=0) >= F(negligible))
    ranks, mirrored, step = order.argsort(axis=0), step < 0, np.abs(step)
    levels = (ranks >= first).astype(np.int32) + (ranks >= second)
    wanted = point_of(_in_runs(np.where(mirrored, 2 - levels, levels), 8))
    down = np.stack([(down >> (run == 0) & 1) != mirrored for run in range(len(wanted))]) & used
    values = np.stack([step * (F(n) + np.where(down, -SHIFT, SHIFT)) for n in (-1, 0, 1)])
    points = nearest_points(grid, _in_runs(x, 8), _in_runs(w, 8), values, wanted) * used
    codes = shifted_codes(points, down)
    sum_cx, sum_cc = total(w * codes * x), total(w * codes * codes)
    again = (points != wanted).any(axis=0) & (sum_cx > 0) & (sum_cc > 0)
    return np.where(used, np.where(again, sum_cx / sum_cc, step), F(0)), points, down


def _best_split(x: Array, w: Array, order: Array) -> tuple[Array, Array, Array, Array]:
    """The step, the two places that cut the sorted values into three, and the shifts.

    32 values are shifted together. Of 16, each eight have a shift, and a bit, of their own.
    """
    size, nothing = len(x), np.zeros((1, *x.shape[1:]), F)
    x, w = np.take_along_axis(x, order, 0), np.take_along_axis(w, order, 0)
    wx, ws = (np.concatenate([nothing, terms]).cumsum(axis=0) for terms in (w * x, w))

    def sums(first: int, second: int, down: int) -> tuple[Array, Array]:
        if size == 16:
            levels = _TERNARY.repeat([first, second - first, size - second])[:, None, None]
            codes = levels + np.where(down >> (order < 8) & 1, -SHIFT, SHIFT)
            return total(w * codes * x), total(w * codes * codes)
        codes = (_TERNARY + (-SHIFT if down else SHIFT))[:, None, None]
        of_wx, of_w = (np.diff(each[[0, first, second, size]], axis=0) for each in (wx, ws))
        return reduce(np.add, of_wx * codes), reduce(np.add, of_w * codes * codes)

    step, merit = nothing[0], nothing[0] - np.finfo(F).max
    best = np.full((3, *step.shape), -1)
    for first in range(size + 1):
        for second in range(first, size + 1):
            for down in (0, 3) if size == 32 else range(4):
                sum_cx, sum_cc = sums(first, second, down)
                better = (sum_cc > 0) & (sum_cx * sum_cx > merit * sum_cc)
                step = np.where(better, sum_cx / sum_cc, step)
                merit = np.where(better, step * sum_cx, merit)
                best[:, better] = [[first], [second], [down]]
    return step, best[0], best[1], best[2]
