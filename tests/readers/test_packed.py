"""Packed sources: their libraries' values, and their codes in the blocks of other formats."""

import functools
from dataclasses import replace

import gguf
import numpy as np
import pytest
import torch
from checkpoint_forms import edit_json, opened, weights_of, with_weights
from models import tiny_model
from packed_models import PACKINGS, repacked

from weightmill.dtypes import NUMPY
from weightmill.errors import WeightmillError
from weightmill.sources.checkpoints.plain import plain_weights
from weightmill.tensors.recipes import keeping, views
from weightmill.tensors.recipes.codes import codes_of

DOWN = "model.layers.1.mlp.down_proj.weight"
TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    root = tmp_path_factory.mktemp("packed")
    clean = tiny_model("llama", root / "clean", hidden_size=128, intermediate_size=384)

    @functools.cache
    def make(kind):
        return root / kind, repacked(clean, root / kind, *PACKINGS[kind])

    return make


def floats(tensor):
    return tensor.load().astype(np.float32)


def data(recipe):
    content = np.frombuffer(b"".join(chunk.tobytes() for chunk in recipe.chunks()), np.uint8)
    assert len(content) == recipe.nbytes
    return np.split(content, np.cumsum(recipe.sizes)[:-1])


@pytest.mark.parametrize("kind", PACKINGS)
def test_the_values_are_the_librarys(packed, kind):
    folder, values = packed(kind)
    weights = plain_weights(opened(folder))
    assert weights.keys() == values.keys()
    for name, expected in values.items():
        assert TYPES[weights[name].dtype] == expected.dtype
        np.testing.assert_array_equal(floats(weights[name]), expected.float().numpy(), name)
    window = weights[DOWN].read(range(3, 77), range(37, 301)).astype(np.float32)
    np.testing.assert_array_equal(window, values[DOWN][3:77, 37:301].float().numpy())


def moved(tensor):
    """As a family would: rows permuted and joined, and whole groups of columns."""
    rows = views.take(tensor, views.permutation((2, 2, 32), (0, 2, 1)))
    joined = views.concatenate([views.slice_rows(rows, 5, 70), tensor])
    return views.take_cols(
        joined, views.permutation((3, 128), (0, 1)).reshape(3, 128)[::-1].ravel()
    )


SIGNED, BIASED = {"q4_0", "q5_0", "q8_0"}, {"q4_1", "q5_1"}
HELD_BY = {
    "gptq4-sym": SIGNED | BIASED,
    "w4a16": SIGNED | BIASED,
    "gptq3": SIGNED | BIASED,
    "awq": {"q5_0", "q8_0"} | BIASED,
    "w4a16-asym": {"q5_0", "q8_0"} | BIASED,
    "gptq8-sym": {"q8_0"},
    "int8": {"q8_0"},
    "w8a8": {"q8_0"},
    "mlx4": BIASED,
    "mlx5": {"q5_1"},
    "mxfp4": {"mxfp4", "q5_0", "q8_0"},
    **dict.fromkeys(("gptq8", "gptq3-act-order", "nf4", "nvfp4", "mlx8", "mlx-mxfp8"), frozenset()),
}


@pytest.mark.parametrize("kind", HELD_BY)
def test_ggml_blocks_keep_the_codes_that_they_can_hold(packed, kind):
    weight = plain_weights(opened(packed(kind)[0]))[DOWN]
    exact = floats(moved(replace(weight, dtype="F32")))
    for encoding in (*SIGNED, *BIASED, "mxfp4", "q4_k"):
        recipe = keeping.kept_ggml(moved(weight), encoding)
        assert (recipe is not None) == (encoding in HELD_BY[kind]), encoding
        if recipe is not None:
            blocks = data(recipe)[0].reshape(len(exact), -1)
            found = gguf.dequantize(blocks, gguf.GGMLQuantizationType[encoding.upper()])
            # Only a scale that is no float16, or a zero times a scale, is rounded.
            is_rounded = kind == "int8" or (encoding in BIASED and kind not in ("w4a16", "mlx4"))
            assert np.abs(found - exact).max() <= is_rounded * 2**-10 * np.abs(exact).max()


@pytest.mark.parametrize(
    ("kind", "bits", "group", "dtype", "is_held"),
    [
        ("mlx3", 3, 64, "BF16", True),
        ("mlx4", 6, 32, "BF16", True),
        ("mlx8", 8, 64, "BF16", True),
        ("gptq4-sym", 4, 64, "F16", True),
        ("awq", 4, 32, "F16", True),
        ("awq", 4, 64, "F16", False),
        ("mlx4", 3, 64, "BF16", False),
        ("w8a8-asym", 8, 64, "BF16", False),
        ("nf4", 8, 64, "BF16", False),
    ],
)
def test_mlx_keeps_the_codes_that_it_can_hold(packed, kind, bits, group, dtype, is_held):
    import mlx.core as mx

    weight = plain_weights(opened(packed(kind)[0]))[DOWN]
    recipe = keeping.kept_affine(moved(weight), bits, group, dtype)
    assert (recipe is not None) == is_held
    if is_held:
        exact = floats(moved(replace(weight, dtype="F32")))
        codes, *planes = (section.reshape(len(exact), -1) for section in data(recipe))
        planes = [mx.array(plane.view(NUMPY[dtype]).astype(np.float32)) for plane in planes]
        found = np.array(mx.dequantize(mx.array(codes.view(np.uint32)), *planes, group, bits))
        assert np.abs(found - exact).max() <= (kind == "awq") * 2**-11 * np.abs(exact).max()


def test_compressed_tensors_gets_its_own_tensors_back(packed):
    for kind, keep, endings in (
        ("w4a16", lambda weight: keeping.kept_int4(weight, 128), ("_packed", "_scale")),
        ("nvfp4", keeping.kept_nvfp4, ("_packed", "_scale", "_global_scale")),
    ):
        checkpoint = opened(packed(kind)[0])
        for ours, ending in zip(keep(plain_weights(checkpoint)[DOWN]), endings, strict=True):
            saved = checkpoint.tensors[DOWN + ending]
            assert (ours.dtype, ours.shape) == (saved.dtype, saved.shape)
            assert ours.load().tobytes() == saved.load().tobytes()
    for kind in ("awq", "w8a16", "mlx4", "mxfp4"):
        weight = plain_weights(opened(packed(kind)[0]))[DOWN]
        assert keeping.kept_int4(weight, 128) is keeping.kept_nvfp4(weight) is None


def test_no_codes_are_left_once_groups_are_cut_or_turned(packed):
    weight = plain_weights(opened(packed("w4a16")[0]))[DOWN]
    assert codes_of(views.slice_cols(weight, 128, 384)).scales.shape == (128, 2)
    assert codes_of(views.slice_cols(weight, 64, 320)) is codes_of(views.transpose(weight)) is None


def test_other_libraries_names_for_fp4(packed, tmp_path):
    """ModelOpt multiplies by its overall scale, and DeepSeek stores its bytes as int8."""
    stem = DOWN.removesuffix("weight")
    for kind in ("nvfp4", "mxfp4"):
        folder, values = packed(kind)
        saved = weights_of(folder)
        codes, scales = saved[DOWN + "_packed"], saved[DOWN + "_scale"]
        if kind == "nvfp4":
            overall = 1 / saved[DOWN + "_global_scale"][0]
            state = {DOWN: codes, DOWN + "_scale": scales, DOWN + "_scale_2": overall}
            state[stem + "input_scale"] = torch.tensor(0.1)
        else:
            state = {
                DOWN: codes.view(torch.int8),
                stem + "scale": scales.view(torch.float8_e8m0fnu),
            }
        (weight,) = plain_weights(opened(with_weights(folder, tmp_path / kind, state))).values()
        np.testing.assert_allclose(floats(weight), values[DOWN].float().numpy(), rtol=2**-7)


@pytest.mark.parametrize(
    ("kind", "claim", "message"),
    [
        ("gptq4", {"sym": True}, "sym to false"),
        ("gptq3-act-order", {"desc_act": False}, "desc_act"),
    ],
)
def test_a_config_that_claims_too_much_changes_no_value(packed, tmp_path, kind, claim, message):
    folder, values = packed(kind)
    source = with_weights(folder, tmp_path / "source", weights_of(folder))
    edit_json(source / "config.json", lambda config: config["quantization_config"].update(claim))
    weight = plain_weights(opened(source))[DOWN]
    np.testing.assert_array_equal(floats(weight), values[DOWN].float().numpy())
    with pytest.raises(WeightmillError, match=message):
        data(keeping.kept_ggml(weight, "q8_0"))


@pytest.mark.parametrize(
    "kind", ["nf4-double", "int8", "gptq4", "awq", "w4a16-asym", "nvfp4", "mlx4"]
)
def test_a_part_that_is_missing_or_cut_is_refused(packed, tmp_path, kind):
    folder, stem = packed(kind)[0], DOWN.removesuffix("weight")
    parts = {name: each for name, each in weights_of(folder).items() if name.startswith(stem)}
    optional = ("g_idx", "weight_format", "weight_zero_point")
    for number, (name, tensor) in enumerate(parts.items()):
        damaged = [parts | {name: tensor[:-1].clone()}] if tensor.ndim else []
        if not name.endswith(optional):
            damaged.append({other: each for other, each in parts.items() if other != name})
        for count, state in enumerate(damaged):
            with pytest.raises(WeightmillError, match=stem):
                plain_weights(opened(with_weights(folder, tmp_path / f"{number}-{count}", state)))


def test_planning_reads_nothing_but_headers(packed, tmp_path):
    for kind in ("nf4-double", "int8", "w4a16", "gptq4-sym"):
        folder = packed(kind)[0]
        checkpoint = opened(with_weights(folder, tmp_path / kind, weights_of(folder)))
        assert len(checkpoint.samples) <= 7  # one for each kind of projection
        (tmp_path / kind / "model.safetensors").unlink()
        assert plain_weights(checkpoint)[DOWN].shape == (128, 384)
