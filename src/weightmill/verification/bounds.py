"""The error that each encoding may give a value. docs/verification.md derives them."""

import math
import re
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from weightmill.dtypes import Array
from weightmill.formats.contents import Weight
from weightmill.tensors.recipes.affine import Packed
from weightmill.tensors.recipes.tensor import Tensor
from weightmill.verification.difference import Bound, Difference

F16_RELATIVE = 2.0**-11
F16_SMALLEST = 2.0**-25  # half the spacing of subnormal numbers
BF16_RELATIVE = 2.0**-8
# What a K-quant may lose of very small weights, whose f16 scale of scales rounds to nothing.
SCALE_UNDERFLOW = 2.0**-13
# Room for the float32 arithmetic of the encoder, the decoder and the bound itself.
SLACK = 1.001
# By bits, for the types that pick groups of values from a grid: the error of a value as a share
# of its block's largest, and the relative error of the tensor.
GRIDS = {3: (3.0, 0.6), 2: (4.0, 0.85), 1: (8.0, 0.9)}
# The same, after the size of the block.
OTHERS = {
    **dict.fromkeys(("tq1_0", "tq2_0"), (256, 0.501, math.inf)),
    **dict.fromkeys(("mxfp4", "nvfp4"), (32, 0.3, 0.3)),
    "q1_0": (128, 1.001, math.inf),
}


@dataclass(frozen=True)
class Tolerance:
    each: Bound | None  # None if values must be equal
    relative: float = math.inf  # of the tensor as a whole

    def allows(self, error: Difference) -> bool:
        whole = error.relative <= self.relative or error.largest <= SCALE_UNDERFLOW
        return whole and error.beyond_bound == 0


def tolerance(true: Tensor, weight: Weight, *, weighted: bool = False) -> Tolerance:
    """`weighted` is whether an importance matrix may have steered the encoder."""
    encoding = weight.encoding
    if isinstance(true, Packed):  # it passes through
        return Tolerance(None)
    if isinstance(weight.values, Packed):
        return Tolerance(partial(_affine, weight.values.bits, weight.values.group_size))
    if encoding == "f32":
        return Tolerance(partial(_rounded, 2.0**-24, 2.0**-149))
    if encoding == "f16":
        return Tolerance(partial(_rounded, F16_RELATIVE, F16_SMALLEST))
    if encoding == "bf16":
        return Tolerance(partial(_rounded, BF16_RELATIVE, 2.0**-134))
    if encoding == "q8":  # stores the block's largest magnitude as f16
        return Tolerance(partial(_blocked, 32, 0.5 / 127 + F16_RELATIVE, F16_SMALLEST))
    if encoding == "q8_0":  # stores the step as f16, and multiplies it by up to 127
        # Whisper's matrices are rounded to f16 first, as whisper.cpp's quantiser has them.
        return Tolerance(partial(_blocked, 32, 0.5 / 127 + 2 * F16_RELATIVE, 128 * F16_SMALLEST))
    if encoding == "q4_0" and not weighted:  # codes run from -8 to 7, so one end is a step short
        return Tolerance(partial(_blocked, 32, 1 / 8 + 2 * F16_RELATIVE, 9 * F16_SMALLEST))
    # The others search for their scales and may clip, so their bounds are chosen and not derived.
    if encoding in OTHERS:
        block, share, whole = OTHERS[encoding]
    elif match := re.fullmatch(r"(i?)q([1-6])_(\w+)", encoding):
        bits, block = int(match[2]), 32 if match[3] in ("0", "1", "nl") else 256
        share = 4 / 2**bits
        whole = min(share, 0.6)
        if match[1] and bits in GRIDS:
            share, whole = GRIDS[bits]
        elif weighted:  # it gives up the columns that matter least
            share, whole = 2.0, max(whole, 0.3)
    else:
        return Tolerance(None)
    return Tolerance(partial(_blocked, block, share, SCALE_UNDERFLOW), whole)


def loosened(allowed: Tolerance, share: float) -> Tolerance:
    """For values that two programs compute, each to within `share` of their neighbours' size."""
    each = allowed.each
    if each is None or not share:
        return allowed
    return replace(allowed, each=lambda values: each(values) + _blocked(32, share, 0, values))


def _rounded(relative: float, smallest: float, values: Array) -> Array:
    bound: Array = np.maximum(np.abs(values) * (relative * SLACK), smallest)
    return bound


def _blocked(block: int, share: float, smallest: float, values: Array) -> Array:
    peaks = _largest(np.abs(values), block)
    return np.repeat((peaks * share + smallest) * SLACK, block)[: len(values)]


def _affine(bits: int, group: int, values: Array) -> Array:
    high, low = _largest(values, group), -_largest(-values, group)
    step = np.maximum((high - low) / (2**bits - 1), 1e-7)
    # The weight, the scale and the bias are each rounded to BF16.
    rounding = (step * 2**bits + 3 * np.maximum(high, -low)) * BF16_RELATIVE
    return np.repeat((step + rounding) * SLACK, group)[: len(values)]


def _largest(values: Array, block: int) -> Array:
    """The maximum of each block, whose size is a power of two. The last may be short."""
    if len(values) % block:
        values = np.pad(values, (0, -len(values) % block), mode="edge")
    # Several times as fast as a reduction along a short axis.
    while block > 1:
        values, block = np.maximum(values[::2], values[1::2]), block // 2
    return values
