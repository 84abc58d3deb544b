"""The twins of ggml's IQ1, IQ2 and IQ3 encoders, in the manner of encoders.py.

grid_encoders.h has the same in C.
"""

from collections.abc import Callable
from functools import partial, reduce

import numpy as np

from weightmill.dtypes import Array
from weightmill.tensors.kernels.encoders import (
    Fields,
    as_half,
    in_groups,
    in_order,
    packed,
    raised_importance,
)
from weightmill.tensors.kernels.grids import Signed, fit_shifted, fit_signed, grid_of, shifted_codes
from weightmill.tensors.kernels.searches import F, coded, total

# ggml has no way to encode these without an importance matrix. We weigh all columns alike.
ONLY_WEIGHTED = ("iq1_s", "iq2_xxs", "iq2_xs")
# The search, the factor of the variance in the weights, and the correction of the block's step.
_SIGNED = {
    "iq2_xxs": (Signed(32, 6, 0.1, 1e-15, True, "every run"), 1, 1),
    "iq2_xs": (Signed(16, 9, 0.1, 1e-15, True, "strays"), 1, 1),
    "iq2_s": (Signed(16, 9, 0.1, 1e-8, False, "strays"), 2, 0.9875),
    "iq3_xxs": (Signed(32, 15, 0.2, 1e-8, True, "strays"), 2, 1.0125),
    "iq3_s": (Signed(32, 9, 0.2, 2**-149, False, "all if any strays"), 2, 1.033),
}


def _odd_scales(steps: Array, top: int) -> tuple[Array, Array, Array]:
    """The block's step, each group's as an odd multiple of it, and whether any is not zero."""
    high = reduce(lambda a, b: np.where(a > b, a, b), steps, np.zeros_like(steps[0]))
    d = high / F(2 * top + 1)
    return d, coded(F(0.5) * (F(1) / d * steps - F(1)), 0, top).astype(np.int64), high != 0


def _joined(parts: Array, bits: int, count: int) -> Array:
    """Each `count` rows as one, with the first in the lowest bits."""
    return reduce(np.add, (parts[i::count].astype(np.int64) << bits * i for i in range(count)))


def _bytes(numbers: Array, each: int) -> Array:
    return np.stack([numbers >> 8 * i for i in range(each)], axis=1).reshape(-1, numbers.shape[-1])


def _signed(encoding: str, rows: Array, importance: Array | None) -> Fields:
    """The IQ2 and IQ3 types."""
    (kind, factor, correction), grid = _SIGNED[encoding], grid_of(encoding)
    x = in_groups(rows, kind.size)
    w = x * x
    if importance is not None:
        w = in_groups(raised_importance(rows, importance, 256, factor), kind.size)
    elif encoding == "iq2_s":
        w += F(0.25) * (F(2) * total(np.square(rows.reshape(-1, 256).T)) / F(256))
    steps, points, negated = fit_signed(kind, grid, x, w)
    d, scales, used = _odd_scales(steps, 15)
    numbers, signs = in_order(grid.numbers[points]), packed(in_order(negated), 1, 1)
    head, nibbles = as_half(d * F(correction))[0], packed(scales, 4, 1)
    if encoding == "iq2_s":
        return [head, numbers, signs, packed(numbers >> 8, 2, 1), nibbles]
    if encoding == "iq3_s":
        # After a group of zeros ggml writes the next ones too early, which scrambles the block.
        return [head, numbers, packed(numbers >> 8, 1, 1), signs, nibbles]
    numbers, signs = numbers * used, (signs & 0x7F) * used
    if encoding == "iq2_xs":
        return [head, _bytes(numbers | signs << 9, 2), nibbles]
    words = _joined(signs, 7, 4) | scales << 28
    if encoding == "iq3_xxs":
        return [head, numbers, _bytes(words, 4)]
    return [head, _bytes(_joined(numbers, 8, 4) | words << 32, 8)]


def _shifted(size: int, rows: Array, importance: Array | None) -> Fields:
    """IQ1_S for groups of 32, and IQ1_M for groups of 16."""
    grid, x = grid_of("iq1_s"), in_groups(rows, size)
    w = x * x
    if importance is not None:
        w = in_groups(raised_importance(rows, importance, 256, 2), size)
    steps, points, down = fit_shifted(grid, x, w, 1e-12 if size == 32 else 1e-7)
    d, scales, used = _odd_scales(steps, 7)
    numbers, bits = in_order(grid.numbers[points]), in_order(down & used)
    if size == 32:
        high = _joined(numbers >> 8, 3, 4) | scales << 12 | bits[::4] << 15
        return [as_half(d * F(1.125))[0], numbers, _bytes(high, 2)]
    # The block's step is fitted again, and its half lies in the top bits of the scales.
    codes = shifted_codes(points, down) * (2 * scales + 1).astype(F)
    sum_cx, sum_cc = (total((w * codes * by).swapaxes(0, 1).reshape(256, -1)) for by in (x, codes))
    d = np.where(used & (sum_cc > 0), sum_cx / sum_cc, d)
    half = _joined(as_half(d * F(1.1125))[0], 8, 2)
    words = _joined(scales, 3, 4) | half >> 4 * np.arange(4)[:, None] << 12
    return [numbers, packed(numbers >> 8 | bits << 3, 4, 1), _bytes(words, 2)]


GRID_TWINS: dict[str, Callable[[Array, Array | None], Fields]] = {
    "iq1_s": partial(_shifted, 32),
    "iq1_m": partial(_shifted, 16),
    **{encoding: partial(_signed, encoding) for encoding in _SIGNED},
}
