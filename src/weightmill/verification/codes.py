"""Which codes no encoder of their type would have given the source's values.

`true` and `held` are the source's values and the file's, with a row for each group. `slack` is how
far from the source's the values may have been when they reached the encoder.
"""

import numpy as np

from weightmill.dtypes import NUMPY, Array
from weightmill.verification.scales import F16_SMALLEST, Scales

ARITHMETIC = 2.0**-20  # of an encoder and a decoder in float32, as a share of their numbers
# An encoder is often given a copy of the source in one of these.
COPIES = (NUMPY["F16"], NUMPY["BF16"])
SIGNS = 8  # the values of a grid type that share a byte of signs


def not_nearest(
    true: Array, held: Array, error: Array, scales: Scales, slack: Array | None = None
) -> Array:
    """The group of each value that the stored scales could have held more closely.

    `error` is the distance between the two.
    """
    surely_nearest = np.abs(scales.step) * np.float32(np.diff(scales.levels).min() / 2)
    places = np.flatnonzero(error > surely_nearest)
    for copy in (true.dtype, *COPIES):
        groups = places // true.shape[1]
        values = true.take(places).astype(copy).astype(np.float32)
        moved = 0 if slack is None else slack.take(places)
        places = places[_excess(values, held.take(places), scales, groups) > 2 * moved]
        if not len(places):
            break
    found: Array = places // true.shape[1]
    return found


def _excess(true: Array, held: Array, scales: Scales, groups: Array) -> Array:
    """By how much more than the encoder's own rounding each value is farther than need be."""
    step, offset, step_error, offset_error = (
        each.take(groups) if isinstance(each, np.ndarray) else each
        for each in (scales.step, scales.offset, scales.step_error, scales.offset_error)
    )
    levels, centred = scales.levels.astype(np.float32), true - offset
    nearest = levels[np.searchsorted((levels[1:] + levels[:-1]) / 2, centred / step)] * step
    reach = np.abs(centred) + np.abs(step) * np.diff(levels).max()
    moved = (step_error + ARITHMETIC) * reach + offset_error
    moved += ARITHMETIC * np.abs(offset) + F16_SMALLEST
    # ggml's rounding wraps where a value is millions of steps out of range, which changes little.
    least = np.abs(centred - nearest) * (1 + 2.0**-14)
    excess: Array = np.abs(held - true) - least - 2 * moved
    return excess


def out_of_order(true: Array, held: Array, slack: Array | None = None) -> Array:
    """For each group, whether no scale at all gives its codes, which then neither rise nor fall."""
    order = np.argsort(true) + np.arange(0, true.size, true.shape[1])[:, None]
    gap, rise = np.diff(true.take(order)), np.diff(held.take(order))
    if slack is not None:
        rise *= gap > 2 * slack.take(order)[:, 1:]
    # Equal values have one code.
    disordered: Array = ((rise < 0).any(1) & (rise > 0).any(1)) | ((gap == 0) & (rise != 0)).any(1)
    return disordered


def wrong_signs(true: Array, held: Array, free: int, slack: Array | None = None) -> Array:
    """The groups of `SIGNS` values in which more than `free` have the wrong sign.

    An encoder may turn all the signs over with a scale, and writes none where nothing matters.
    """
    clear = np.abs(true) > (F16_SMALLEST if slack is None else slack + F16_SMALLEST)
    wrong, right = (
        np.bitwise_count(np.packbits(clear & side)) for side in (true * held < 0, true * held > 0)
    )
    return np.flatnonzero((wrong > free) & (right > free) & (np.packbits(held < 0) > 0))
