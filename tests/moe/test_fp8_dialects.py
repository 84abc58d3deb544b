import numpy as np
import pytest
import torch
from fp8_models import fp8_config, load, raw, save, signatures, widened
from hypothesis import given, settings
from hypothesis import strategies as st
from support import build

from weightmill.errors import WeightmillError
from weightmill.sources.checkpoints.fp8 import widen
from weightmill.sources.checkpoints.safetensors import read_header
from weightmill.tensors.recipes.tensor import Stored

TYPES = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz)
SHAPE = (576, 300)


def codes(shape=SHAPE, dtype=TYPES[0]):
    """All 256 codes, in an order that has no period in common with a block."""
    count = int(np.prod(shape))
    return (torch.arange(count) * 7 % 257 % 256).to(torch.uint8).view(dtype).reshape(shape)


def scales(shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(0)) / 50 + 1e-4


def same(ours, theirs):
    """Bit for bit. torch's own NaN pattern varies with the processor."""
    nan = theirs.isnan()
    assert ours.dtype == torch.bfloat16
    assert torch.equal(ours.isnan(), nan)
    assert raw(ours[~nan]) == raw(theirs[~nan])


def bf16(tmp_path, tensors, config):
    source = save(tmp_path / "source", tensors, config, shards=2)
    return load(build(tmp_path, "bf16", source=source))


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(
    ("block", "grid"), [((128, 128), (5, 3)), ((64, 32), (9, 10)), ((1, 32), (576, 10))]
)
def test_all_codes_with_ragged_blocks_and_the_scale_in_another_shard(tmp_path, dtype, block, grid):
    weight, scale = codes(dtype=dtype), scales(grid)
    assert len(set(raw(weight))) == 256
    found = bf16(tmp_path, {"a.weight": weight, "a.weight_scale_inv": scale}, fp8_config({}, block))
    assert list(found) == ["a.weight"]
    same(found["a.weight"], widened(weight, scale, block))


@pytest.mark.parametrize("method", ["compressed-tensors", "fbgemm_fp8", "modelopt"])
@pytest.mark.parametrize("shape", [(), (1,), (576, 1)])
def test_one_scale_for_the_tensor_or_each_row(tmp_path, method, shape):
    kept = {"a.bias": torch.ones(576), "norm.scale": torch.ones(4), "b.q_scale": torch.ones(8)}
    kept["altup.correct_output_scale"] = torch.ones(8)
    names = ("a.input_scale", "a.input_scale_ub", "a.input_zero_point", "b.k_scale")
    dropped = {name: torch.ones(1) for name in names}
    scale = scales(shape).to(torch.bfloat16 if method == "compressed-tensors" else torch.float32)
    tensors = {"a.weight": codes(), "a.weight_scale": scale, **kept, **dropped}
    found = bf16(tmp_path, tensors, {"quantization_config": {"quant_method": method}})
    same(found.pop("a.weight"), (codes().float() * scale.float()).bfloat16())
    assert signatures(found) == signatures(kept)


@pytest.mark.parametrize(
    ("weights", "block", "grid"),
    [
        ({"strategy": "block", "block_structure": [64, 128]}, (64, 128), (9, 3)),
        ({"strategy": "block", "block_structure": "64x128"}, (64, 128), (9, 3)),
        ({"strategy": "group", "group_size": 32}, (1, 32), (576, 10)),
    ],
)
def test_compressed_tensors_grids(tmp_path, weights, block, grid):
    scheme = {"quant_method": "compressed-tensors", "config_groups": {"g": {"weights": weights}}}
    tensors = {"a.weight": codes(), "a.weight_scale": scales(grid)}
    found = bf16(tmp_path, tensors, {"quantization_config": scheme})
    same(found["a.weight"], widened(codes(), scales(grid), block))


@pytest.mark.parametrize("name", ["a.weight_scale_inv", "a.scale"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float8_e8m0fnu, torch.uint8])
def test_ue8m0(tmp_path, name, dtype):
    exponents = torch.tensor([0, 1, 254, *range(116, 128)], dtype=torch.uint8).reshape(5, 3)
    powers = torch.ldexp(torch.ones(5, 3, dtype=torch.float64), exponents.int() - 127).float()
    scale = powers if dtype == torch.float32 else exponents.view(dtype)
    found = bf16(tmp_path, {"a.weight": codes(), name: scale}, fp8_config({}))
    assert list(found) == ["a.weight"]
    same(found["a.weight"], widened(codes(), powers))


@pytest.mark.parametrize("shape", [(3, 2, 2), (3,), (3, 1, 1), (3, 136, 1), ()])
def test_stacked_experts_have_scales_each(tmp_path, shape):
    weight, scale = codes((3, 136, 160)), scales(shape)
    config = fp8_config({}) if shape == (3, 2, 2) else {}
    found = bf16(tmp_path, {"e.up_proj": weight, "e.up_proj_scale_inv": scale}, config)
    plain = scale.reshape(shape + (1,) * (3 - len(shape)))
    expected = widened(weight, scale) if config else (weight.float() * plain).bfloat16()
    same(found["e.up_proj"], expected)


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    weight, scale = codes((3, 21, 45)), scales((3, 3, 3))
    folder = save(tmp_path_factory.mktemp("stack"), {"w": weight, "w_scale_inv": scale})
    lazy = widen(read_header(folder / "model.safetensors"), fp8_config({}, (8, 16)))["w"]
    return lazy, widened(weight, scale, (8, 16)).reshape(63, 45)


def spans(length):
    return st.lists(st.integers(0, length), min_size=2, max_size=2).map(lambda e: range(*sorted(e)))


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(rows=spans(63), cols=spans(45))
def test_any_window_of_a_ragged_stack(stack, rows, cols):
    lazy, whole = stack
    window = lazy.read(rows, cols)
    assert window.flags.c_contiguous
    ours = torch.from_numpy(window.view(np.int16)).view(torch.bfloat16)
    same(ours, whole[rows.start : rows.stop, cols.start : cols.stop])


def test_a_window_reads_only_its_own_codes_and_scales(stack, monkeypatch):
    reads, read = [], Stored.read

    def recording(self, rows, cols):
        reads.append((self.name, rows, cols))
        return read(self, rows, cols)

    monkeypatch.setattr(Stored, "read", recording)
    stack[0].read(range(30, 33), range(17, 20))
    assert reads == [("w", range(30, 33), range(17, 20)), ("w_scale_inv", range(4, 5), range(1, 2))]


W = "a.weight"
GRID = torch.ones(5, 3)
INTEGERS = torch.ones(4, 4, dtype=torch.int8)


@pytest.mark.parametrize(
    ("tensors", "scheme", "message"),
    [
        ({W: codes()}, {}, "a.weight is FP8 and has no scale"),
        ({W: codes(), "a.weight_scale_inv": torch.ones(4, 3)}, {}, r"\[4, 3\].*\[5, 3\]"),
        ({W: codes(), "a.weight_scale_inv": torch.ones(3, 5)}, {}, "fits no FP8 dialect"),
        ({W: codes(), "a.weight_scale": torch.ones(300)}, {}, "fits no FP8 dialect"),
        ({W: codes(), "a.weight_scale": torch.ones(0)}, {}, "fits no FP8 dialect"),
        ({W: codes(), "a.scale": torch.ones(1, 1)}, {"weight_block_size": [128, 128]}, "fits no"),
        # The grid divides these shapes evenly, but not into the declared blocks.
        ({W: codes(), "a.scale": torch.ones(9, 3)}, {"weight_block_size": [128, 128]}, "fits no"),
        ({W: codes(), "a.scale": GRID}, {"weight_block_size": [0, 128]}, "weight_block_size"),
        ({W: codes(), "a.scale": GRID.long()}, {}, "a.scale is I64"),
        ({W: codes(), "a.scale": GRID, "a.weight_scale": GRID}, {}, "two scales"),
        ({W: torch.ones(4, 4), "a.weight_scale_inv": GRID}, {}, "may or may not"),
        ({"a.weight_scale_inv": GRID}, {}, "a.weight, which is missing"),
        ({W: INTEGERS, "a.weight_scale": GRID}, {}, "a.weight is quantised as I8. Supported"),
        ({W: INTEGERS, "a.deq_scale": GRID}, {}, "a.weight is quantised as I8"),
        ({"e.up": INTEGERS, "e.up_scale": GRID}, {}, "e.up is quantised as I8"),
        ({"e.up": torch.ones(4, 4), "e.up_scale_inv": GRID}, {}, "may or may not"),
        ({W: codes(), "a.scale": GRID, "a.weight_zero_point": GRID}, {}, "asymmetrically"),
        ({W: INTEGERS}, {"quant_method": "gptq"}, "a.weight is quantised as I8"),
        ({W: INTEGERS}, {"quant_method": "hqq"}, "hqq. Supported"),
        ({W: GRID}, {"quant_method": "bitnet"}, "bitnet. Supported"),
        ({W: GRID, "mlp.act.scales": GRID}, {"quant_method": "awq"}, "AWQ scales"),
        ({W: codes(), "a.scale": GRID, "a.pre_quant_scale": GRID}, {}, "ModelOpt's smoothed"),
        ({"a.compressed": GRID, "a.bitmask": INTEGERS}, {}, "sparse compressed-tensors"),
        ({"a.qweight": INTEGERS}, {}, "a.qweight is I8"),
    ],
)
def test_refusals(tmp_path, tensors, scheme, message):
    source = save(tmp_path / "source", tensors, {"quantization_config": scheme})
    with pytest.raises(WeightmillError, match=message):
        build(tmp_path, "bf16", source=source)


def test_all_missing_scales_are_reported_together(tmp_path):
    with pytest.raises(WeightmillError, match=r"(?s)a\.weight is FP8.*b\.weight is FP8"):
        bf16(tmp_path, {W: codes(), "b.weight": codes()}, {})


@pytest.mark.parametrize("method", ["modelopt", "quark"])
def test_a_square_weights_flat_scale_needs_its_dialect(tmp_path, method):
    weight, scale = codes((300, 300)), scales((300,))
    tensors = {W: weight, "a.weight_scale": scale}
    found = bf16(tmp_path, tensors, {"quantization_config": {"quant_method": method}})
    same(found[W], (weight.float() * scale[:, None]).bfloat16())
    by_column = {"quant_method": "quark", "global_quant_config": {"weight": {"ch_axis": 1}}}
    for scheme in ({}, by_column):
        with pytest.raises(WeightmillError, match="fits no FP8 dialect"):
            bf16(tmp_path, tensors, {"quantization_config": scheme})


@pytest.mark.parametrize("name", ["a.weight_scale", "a.qscale_weight"])
def test_a_flat_scale_that_can_only_be_one_for_each_row(tmp_path, name):
    found = bf16(tmp_path, {W: codes(), name: scales((576,)), "a.qscale_act": torch.ones(())}, {})
    assert list(found) == [W]
    same(found[W], (codes().float() * scales((576,))[:, None]).bfloat16())


@pytest.mark.parametrize("stack", [(), (3,)])
def test_modelopts_grid_of_four_axes(tmp_path, stack):
    weight, scale = codes((*stack, 256, 384)), scales((*stack, 2, 1, 3, 1))
    config = {"quantization_config": {"quant_method": "modelopt"}}
    found = bf16(tmp_path, {W: weight, "a.weight_scale": scale}, config)
    blocks = weight.float().reshape(*stack, 2, 128, 3, 128)
    same(found[W], (blocks * scale).reshape(weight.shape).bfloat16())


def rotated(*locations):
    steps = [{"targets": ["Linear"], "location": location} for location in locations]
    groups = {"v": {"type": "hadamard", "apply": steps}}
    return {"quant_method": "compressed-tensors", "transform_config": {"config_groups": groups}}


@pytest.mark.parametrize(
    "scheme",
    [
        *(rotated("weight_input", place) for place in ("input", "output", "k_cache", "q_attn")),
        {"quant_method": "quark", "algo_config": [{"name": "rotation", "r4": True}]},
    ],
)
@pytest.mark.parametrize("tensors", [{W: codes(), "a.weight_scale": scales(())}, {W: GRID}])
def test_rotations_at_run_time_are_refused(tmp_path, scheme, tensors):
    with pytest.raises(WeightmillError, match=r"(transform|algo)_config .* rotates activations"):
        bf16(tmp_path, tensors, {"quantization_config": scheme})


@pytest.mark.parametrize(
    "scheme", [rotated("weight_input", "weight_output"), {"transform_config": {}}]
)
def test_rotations_that_are_folded_into_the_weights_pass(tmp_path, scheme):
    tensors = {W: codes(), "a.weight_scale": scales(())}
    found = bf16(tmp_path, tensors, {"quantization_config": scheme})
    same(found[W], (codes().float() * scales(())).bfloat16())


def test_mxfp8_that_only_its_scales_declare_and_the_caches_leftovers(tmp_path):
    weight = (torch.arange(128.0).reshape(2, 64) / 16).to(torch.float8_e4m3fn)
    exponents = torch.tensor([[127, 125], [130, 127]], dtype=torch.uint8)
    tensors = {W: weight, "a.weight_scale": exponents}
    tensors |= {f"attn.{name}": torch.ones(1) for name in ("prob_output_scale", "k_proj.k_scale")}
    tensors |= {
        "attn.k_proj.k_bias": torch.ones(2, 1, 8),
        "attn.v_proj.v_bias": torch.ones(2, 1, 8),
    }
    scheme = {"quant_method": "modelopt", "quant_algo": "MXFP8"}
    found = bf16(tmp_path, tensors, {"quantization_config": scheme})
    scales = (exponents.float() - 127).exp2().repeat_interleave(32, dim=1)
    assert list(found) == [W]
    assert torch.equal(found[W], (weight.float() * scales).bfloat16())
