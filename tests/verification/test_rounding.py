"""Every honest rounding passes, and a fault that is smaller than the rounding does not."""

import functools

import numpy as np
import pytest
from feedbacks import feedback_of, second_moment
from ggml_library import ggml_quantize
from hypothesis import given, settings
from hypothesis import strategies as st
from support import require

from weightmill.dtypes import NUMPY
from weightmill.formats.contents import Weight
from weightmill.gguf_types import ENCODINGS, FLOATS
from weightmill.tensors.kernels.affine import quantize_affine
from weightmill.tensors.kernels.fitted_blocks import ROUNDINGS
from weightmill.tensors.kernels.q8 import dequantize_q8, quantize_q8
from weightmill.tensors.kernels.quants import quantize
from weightmill.tensors.recipes.affine import Packed
from weightmill.tensors.recipes.fitted import fit
from weightmill.tensors.recipes.ggml import Decoded
from weightmill.tensors.recipes.lora import low_rank
from weightmill.tensors.recipes.tensor import Tensor, constant
from weightmill.verification.bounds import loosened, tolerance
from weightmill.verification.scales import BF16_RELATIVE, OF_BLOCKS
from weightmill.verification.tensors import check_tensors

SHAPE, SPREAD = (64, 512), 0.02
GRIDS = [name for name in ENCODINGS if name not in (*FLOATS, *OF_BLOCKS)]
OTHERS = ("q8", "affine2", "affine3", "affine4", "affine8")
# Each type, and whether it is given an importance matrix.
KINDS = [(name, False) for name in (*OF_BLOCKS, *OTHERS, "iq3_s")]
KINDS += [(name, True) for name, kind in ENCODINGS.items() if kind.uses_matrix]


def normal(seed, shape=SHAPE):
    return np.random.default_rng(seed).standard_normal(shape, np.float32) * np.float32(SPREAD)


def importance(skew, cols=SHAPE[1]):
    return np.random.default_rng(1).lognormal(0, skew, cols).astype(np.float32)


def encoded(values, encoding, weights=None):
    if encoding.startswith("affine"):
        bits = int(encoding[-1])
        parts = [constant("w", part) for part in quantize_affine(values, bits, 32)]
        return Weight(Packed("w", "F32", values.shape, *parts, bits, 32), encoding)
    if encoding == "q8":
        flat = dequantize_q8(quantize_q8(values), values.size)
        return Weight(constant("w", flat.reshape(values.shape)), encoding)
    if encoding in FLOATS:
        return Weight(constant("w", values.astype(NUMPY[encoding.upper()])), encoding)
    if encoding in GRIDS:  # the kernels' tests hold these to ggml's, which take seconds to start
        return of_blocks(quantize(values, encoding, weights), encoding)
    return of_blocks(ggml_quantize(require("llama-quantize"), values, encoding, weights), encoding)


def of_blocks(blocks, encoding):
    cols = blocks.shape[1] // ENCODINGS[encoding].nbytes * ENCODINGS[encoding].values
    values = Decoded("w", "F32", (len(blocks), cols), constant("w", blocks), encoding)
    return Weight(values, encoding)


def finding(source, weight, slack=0, **made):
    true = source if isinstance(source, Tensor) else constant("w", source.astype(np.float32))
    return check_tensors(
        {"w": true}, {"w": weight}, (), lambda *pair: loosened(tolerance(*pair, **made), slack)
    )


def awkward_weights():
    random, shape = np.random.default_rng(0), (32, 256)
    outliers, dead = normal(1, shape), normal(2, shape)
    outliers[:, [7, 100]] *= 60
    dead[:5] *= np.array([0, 1e-2, 1e-4, 1e-6, 1e-20], np.float32)[:, None]
    dead[:, 40:48] *= 1e-4
    yield from (outliers, dead, normal(3, shape) + np.float32(2 * SPREAD))
    yield (random.standard_t(2.5, shape) * SPREAD).astype(np.float32)
    yield np.rint(normal(4, shape) / SPREAD).clip(-1, 1) * np.float32(SPREAD)


def awkward_importances():
    massive, gaps = np.ones(256, np.float32), importance(1, 256)
    massive[[9, 100, 200]] = 1e8
    gaps[32:64] = gaps[::5] = 0
    return massive, gaps, importance(5, 256)


@pytest.mark.parametrize(("encoding", "weighted"), KINDS)
def test_outliers_dead_rows_and_extreme_importance_pass(encoding, weighted):
    for values in awkward_weights():
        for weights in awkward_importances() if weighted else [None]:
            weight = encoded(values, encoding, weights)
            assert not finding(values, weight, weighted=weighted).faults


@pytest.mark.parametrize("encoding", ["f16", "bf16", "q8", "q8_0", "q4_1", "q6_k", "affine4"])
@settings(max_examples=15, derandomize=True, database=None, deadline=None)
@given(seed=st.integers(0, 999), exponent=st.integers(-10, 1), mean=st.sampled_from([0, 1, -40]))
def test_weights_of_any_size_pass(encoding, seed, exponent, mean):
    tails = np.random.default_rng(seed).standard_t(2, (16, 256)).clip(-500, 500)
    values = ((tails + mean) * 10.0**exponent).astype(np.float32)
    assert not finding(values, encoded(values, encoding)).faults


@pytest.mark.parametrize("copy", ["F16", "BF16"])
@pytest.mark.parametrize("encoding", ["q8_0", "q6_k", "q4_0", "iq4_xs"])
def test_a_file_made_from_a_half_precision_copy_passes(encoding, copy):
    source = normal(0)
    weight = encoded(source.astype(NUMPY[copy]).astype(np.float32), encoding)
    assert not finding(source, weight).faults


@pytest.mark.parametrize(("encoding", "weighted"), KINDS)
def test_faults_smaller_than_the_rounding_are_caught(encoding, weighted):
    source, weights = normal(0), importance(1.5) if weighted else None
    row = np.arange(len(source))[:, None] == 11
    planted = {
        "scaled": source * np.float32(0.93),
        "noisy": source + normal(1) / 20,
        "a row zeroed": source * ~row,
        "a row doubled": source + source * row,
        "fine-tuned": source + normal(2) / 100,
    }
    passed = {
        name
        for name, values in {"right": source, **planted}.items()
        if not finding(source, encoded(values, encoding, weights), weighted=weighted).faults
    }
    # The codes of iq1 keep no sign or order by which so small a change would show.
    assert passed == ({"right", "noisy", "fine-tuned"} if "iq1" in encoding else {"right"})


@pytest.mark.parametrize(
    ("claimed", "real"), [("f32", "f16"), ("f16", "bf16"), ("bf16", "q8"), ("q8", "q5_0")]
)
def test_the_next_coarser_encoding_is_beyond_the_bound(claimed, real):
    assert finding(normal(0), Weight(encoded(normal(0), real).values, claimed)).faults


@pytest.mark.parametrize("encoding", ["q4_k", "tq2_0"])
def test_a_ternary_model_out_of_scale_is_caught_by_its_slope(encoding):
    source = np.sign(normal(0)) * np.float32(SPREAD)
    faults = finding(source, encoded(source * np.float32(0.93), encoding)).faults
    assert "a slope of 0.9" in faults[0]


def adapted(size):
    """A BF16 base, and that base with an adapter whose change is `size` times its spread."""
    base = normal(0).astype(NUMPY["BF16"])
    left, right = constant("b", normal(3, (SHAPE[0], 4))), constant("a", normal(4, (4, SHAPE[1])))
    return base.astype(np.float32), low_rank(constant("w", base), left, right, size / SPREAD / 2)


@pytest.mark.parametrize(
    ("encoding", "size"), [("bf16", 0.004), ("q4_k", 0.005), ("q5_0", 0.005), ("iq1_s", 0.05)]
)
def test_an_adapter_left_out_or_merged_twice_is_caught(encoding, size):
    """With the slack that another program's merge needs, which hides so small a change."""
    base, merged = adapted(size)

    def held_to_merged(values):
        weight = encoded(values, encoding, importance(1))
        return finding(merged, weight, 2 * BF16_RELATIVE, weighted=True)

    right = held_to_merged(merged.load())
    assert not right.faults
    assert right.figures["adapter_slope"] == pytest.approx(1, abs=0.2)
    assert not held_to_merged(merged.load().astype(NUMPY["BF16"]).astype(np.float32)).faults
    for wrong in (base, 3 * merged.load() - 2 * base):
        assert "of the adapter's change" in held_to_merged(wrong).faults[0]


def test_an_adapter_that_honest_rounding_loses_is_named():
    on_the_grid = encoded(normal(0), "q4_0").values.load()
    merged = adapted(0.01)[1]
    merged = low_rank(constant("w", on_the_grid), merged.left, merged.right, merged.scale)
    found = finding(merged, encoded(merged.load(), "q4_0"))
    assert (found.faults, "rounding has lost the rest" in found.notes[0]) == ([], True)


@functools.cache
def feedback():
    random = np.random.default_rng(0)
    return feedback_of(second_moment(random, SHAPE[1]), np.arange(SHAPE[1]))


def fed_back(values, encoding):
    return of_blocks(fit(values, encoding, feedback()), encoding)


@pytest.mark.parametrize("encoding", [*ROUNDINGS, "iq3_s", "iq2_xs"])
def test_fed_back_errors_pass_only_in_a_file_that_says_so(encoding):
    assert finding(normal(0), fed_back(normal(0), encoding), weighted=True).faults
    for values in (normal(0), *(np.hstack([each, each[::-1]]) for each in awkward_weights())):
        assert not finding(values, fed_back(values, encoding), fitted=True).faults


@pytest.mark.parametrize("encoding", ["q6_k", "q5_0", "q4_k", "iq4_xs", "q3_k", "iq3_s"])
@pytest.mark.parametrize("encode", [fed_back, encoded])
def test_saying_so_hides_no_fault(encode, encoding):
    source, row = normal(0), np.arange(SHAPE[0])[:, None] == 11
    planted = [source * np.float32(0.93), source + normal(1) / 20, source * ~row]
    if encoding in ("q6_k", "q5_0"):  # noise that spares the column which takes no feedback
        planted.append(source + normal(1) / 3 * (np.arange(SHAPE[1]) > 0))
    for wrong in planted:
        assert finding(source, encode(wrong, encoding), fitted=True).faults


@pytest.mark.parametrize(("encoding", "made"), [("q4_0", "weighted"), ("q4_k", "fitted")])
def test_one_spoilt_scale_is_caught_where_the_codes_cannot_show_it(encoding, made):
    encode = fed_back if made == "fitted" else functools.partial(encoded, weights=importance(1))
    blocks = encode(normal(0), encoding).values.blocks.load().copy()
    blocks[11, -ENCODINGS[encoding].nbytes :][:2].view(np.float16)[:] *= 8
    assert (
        "beyond the bound"
        in finding(normal(0), of_blocks(blocks, encoding), **{made: True}).faults[0]
    )
