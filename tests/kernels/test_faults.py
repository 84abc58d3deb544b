"""Values that cannot be encoded are noticed wherever they lie, and misfit arguments are refused."""

from functools import partial

import numpy as np
import pytest
from kernel_cases import FLOATS, assert_all_give, needs_c, outcomes

from weightmill.dtypes import NUMPY
from weightmill.tensors.kernels.affine import quantize_affine
from weightmill.tensors.kernels.backend import native
from weightmill.tensors.kernels.cast import cast
from weightmill.tensors.kernels.faults import NotFinite, Overflow
from weightmill.tensors.kernels.fp8 import widen_fp8
from weightmill.tensors.kernels.ggml import quantize_q4_0, quantize_q8_0
from weightmill.tensors.kernels.lora import add_low_rank
from weightmill.tensors.kernels.q8 import dequantize_q8, quantize_q8

F32, F16, BF16 = NUMPY["F32"], NUMPY["F16"], NUMPY["BF16"]
FIRST_TOO_LARGE_FOR_BF16 = float(np.array(0x7F7F8000, np.uint32).view(F32))
# Each encoder, and the least magnitude that overflows it.
ENCODERS = {
    "f16": (partial(cast, dtype=F16), 65520),
    "bf16": (partial(cast, dtype=BF16), FIRST_TOO_LARGE_FOR_BF16),
    "q8": (quantize_q8, 65520),
    "q8_0": (quantize_q8_0, 65520 * 127),
    "q4_0": (quantize_q4_0, 65520 * 8),
    "affine": (partial(quantize_affine, bits=4, group=32), FIRST_TOO_LARGE_FOR_BF16),
}
PLACES = [0, 1, 77, 255, 300, 351]


def planted(value, place, dtype=F32):
    values = np.ones((11, 32), dtype)
    values.flat[place] = value
    return values


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("name", ENCODERS)
def test_nan_and_infinity_are_refused(name, dtype):
    for value in (np.nan, -np.nan, np.inf, -np.inf):
        for place in PLACES:
            assert_all_give(NotFinite, ENCODERS[name][0], planted(value, place, dtype))


@pytest.mark.parametrize("name", ENCODERS)
def test_overflow_starts_where_rounding_reaches_infinity(name):
    encode, limit = ENCODERS[name]
    for place in PLACES:
        assert_all_give(Overflow, encode, planted(-limit, place))
        under = planted(np.nextafter(np.float32(limit), np.float32(0)), place)
        assert all(isinstance(found, list) for found in outcomes(encode, under).values())


@pytest.mark.parametrize("name", ENCODERS)
def test_nan_outranks_an_earlier_overflow(name):
    encode, limit = ENCODERS[name]
    values = planted(limit, 0)
    values.flat[-1] = np.nan
    assert_all_give(NotFinite, encode, values)


@pytest.mark.parametrize("row", [0, 10])
@pytest.mark.parametrize("group", [[3e38, -3e38], [1e35, 1e35]], ids=["range", "constant"])
def test_affine_refuses_a_group_whose_step_overflows(group, row):
    values = np.ones((11, 32), BF16)
    values[row] = group * 16
    assert_all_give(Overflow, quantize_affine, values, 4, 32)


def test_an_unchecked_cast_passes_nan_and_infinity():
    values = np.array([np.nan, -np.inf, 1e9, 2] * 8, F32)
    expected = np.array([np.nan, -np.inf, np.inf, 2] * 8, F16)
    assert_all_give([expected.tobytes()], cast, values, F16, False)


@pytest.mark.parametrize(
    ("kernel", "args"),
    [
        (quantize_q8_0, [np.ones((2, 48), F32)]),
        (quantize_affine, [np.ones((2, 96), BF16), 4, 64]),
        (quantize_affine, [np.ones((2, 64), BF16), 7, 64]),
        (dequantize_q8, [np.ones(33, np.uint8), 32]),
        (widen_fp8, [np.ones((3, 3), NUMPY["F8_E4M3"]), np.ones((1, 2), F32), (2, 2)]),
        (add_low_rank, [np.ones((2, 3), F32), np.ones((2, 1), F32), np.ones((1, 4), F32), 1]),
    ],
)
def test_shapes_that_do_not_fit_are_refused(kernel, args):
    with pytest.raises(ValueError, match=r"\d"):
        kernel(*args)


@needs_c
@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("cast", [bytes(8), 0, bytearray(3), 1]),
        ("transpose", [bytes(8), bytearray(8), 2, 3, 2]),
        ("quantize_q8", [bytes(8), 0, bytearray(3)]),
        ("dequantize_q8", [bytes(3), bytearray(8)]),
        ("quantize_ggml", [bytes(64), 2, bytearray(18), 8]),
        ("widen_fp8", [bytes(4), 0, bytes(4), bytearray(8), 2, 2, 1, 2]),
        ("quantize_affine", [bytes(64), bytearray(15), bytearray(2), bytearray(2), 4, 32]),
        ("add_low_rank", [bytes(4), 0, bytes(4), bytes(4), bytearray(4), 1, 1, 1, 1.0]),
    ],
)
def test_the_extension_refuses_a_short_buffer(name, args):
    with pytest.raises(ValueError, match="do not fit"):
        native(name)(*args)
