"""The feedback kernel: one result everywhere, and blocks that gguf decodes to a lower cost."""

from dataclasses import replace

import numpy as np
import pytest
from feedbacks import feedback_of, second_moment, shuffled
from gguf import GGMLQuantizationType, dequantize
from kernel_cases import SOUND, assert_c_equals_twin, needs_c

from weightmill.dtypes import NUMPY
from weightmill.errors import WeightmillError
from weightmill.gguf_types import ENCODINGS
from weightmill.tensors.kernels.faults import NotFinite, Overflow
from weightmill.tensors.kernels.fitted_blocks import ROUNDINGS
from weightmill.tensors.kernels.quants import quantize
from weightmill.tensors.recipes import fitted
from weightmill.tensors.recipes.fitted import fit, fit_int4
from weightmill.tensors.recipes.tensor import constant


def case(cols, rows=20):
    random = np.random.default_rng(cols)
    moment = second_moment(random, cols)
    matrix = (random.standard_t(8, (rows, cols)) * 0.03).astype(np.float32)
    return matrix, moment, feedback_of(moment, shuffled(random, cols))


def decoded(data, encoding):
    return dequantize(data, GGMLQuantizationType[encoding.upper()])


def cost(errors, moment):
    return (errors @ moment * errors).sum()


def width_for(encoding):
    """Blocks of 32 get a last panel that is not full."""
    return 768 if ENCODINGS[encoding].values == 256 else 352


@needs_c
@pytest.mark.parametrize("encoding", [*ROUNDINGS, "iq3_s", "int4"])
def test_every_processor_gives_the_twins_bytes(encoding):
    cols = 512 if encoding == "int4" else min(512, width_for(encoding))
    random, feedback = np.random.default_rng(0), case(cols)[2]
    rows = [np.clip(make(random, cols), -9e3, 9e3) for make in [*SOUND.values()] * 2]
    matrix = np.array(rows, np.float32)
    if encoding == "int4":
        assert_c_equals_twin(fit_int4, matrix, 128, "BF16", feedback)
    else:
        assert_c_equals_twin(fit, matrix, encoding, feedback)


@pytest.mark.parametrize("encoding", [*ROUNDINGS, "iq3_s", "iq2_xs", "mxfp4"])
def test_feedback_costs_less_than_ggmls_rounding(encoding):
    matrix, moment, feedback = case(width_for(encoding))
    ours, plain = (
        cost(decoded(data, encoding) - matrix, moment)
        for data in (fit(matrix, encoding, feedback), quantize(matrix, encoding, np.diag(moment)))
    )
    assert ours < (0.35 if encoding in ROUNDINGS else 0.8) * plain


@pytest.mark.parametrize("encoding", ROUNDINGS)
def test_without_correlation_the_search_is_as_good_as_ggmls(encoding):
    matrix = case(512, rows=64)[0]
    ours = fit(matrix, encoding, feedback_of(np.eye(512), np.arange(512)))
    plain = quantize(matrix, encoding, np.ones(512))
    errors = [np.square(decoded(data, encoding) - matrix).sum() for data in (ours, plain)]
    assert errors[0] < 1.01 * errors[1]


@pytest.mark.parametrize("encoding", ["q4_k", "q5_k", "q6_k", "q5_0", "iq4_nl", "q4_1"])
def test_the_weight_of_a_massive_input_is_hit_as_ggml_hits_it(encoding):
    matrix, sizes = case(512, rows=64)[0], np.ones(512)
    matrix[:, 300], sizes[300] = matrix[:, 300] / 4 + 0.05, 3e4
    feedback = feedback_of(np.diag(sizes), np.arange(512))
    ours, plain = (
        cost(decoded(data, encoding) - matrix, np.diag(sizes))
        for data in (fit(matrix, encoding, feedback), quantize(matrix, encoding, sizes))
    )
    assert ours < 1.02 * plain


def test_a_wide_row_is_rounded_in_spans(monkeypatch):
    monkeypatch.setattr(fitted, "WIDEST_SPAN", 512)
    matrix, moment, _ = case(768)
    whole = fit(matrix, "q4_k", feedback_of(moment, np.arange(768)))
    apart = [
        fit(matrix[:, run], "q4_k", feedback_of(moment[run, run], np.arange(run.stop - run.start)))
        for run in (slice(0, 512), slice(512, 768))
    ]
    assert np.array_equal(whole, np.concatenate(apart, axis=1))


def test_int4_has_positive_scales_that_its_dtype_holds():
    matrix, moment, feedback = case(384)
    codes, scales = fit_int4(matrix, 128, "BF16", feedback)
    assert (codes.min(), codes.max()) == (-8, 7)
    assert scales.min() > 0
    assert np.array_equal(scales.astype(NUMPY["BF16"]).astype(np.float32), scales)
    steps = (np.abs(matrix).reshape(-1, 3, 128).max(axis=2) / 7.5).repeat(128, axis=1)
    plain = np.clip(np.rint(matrix / steps), -8, 7) * steps
    ours = codes * scales.repeat(128, axis=1)
    assert cost(ours - matrix, moment) < 0.35 * cost(plain - matrix, moment)


@pytest.mark.parametrize(("value", "fault"), [(np.nan, NotFinite), (1e6, Overflow)])
def test_values_that_no_block_holds(value, fault):
    matrix, _, feedback = case(256)
    matrix[3, 200] = value
    with pytest.raises(fault):
        fit(matrix, "q4_k", feedback)


@pytest.mark.parametrize(
    ("field", "value"), [("order", 9999), ("order", 0), ("weights", -1), ("factor", np.nan)]
)
def test_damaged_statistics_are_refused(field, value):
    matrix, _, feedback = case(256)
    values = getattr(feedback, field).load().copy()
    values.reshape(-1)[-200:-150] = value
    with pytest.raises(WeightmillError, match="damaged"):
        fit(matrix, "q4_k", replace(feedback, **{field: constant(field, values)}))
