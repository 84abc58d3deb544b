"""What each encoding may do to the source's values. docs/verification.md explains the limits."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from weightmill.dtypes import Array
from weightmill.formats.contents import Weight
from weightmill.gguf_types import ENCODINGS
from weightmill.tensors.recipes.affine import Packed
from weightmill.tensors.recipes.ggml import Decoded
from weightmill.tensors.recipes.tensor import Tensor
from weightmill.verification.difference import Bound, largest
from weightmill.verification.rounding import RUN_VALUES, Quantised
from weightmill.verification.scales import (
    BF16_RELATIVE,
    F16_RELATIVE,
    F16_SMALLEST,
    OF_BLOCKS,
    Scales,
    of_affine,
)

# Room for the float32 arithmetic of the encoder, the decoder and the bound itself.
SLACK = 1.001
SMALLEST = {"f32": 2.0**-149, "f16": F16_SMALLEST, "bf16": 2.0**-134}
# Under these, a block's f16 scale may round to nothing. A scale of scales does so sooner.
FAINT, FAINT_IN_GROUPS = 2.0**-16, 2.0**-11
# With a matrix an encoder gives up the columns that matter least. Beside one of huge importance,
# the fit of a scale with an offset is ill-conditioned, and may leave the others far off.
WEIGHTED_ERROR, ILL_CONDITIONED_ERROR = 2.0, 256.0
WITH_OFFSETS = ("q5_1", "q4_1", "q5_k", "q4_k", "q2_k", "iq1_s", "iq1_m")
# With a matrix, ggml fits the scales of these again once it has chosen their codes.
REFITTED = ("q4_0", "q4_1", "q5_0", "q5_1")
# Of eight signs, the smaller grid types store seven, and make the number of minuses even.
FREE_SIGNS = {"iq3_s": 0, "iq2_s": 0, "iq3_xxs": 1, "iq2_xs": 1, "iq2_xxs": 1}
# ggml enlarges the scales of the grid types on purpose. These are their measured slopes.
GAINS = {"iq3_s": 1.033, "iq3_xxs": 1.022, "iq2_s": 1.037, "iq2_xs": 1.055, "iq2_xxs": 1.05}
GAINS |= {"iq1_s": 1.1, "iq1_m": 1.1}
WIDE_LEEWAY = 0.3  # for a type whose scales are powers of two, or whose encoder we do not know


@dataclass(frozen=True)
class Tolerance:
    """For an encoding in which the source's values alone say how far each may be off."""

    each: Bound | None  # None if values must be equal


def tolerance(
    true: Tensor, weight: Weight, *, weighted: bool = False, fitted: bool = False
) -> Tolerance | Quantised:
    """`weighted` and `fitted` are what the file says of how it was made."""
    encoding, values = weight.encoding, weight.values
    if isinstance(values, Packed):
        # The range of a group is at most twice its largest value.
        error = 2 / (2**values.bits - 1) + 4 * BF16_RELATIVE
        scales_of = partial(of_affine, values)
        return Quantised(values.group_size, error, FAINT, scales_of, ordered=RUN_VALUES)
    if encoding in SMALLEST:
        return Tolerance(partial(_rounded, ENCODINGS[encoding].error, SMALLEST[encoding]))
    if encoding == "q8":
        return Tolerance(_q8)
    if isinstance(values, Decoded):
        return _of_blocks(values, weighted or fitted, fitted)
    return Tolerance(None)


def loosened(allowed: Tolerance | Quantised, share: float) -> Tolerance | Quantised:
    """For values that two programs compute, each to within `share` of their neighbours' size."""
    if isinstance(allowed, Quantised):
        return replace(allowed, slack=share)
    each = allowed.each
    if each is None or not share:
        return allowed
    return Tolerance(lambda values: each(values) + _peaks(values) * (share * SLACK))


def _of_blocks(values: Decoded, weighted: bool, fitted: bool) -> Quantised:
    name = values.encoding
    if (kind := ENCODINGS.get(name)) is None:  # one that we do not write
        return Quantised(values.cols, WEIGHTED_ERROR, FAINT_IN_GROUPS, leeway=WIDE_LEEWAY)

    def scales(rows: range) -> Scales:
        blocks = values.blocks.read(rows, range(values.blocks.cols))
        return OF_BLOCKS[name](blocks.reshape(-1, kind.nbytes))

    # Without a matrix, the grid types take a value's square for its importance.
    weighted = kind.uses_matrix and (weighted or name not in OF_BLOCKS)
    error = WEIGHTED_ERROR * max(1, kind.error) if weighted or fitted else kind.error
    is_ggmls = not (fitted and name in OF_BLOCKS)
    return Quantised(
        block=kind.values,
        error=ILL_CONDITIONED_ERROR if weighted and is_ggmls and name in WITH_OFFSETS else error,
        faint=FAINT if kind.group == kind.values else FAINT_IN_GROUPS,
        scales=scales if name in OF_BLOCKS else None,
        refits=weighted and name in REFITTED,
        free_signs=FREE_SIGNS.get(name),
        gain=GAINS.get(name, 1.0),
        leeway=WIDE_LEEWAY if name == "mxfp4" else Quantised.leeway,
        weighted=weighted,
        fitted=fitted,
    )


def _rounded(relative: float, smallest: float, values: Array) -> Array:
    bound: Array = np.maximum(np.abs(values) * (relative * SLACK), smallest)
    return bound


def _q8(values: Array) -> Array:
    """Half a step of the block's largest magnitude, which .pap stores as f16."""
    half_step = _peaks(values) * (0.5 / 127 * SLACK)
    bound: Array = half_step + _rounded(F16_RELATIVE, F16_SMALLEST, values)
    return bound


def _peaks(values: Array) -> Array:
    return largest(np.abs(values), 32).repeat(32)[: len(values)]
