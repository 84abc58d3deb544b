"""The twin and every instruction set give the bytes of ggml's own library."""

from concurrent.futures import ThreadPoolExecutor

import gguf
import numpy as np
import pytest
from ggml_library import ggml_accepts, ggml_quantize
from hypothesis import given, settings
from hypothesis import strategies as st
from kernel_cases import FLOATS, assert_all_give, misaligned, needs_c, seeded, sound
from quant_cases import IMPORTANCES, VALUES, hard_matrix, importance_for
from support import require

from weightmill.dtypes import NUMPY
from weightmill.errors import WeightmillError
from weightmill.gguf_types import ENCODINGS
from weightmill.tensors.kernels.backend import native
from weightmill.tensors.kernels.faults import NotFinite, Overflow
from weightmill.tensors.kernels.ggml import dequantize_q8_0
from weightmill.tensors.kernels.grid_encoders import ONLY_WEIGHTED
from weightmill.tensors.kernels.grids import grid_of
from weightmill.tensors.kernels.quants import quantize
from weightmill.tensors.recipes.ggml import Blocks
from weightmill.tensors.recipes.tensor import CHUNK_ELEMENTS, constant

BLOCKED = [name for name, kind in ENCODINGS.items() if kind.values > 1]
every_encoding = pytest.mark.parametrize("encoding", BLOCKED)
both_ways = pytest.mark.parametrize("style", ["none", "measured"])


@pytest.fixture(scope="module")
def program():
    return require("llama-quantize")


def unscramble(blocks, matrix):
    """After a group of zeros, ggml writes the points and signs of IQ3_S a group too early."""
    written = np.any(matrix.astype(np.float32).reshape(-1, 8, 32) != 0, axis=2)
    for block, groups in zip(blocks.reshape(-1, 110), written, strict=True):
        for field in (block[2:66].reshape(8, 8), block[74:106].reshape(8, 4)):
            field[groups], field[~groups] = field[: groups.sum()].copy(), 0


def assert_as_ggml(program, matrix, encoding, importance):
    """Rows that ggml encodes have its bytes. Returns how many others, which overflow, there are."""
    alike = importance is None and encoding in ONLY_WEIGHTED  # ggml would abort
    weights = np.ones(matrix.shape[1]) if alike else importance
    expected = ggml_quantize(program, matrix, encoding, weights)
    if encoding == "iq3_s":
        unscramble(expected, matrix)
    if encoding == "mxfp4":  # The exponent of a tiny block wraps, and ggml refuses this one.
        expected[:, ::17] = np.minimum(expected[:, ::17], 254)
    fits = np.array([ggml_accepts(program, row, encoding) for row in expected])
    if not fits.all():
        assert_all_give(Overflow, quantize, matrix[~fits][:1], encoding, importance)
        matrix = matrix[fits]
    assert_all_give([expected[fits].tobytes()], quantize, matrix, encoding, importance)
    return np.count_nonzero(~fits)


@every_encoding
@pytest.mark.parametrize("style", IMPORTANCES)
def test_hard_blocks_equal_ggml(program, encoding, style):
    columns = 256 if ENCODINGS[encoding].kernel == "grids" else 1024
    matrix = hard_matrix(0, columns, rows_each=2)
    refused = assert_as_ggml(program, matrix, encoding, importance_for(style, 0, columns))
    assert refused < len(matrix) // 2


@every_encoding
@settings(seeded, max_examples=10)
@given(
    seed=st.integers(0, 2**32),
    blocks=st.integers(1, 9),
    dtype=st.sampled_from(FLOATS),
    style=st.sampled_from(list(IMPORTANCES)),
)
def test_any_shape_type_and_alignment_equals_ggml(program, encoding, seed, blocks, dtype, style):
    columns = blocks * ENCODINGS[encoding].values
    matrix = hard_matrix(seed, columns, dtype=dtype)[: 1 + seed % 23]
    importance = importance_for(style, seed, columns)
    if importance is not None:
        importance = misaligned(importance, seed % 5)
    assert_as_ggml(program, misaligned(matrix, seed % 7), encoding, importance)


@pytest.mark.parametrize("encoding", ["q2_k", "q4_k", "q5_k", "q4_1"])
@pytest.mark.parametrize(
    ("values", "style"),
    [("heavy tails", "one a group"), ("negative", "sparse"), ("sparse", "uneven")],
)
def test_searches_that_go_astray_equal_ggml(program, encoding, values, style):
    """About one block in a hundred gets a negative scale, or a code too large to round."""
    matrix = VALUES[values](np.random.default_rng(0), 1 << 19).astype(np.float32).reshape(-1, 2048)
    assert_as_ggml(program, matrix, encoding, importance_for(style, 0, 2048))


@pytest.mark.parametrize("encoding", ["q4_0", "q5_1", "iq4_nl"])
def test_each_of_many_narrow_rows_has_its_own_variance(program, encoding):
    matrix = hard_matrix(1, 96, rows_each=25)
    assert_as_ggml(program, matrix, encoding, importance_for("measured", 1, 96))


def test_a_group_of_zeros_does_not_scramble_its_block_in_iq3_s(program):
    matrix = sound("weights", (4, 256), np.float32)
    matrix[:, 32:64] = 0
    ours, theirs = (
        np.linalg.norm(gguf.dequantize(blocks, gguf.GGMLQuantizationType.IQ3_S) - matrix)
        for blocks in (quantize(matrix, "iq3_s"), ggml_quantize(program, matrix, "iq3_s"))
    )
    assert ours < 0.25 * np.linalg.norm(matrix) < theirs / 4


def test_mxfp4_rounds_its_exponent_as_ggml_does(program):
    below = (np.arange(20, 150)[:, None] << 23) - np.arange(50)
    matrix = np.zeros((below.size, 32), np.float32)
    matrix[:, 0] = below.astype(np.uint32).view(np.float32).reshape(-1)
    assert_as_ggml(program, matrix, "mxfp4", None)


@pytest.mark.parametrize("encoding", [name for name in BLOCKED if name != "mxfp4"])
@both_ways
def test_overflow_starts_where_ggml_refuses(program, encoding, style):
    matrix = sound("weights", (32, 256), np.float32) * 2 ** np.arange(18, 34, 0.5)[:, None]
    refused = assert_as_ggml(program, matrix, encoding, importance_for(style, 0, 256))
    assert 0 < refused < len(matrix)


@every_encoding
@both_ways
def test_bad_values_are_noticed_wherever_they_lie(encoding, style):
    importance = importance_for(style, 0, 256)
    for place, dtype, value in zip(
        [0, 77, 4097, -1], FLOATS, [np.nan, -np.nan, np.inf, -np.inf], strict=True
    ):
        matrix = sound("weights", (19, 256), dtype)
        matrix.flat[place] = value
        assert_all_give(NotFinite, quantize, matrix, encoding, importance)
    # ggml's sums overflow here, and it may write a block of zeros.
    matrix = sound("weights", (19, 256), np.float32)
    matrix[0] *= 1e30
    assert_all_give(Overflow, quantize, matrix, encoding, importance)
    matrix[-1, -1] = np.nan
    assert_all_give(NotFinite, quantize, matrix, encoding, importance)


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_the_table_is_ggmls(encoding):
    kind = gguf.GGMLQuantizationType[encoding.upper()]
    assert ENCODINGS[encoding][:3] == (kind, *gguf.GGML_QUANT_SIZES[kind])


@every_encoding
def test_no_rows_give_no_bytes(encoding):
    assert quantize(np.ones((0, 256), np.float32), encoding).size == 0


def test_shapes_that_do_not_fit_are_refused():
    with pytest.raises(ValueError, match="288 values is not whole blocks of 256"):
        quantize(np.ones((8, 288), np.float32), "q4_k")
    with pytest.raises(ValueError, match="512 importances do not fit 256 columns"):
        quantize(np.ones((2, 256), np.float32), "q4_k", np.ones(512, np.float32))


@needs_c
@pytest.mark.parametrize(
    ("values", "importance", "out", "number", "columns"),
    [
        (1023, 0, 144, 12, 256),
        (1024, 1020, 144, 12, 256),
        (1024, 0, 143, 12, 256),
        (1024, 0, 144, 15, 256),
        (1024, 0, 144, 99, 256),
        (1024, 0, 110, 21, 256),
        (1152, 0, 144, 12, 288),
    ],
)
def test_the_extension_refuses_a_misfit(values, importance, out, number, columns):
    with pytest.raises(ValueError, match="do not fit"):
        buffers = bytes(values), 0, bytes(importance), bytearray(out)
        native("quantize")(*buffers, number, 1, columns, grid_of("iq3_s").tables[:-2])


@needs_c
def test_threads_do_not_disturb_each_other():
    matrix, importance = sound("weights", (128, 1024), np.float32), np.ones(1024, np.float32)

    def encode(encoding):
        return quantize(matrix, encoding, importance).tobytes()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(encode, BLOCKED * 2)) == [*map(encode, BLOCKED)] * 2


def test_a_recipe_of_several_chunks_equals_ggml(program):
    matrix = sound("weights", (CHUNK_ELEMENTS // 768 + 5, 768), NUMPY["BF16"])
    importance = importance_for("measured", 0, 768)
    recipe = Blocks(constant("w", matrix), "q6_k", constant("entry", importance[None]))
    data = b"".join(chunk.tobytes() for chunk in recipe.chunks())
    assert len(data) == recipe.nbytes
    assert data == ggml_quantize(program, matrix, "q6_k", importance).tobytes()


def test_a_recipe_names_the_tensor_that_holds_nan():
    good, bad = np.ones((1, 256), np.float32), np.full((1, 256), np.nan, np.float32)
    for weights, importance, name in [(bad, good, "weights"), (good, bad, "entry")]:
        recipe = Blocks(constant("weights", weights), "q4_k", constant("entry", importance))
        with pytest.raises(WeightmillError, match=f"^{name} holds NaN"):
            list(recipe.chunks())


def test_q8_0_reads_back_as_in_the_gguf_package():
    data = quantize(hard_matrix(0, 96), "q8_0")
    expected = gguf.dequantize(data, gguf.GGMLQuantizationType.Q8_0)
    np.testing.assert_array_equal(dequantize_q8_0(data), expected, strict=True)
