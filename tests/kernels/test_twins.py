"""The C kernels give the bytes and the faults of their twins, at every vector width."""

import os

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from kernel_cases import (
    FLOATS,
    FP8_TYPES,
    arrays,
    assert_c_equals_twin,
    misaligned,
    needs_c,
    seeded,
)

from weightmill.dtypes import NUMPY
from weightmill.errors import WeightmillError
from weightmill.tensors.kernels.affine import BITS, GROUP_SIZES, quantize_affine
from weightmill.tensors.kernels.cast import cast
from weightmill.tensors.kernels.compressed import SCHEMES, compress
from weightmill.tensors.kernels.fp8 import widen_fp8
from weightmill.tensors.kernels.ggml import quantize_q4_0, quantize_q8_0
from weightmill.tensors.kernels.lora import add_low_rank
from weightmill.tensors.kernels.q8 import dequantize_q8, q8_bytes, quantize_q8
from weightmill.tensors.kernels.transpose import transpose
from weightmill.tensors.recipes.tensor import Stored

pytestmark = needs_c
seeds = st.integers(0, 2**32).map(np.random.default_rng)
ragged = st.tuples(st.integers(0, 12), st.integers(0, 300))


def rows_of(block):
    return st.tuples(st.integers(0, 20), st.integers(1, 5).map(lambda count: count * block))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@seeded
@given(values=ragged.flatmap(arrays), check=st.booleans())
def test_cast(dtype, values, check):
    assert_c_equals_twin(cast, values, dtype, check)


def test_cast_keeps_the_shape_of_a_scalar():
    assert_c_equals_twin(cast, np.array(1.5, np.float32), NUMPY["F16"])


@seeded
@given(seeds, st.sampled_from(["U8", "BF16", "F32", "F64"]))
def test_transpose(rng, name):
    shape, dtype = rng.choice([0, 1, 7, 16, 33, 64, 100, 128, 257, 300], 2), NUMPY[name]
    matrix = np.frombuffer(rng.bytes(shape.prod() * dtype.itemsize), dtype).reshape(shape)
    assert_c_equals_twin(transpose, misaligned(matrix, rng.integers(8)))
    assert_c_equals_twin(transpose, matrix[::2, 1:])


@seeded
@given(ragged.flatmap(arrays))
def test_q8(values):
    assert_c_equals_twin(quantize_q8, values)


@seeded
@given(seeds, st.integers(0, 3000))
def test_reading_any_bytes_as_q8(rng, count):
    data = np.frombuffer(rng.bytes(q8_bytes(count) + rng.integers(40)), np.uint8)
    assert_c_equals_twin(dequantize_q8, misaligned(data, rng.integers(8)), count)


@pytest.mark.parametrize("kernel", [quantize_q8_0, quantize_q4_0])
@seeded
@given(matrix=rows_of(32).flatmap(arrays))
def test_ggml(kernel, matrix):
    assert_c_equals_twin(kernel, matrix)


@pytest.mark.parametrize("dtype", FP8_TYPES, ids=str)
@seeded
@given(rng=seeds, shape=ragged, data=st.data())
def test_fp8(dtype, rng, shape, data):
    block = (int(rng.choice([1, 3, 128])), int(rng.choice([1, 16, 40, 128, 1 << 40])))
    codes = rng.integers(256, size=shape, dtype=np.uint8).view(dtype)
    if rng.random() < 0.7:
        codes[~np.isfinite(codes)] = 0
    grid = (-(-shape[0] // block[0]), -(-shape[1] // block[1]))
    scales = data.draw(arrays(grid, [NUMPY["F32"], NUMPY["BF16"]]))
    assert_c_equals_twin(widen_fp8, misaligned(codes, rng.integers(8)), scales, block)


@pytest.mark.parametrize("group", GROUP_SIZES)
@seeded
@given(bits=st.sampled_from(BITS), data=st.data())
def test_affine(group, bits, data):
    assert_c_equals_twin(quantize_affine, data.draw(rows_of(group).flatmap(arrays)), bits, group)


@seeded
@given(ragged, st.integers(0, 17), st.floats(-4, 4), st.data())
def test_lora(shape, rank, scale, data):
    shapes = (shape, (shape[0], rank), (rank, shape[1]))
    base, b, a = (data.draw(arrays(each, wild=False)) for each in shapes)
    assert_c_equals_twin(add_low_rank, base, b, a, scale)


def test_columns_of_a_file_and_a_file_that_ends_too_soon(tmp_path):
    matrix = np.random.default_rng(0).integers(0, 1 << 16, (50, 30), np.uint16)
    path = tmp_path / "matrix"
    path.write_bytes(b"odd" + matrix.tobytes())
    stored = Stored("m", "U16", matrix.shape, str(path), 3)
    assert np.array_equal(stored.read(range(4, 50), range(7, 19)), matrix[4:, 7:19])
    os.truncate(path, 3 + 2 * (49 * 30 + 10))
    with pytest.raises(WeightmillError, match="ends inside m"):
        stored.read(range(4, 50), range(7, 19))


@pytest.mark.parametrize("name", SCHEMES)
@settings(seeded, max_examples=100)
@given(data=st.data(), overall=st.sampled_from([1.0, 21.5, 7168.0, 3e6]))
def test_compress(name, data, overall):
    scheme = SCHEMES[name]
    widths = st.integers(1, 300) if scheme.bits == 8 else st.sampled_from([128, 384])
    shape = data.draw(st.tuples(st.sampled_from([1, 3, 130]), widths))
    assert_c_equals_twin(compress, data.draw(arrays(shape, FLOATS[1:])), scheme, overall)
