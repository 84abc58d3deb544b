"""How ggml looks for the step of a group of weights. searches.h has the same in C.

The first axis of an array runs through a group, and any others across groups. Everything is
float32, and the order of each operation is part of the result. Callers silence NumPy's warnings:
a branch is computed for every group, and then kept for some.
"""

from dataclasses import dataclass
from functools import reduce

import numpy as np

from weightmill.dtypes import Array

F = np.float32
NEGLIGIBLE = F(1e-15)
SWEEPS = 5
# What the 16 codes of IQ4_NL and IQ4_XS stand for.
LEVELS = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], F)
BOUNDARIES = (LEVELS[:-1] + LEVELS[1:]) / F(2)


@dataclass(frozen=True)
class Trials:
    """A group's range is cut into `top + first + stride * i` steps, for each i below `count`."""

    first: float
    stride: float
    count: int
    squared: bool = True  # Whether errors are squared, or absolute.


def total(terms: Array) -> Array:
    """First to last. NumPy's own sum may go by pairs."""
    return reduce(np.add, terms, np.zeros(terms.shape[1:], F))


def rounded(values: Array) -> Array:
    """To nearest even. As in ggml, what lies beyond 2^22 wraps, and NaN gives zero."""
    whole: Array = ((values + F(3 << 22)).view(np.int32) & 0x7FFFFF) - 0x400000
    return whole


def coded(values: Array, low: int, high: int) -> Array:
    return rounded(values).clip(low, high).astype(F)


def first_best(values: Array, merits: Array) -> Array:
    """The first value of the greatest merit, or zero if no merit is positive."""
    merits = np.where(merits > 0, merits, F(0))
    best = np.take_along_axis(values, merits.argmax(axis=0)[None], axis=0)[0]
    return np.where(merits.any(axis=0), best, F(0))


def peak_of(values: Array) -> Array:
    """The first value of the greatest magnitude, with its sign."""
    return first_best(values, np.abs(values))


def extremes(x: Array) -> tuple[Array, Array]:
    """The least and the greatest. Of two zeros, the first gives its sign."""
    low, high = (np.take_along_axis(x, at[None], 0)[0] for at in (x.argmin(0), x.argmax(0)))
    return low, high


def reciprocal(values: Array) -> Array:
    return np.where(values != 0, F(1) / values, F(0))


def level_codes(values: Array) -> Array:
    return np.searchsorted(BOUNDARIES, values, side="right")


def fit_offset(x: Array, w: Array, top: int, trials: Trials) -> tuple[Array, Array, Array]:
    """The step, offset and codes for `x = step * code + offset`, with codes from 0 to `top`."""

    def error_of(step: Array, offset: Array, codes: Array) -> Array:
        miss = step * codes + offset - x
        return total(w * (miss * miss if trials.squared else np.abs(miss)))

    low, high = extremes(x)
    offset = low = np.where(low > 0, F(0), low)
    sum_w, sum_x = reduce(np.add, w), reduce(np.add, w * x)
    inverse = F(top) / (high - offset)
    step, codes = F(1) / inverse, coded(inverse * (x - offset), 0, top)
    least = error_of(step, offset, codes)
    for trial in range(trials.count):
        # Each trial starts from the best offset so far.
        inverse = (F(trials.first) + F(trials.stride) * F(trial) + F(top)) / (high - offset)
        tried = coded(inverse * (x - offset), 0, top)
        weighted = w * tried
        sum_c, sum_cc, sum_cx = total(weighted), total(weighted * tried), total(weighted * x)
        determinant = sum_w * sum_cc - sum_c * sum_c
        new_step = (sum_w * sum_cx - sum_x * sum_c) / determinant
        new_offset = (sum_cc * sum_x - sum_c * sum_cx) / determinant
        new_step = np.where(new_offset > 0, sum_cx / sum_cc, new_step)
        new_offset = np.where(new_offset > 0, F(0), new_offset)
        error = error_of(new_step, new_offset, tried)
        better = (determinant > 0) & (error < least)
        least, codes = np.where(better, error, least), np.where(better, tried, codes)
        step, offset = np.where(better, new_step, step), np.where(better, new_offset, offset)
    flat = high == low
    return np.where(flat, F(0), step), np.where(flat, low, offset), np.where(flat, F(0), codes)


def fit_centred(x: Array, w: Array, half: int) -> tuple[Array, Array]:
    """The step and codes for `x = step * (code - half)`, with codes below `2 * half`."""
    peak, wx = peak_of(x), w * x

    def attempt(tenths: int) -> tuple[Array, Array, Array]:
        codes = coded(-(F(half) + F(0.1) * F(tenths)) / peak * x, -half, half - 1)
        return codes, total(wx * codes), total(w * codes * codes)

    codes, sum_cx, sum_cc = attempt(0)
    step = np.where(sum_cc != 0, sum_cx / sum_cc, F(0))
    merit = step * sum_cx
    for tenths in (*range(-9, 0), *range(1, 10)):
        tried, sum_cx, sum_cc = attempt(tenths)
        better = (sum_cc > 0) & (sum_cx * sum_cx > merit * sum_cc)
        step, codes = np.where(better, sum_cx / sum_cc, step), np.where(better, tried, codes)
        merit = np.where(better, step * sum_cx, merit)
    empty = np.abs(peak) < NEGLIGIBLE
    return np.where(empty, F(0), step), np.where(empty, F(0), codes + F(half))


def fit_levels(x: Array, w: Array) -> Array:
    """The step for `x = step * LEVELS[code]`."""
    peak = peak_of(x)

    def attempt(inverse: Array) -> tuple[Array, Array]:
        levels = LEVELS[level_codes(inverse * x)]
        weighted = w * levels
        return total(weighted * x), total(weighted * levels)

    sum_cx, sum_cc = attempt(F(1) / (peak / F(127)))
    step = np.where(sum_cc > 0, sum_cx / sum_cc, F(0))
    merit = step * sum_cx
    for end in range(-134, -119):
        sum_cx, sum_cc = attempt(F(end) / peak)
        better = (sum_cc > 0) & (sum_cx * sum_cx > merit * sum_cc)
        step = np.where(better, sum_cx / sum_cc, step)
        merit = np.where(better, step * sum_cx, merit)
    return np.where(np.abs(peak) < NEGLIGIBLE, F(0), step)


def fit_three_bits(x: Array) -> tuple[Array, Array]:
    """As `fit_centred` with a half of 4, but by improving one code at a time."""
    peak = peak_of(x)
    step, codes = _descend(x, x * x, coded(F(-4) / peak * x, -4, 3), -4, 3)
    empty = np.abs(peak) < NEGLIGIBLE
    return np.where(empty, F(0), step), np.where(empty, F(0), codes + F(4))


def fit_scales(x: Array, w: Array, top: int) -> tuple[Array, Array]:
    """The step and codes for `x = step * code`. The code of a negative x wraps, as a byte."""
    high = reduce(lambda a, b: np.where(a > b, a, b), x, np.zeros(x.shape[1:], F))

    def error_of(inverse: Array, codes: Array) -> Array:
        miss = x - F(1) / inverse * codes.astype(F)
        return total(w * miss * miss)

    inverse = F(top) / high
    least = error_of(inverse, rounded(inverse * x) & 0xFF)
    for tenths in (*range(-4, 0), *range(1, 5)):
        tried = (F(0.1) * F(tenths) + F(top)) / high
        error = error_of(tried, np.minimum(rounded(tried * x), top))
        inverse = np.where(error < least, tried, inverse)
        least = np.where(error < least, error, least)
    step, codes = _descend(x, w, coded(inverse * x, -(1 << 22), top), -(1 << 22), top)
    empty = high < NEGLIGIBLE
    return np.where(empty, F(0), step), np.where(empty, 0, codes.astype(np.int32))


def _descend(x: Array, w: Array, codes: Array, low: int, high: int) -> tuple[Array, Array]:
    """Moves each code in turn to where the others want it, if the fit gains by that."""
    scales = low != -4

    def stored(codes: Array) -> Array:
        return (codes.astype(np.int32) & 0xFF).astype(F) if scales else codes

    wx = w * x
    sum_cx, sum_cc = total(wx * codes), total(w * codes * codes)
    codes = stored(codes)
    for i in list(range(len(x))) * SWEEPS:
        rest_cx, rest_cc = sum_cx - wx[i] * codes[i], sum_cc - w[i] * codes[i] * codes[i]
        code = coded(x[i] * rest_cc / rest_cx, low, high)
        new_cx, new_cc = rest_cx + wx[i] * code, rest_cc + w[i] * code * code
        better = (rest_cx > 0) & ((rest_cc if scales else new_cc) > 0) & (code != codes[i])
        better &= new_cx * new_cx * sum_cc > sum_cx * sum_cx * new_cc
        codes[i] = np.where(better, stored(code), codes[i])
        sum_cx, sum_cc = np.where(better, new_cx, sum_cx), np.where(better, new_cc, sum_cc)
    return np.where(sum_cc > 0, sum_cx / sum_cc, F(0)), codes
