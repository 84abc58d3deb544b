"""Every implementation of each kernel agrees with a library that we didn't write."""

import gguf
import mlx.core as mx
import numpy as np
import pytest
import torch
from kernel_cases import FLOATS, FP8_TYPES, SOUND, assert_all_give, sound

from weightmill.dtypes import NUMPY
from weightmill.tensors.kernels.affine import BITS, GROUP_SIZES, dequantize_affine, quantize_affine
from weightmill.tensors.kernels.cast import cast
from weightmill.tensors.kernels.fp8 import widen_fp8
from weightmill.tensors.kernels.ggml import quantize_q4_0, quantize_q8_0
from weightmill.tensors.kernels.lora import add_low_rank
from weightmill.tensors.kernels.q8 import dequantize_q8, quantize_q8
from weightmill.tensors.kernels.transpose import transpose

F32, F16, BF16 = NUMPY["F32"], NUMPY["F16"], NUMPY["BF16"]


def to_torch(values):
    return torch.from_numpy(values.view(np.uint8).copy()).view(getattr(torch, values.dtype.name))


def bytes_of(tensor):
    return tensor.contiguous().view(torch.uint8).numpy().tobytes()


def every_style(columns, dtype):
    return np.concatenate(
        [sound(style, (4, columns), dtype, seed) for style in SOUND for seed in range(12)]
    )


@pytest.mark.parametrize("target", [F32, F16, BF16], ids=str)
@pytest.mark.parametrize("source", FLOATS, ids=str)
def test_cast_equals_torch(source, target):
    if source.itemsize == 2:
        values = np.arange(1 << 16, dtype=np.uint16).view(source)
    else:
        # Every tie of both 16-bit types lies on this grid, and each is tried with its neighbours.
        grid = np.arange(1 << 20, dtype=np.uint32) << 12
        with np.errstate(invalid="ignore"):
            values = np.concatenate([grid - 1, grid, grid + 1]).view(F32).astype(source)
    expected = to_torch(values).to(getattr(torch, target.name))
    fits = expected.isfinite()
    assert_all_give([bytes_of(expected[fits])], cast, values[fits.numpy()], target)


@pytest.mark.parametrize("dtype", [NUMPY["U8"], BF16, F32], ids=str)
def test_transpose_equals_torch(dtype):
    matrix = np.random.default_rng(0).uniform(0, 255, (300, 211)).astype(dtype)
    assert_all_give([bytes_of(to_torch(matrix).T)], transpose, matrix)


@pytest.mark.parametrize("dtype", FP8_TYPES, ids=str)
def test_fp8_equals_torch_for_every_code(dtype):
    rng = np.random.default_rng(0)
    scales = np.append(rng.lognormal(-6, 8, 199), [0, -0.0, 1, -2, 1e-42, 3e38, np.inf, np.nan])
    scales = scales.astype(F32).reshape(-1, 1)
    codes = np.tile(np.arange(256, dtype=np.uint8), (len(scales), 1)).view(dtype)
    expected = (to_torch(codes).float() * to_torch(scales)).bfloat16()
    if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        # Here torch spells NaN otherwise, and our bytes must not follow the processor.
        expected.view(torch.int16)[expected.isnan()] = -1
    for width in (16, 256):
        grid = scales.repeat(256 // width, axis=1)
        assert_all_give([bytes_of(expected)], widen_fp8, codes, grid, (1, width))


def test_fp8_with_ragged_blocks_equals_torch():
    rng = np.random.default_rng(1)
    codes = rng.normal(0, 80, (576, 300)).clip(-448, 448).astype(FP8_TYPES[0])
    scales = rng.lognormal(-6, 1, (5, 3)).astype(F32)
    spread = to_torch(scales).repeat_interleave(128, 0).repeat_interleave(128, 1)[:576, :300]
    expected = (to_torch(codes).float() * spread).bfloat16()
    assert_all_give([bytes_of(expected)], widen_fp8, codes, scales, (128, 128))


@pytest.mark.parametrize("group", GROUP_SIZES)
@pytest.mark.parametrize("bits", BITS)
def test_affine_equals_mlx(bits, group):
    matrix = every_style(256, BF16)
    array = mx.array(matrix.view(np.uint16)).view(mx.bfloat16)
    weight, scales, biases = mx.quantize(array, group, bits, stream=mx.cpu)
    expected = [np.array(part.view(mx.uint8)).tobytes() for part in (weight, scales, biases)]
    assert_all_give(expected, quantize_affine, matrix, bits, group)

    wide = scales.astype(mx.float32), biases.astype(mx.float32)
    read_back = np.array(mx.dequantize(weight, *wide, group, bits, stream=mx.cpu))
    ours = dequantize_affine(*quantize_affine(matrix, bits, group), bits, group)
    np.testing.assert_array_equal(ours, read_back)


@pytest.mark.parametrize("group", GROUP_SIZES)
@pytest.mark.parametrize("bits", BITS)
@pytest.mark.parametrize(("dtype", "name"), [(F16, "F16"), (F32, "F32")], ids=["f16", "f32"])
def test_affine_equals_mlx_in_other_types(dtype, name, bits, group):
    matrix = every_style(256, dtype)
    parts = mx.quantize(mx.array(matrix), group, bits, stream=mx.cpu)
    expected = [np.array(part).tobytes() for part in parts]
    assert_all_give(expected, quantize_affine, matrix, bits, group, name)


@pytest.mark.parametrize("dtype", [F32, F16, BF16], ids=str)
@pytest.mark.parametrize(("kernel", "name"), [(quantize_q8_0, "Q8_0"), (quantize_q4_0, "Q4_0")])
def test_ggml_equals_the_gguf_package(kernel, name, dtype):
    blocks = every_style(256, dtype).reshape(-1, 32)
    # Where the inverse of the step overflows, gguf converts infinity to an integer: undefined.
    # And it takes the sign of a zero step from the block's first zero, which ggml does not.
    peaks = np.abs(blocks.astype(F32)).max(axis=1)
    blocks = blocks[(peaks == 0) & ~np.signbit(blocks[:, 0]) | (peaks > 2.0**-120)]
    expected = gguf.quants.quantize(blocks.astype(F32), gguf.GGMLQuantizationType[name])
    assert_all_give([expected.tobytes()], kernel, blocks)


@pytest.mark.parametrize("dtype", [F32, F16, BF16], ids=str)
def test_q8_equals_its_formula_in_torch(dtype):
    values = every_style(64, dtype).reshape(-1)[:-7]
    data, read_back = b"", b""
    for block in to_torch(values).float().split(32):
        scale = block.abs().amax(0, keepdim=True).clamp(min=1e-12)
        codes = (block / scale * 127).round().clamp(-127, 127).to(torch.int8)
        data += bytes_of(scale.half()) + bytes_of(codes)
        read_back += bytes_of(codes * (scale.half().float() / torch.tensor([127.0])))
    assert_all_give([data], quantize_q8, values)
    assert_all_give([read_back], dequantize_q8, np.frombuffer(data, np.uint8), values.size)


def test_lora_is_within_rounding_of_torch_in_float64():
    shapes = [(37, 91), (37, 16), (16, 91)]
    base, b, a = (sound("weights", shape, BF16, seed) for seed, shape in enumerate(shapes))
    expected = torch.addmm(*(to_torch(each).double() for each in (base, b, a)), alpha=1.7)
    np.testing.assert_allclose(add_low_rank(base, b, a, 1.7), expected.numpy(), rtol=0, atol=1e-8)


def test_lora_sums_in_rank_order_without_fusing():
    base = np.zeros((5, 27), F32)
    # (2^24 + 1) - 2^24 is 0 only from the left.
    b = np.tile(np.array([2**24, 1, -(2**24)], F32), (5, 1))
    assert_all_give([base.tobytes()], add_low_rank, base, b, np.ones((3, 27), F32), 1.0)
    # 4097^2 rounds to 16785408, and a fused multiply-add would keep the 1 that is lost.
    b = np.tile(np.array([-16785408, 4097], F32), (5, 1))
    a = np.array([[1], [4097]], F32).repeat(27, axis=1)
    assert_all_give([base.tobytes()], add_low_rank, base, b, a, 1.0)
