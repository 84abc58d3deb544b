import re

import fp8_models as fp8
import mlx.core as mx
import numpy as np
import pytest
import torch
from fp8_models import PROJECTIONS, files_of, raw, read_json
from safetensors.torch import load_file
from support import VECTORS, build

from weightmill.errors import WeightmillError
from weightmill.formats.experts import read as experts_reader

PARTS = ("weight", "scales", "biases")
ALL = "files,buffers,blobs"
COUNT = 12  # so that expert 10 must come after expert 2


def matrices(count=COUNT, hidden=256, inner=128, dtype=torch.bfloat16):
    """Each projection as a stack."""
    generator = torch.Generator().manual_seed(0)
    shapes = [(count, inner, hidden), (count, inner, hidden), (count, hidden, inner)]
    values = [(torch.randn(shape, generator=generator) / 20).to(dtype) for shape in shapes]
    return dict(zip(PROJECTIONS, values, strict=True))


def separate(stacks, block="mlp", names=PROJECTIONS, layer=1):
    return {
        f"model.layers.{layer}.{block}.experts.{expert}.{name}.weight": matrix
        for name, stack in zip(names, stacks.values(), strict=True)
        for expert, matrix in enumerate(stack)
    }


def fused(stacks, first="mlp.experts.gate_up_proj", second="mlp.experts.down_proj"):
    both = torch.cat([stacks["gate_proj"], stacks["up_proj"]], 1)
    return {f"model.layers.1.{first}": both, f"model.layers.1.{second}": stacks["down_proj"]}


FORMS = {
    "mixtral": lambda s: separate(s, "block_sparse_moe", ("w1", "w3", "w2")),
    "stacked": lambda s: {f"model.layers.1.mlp.experts.{p}": s[p] for p in s},
    "mlx": lambda s: {f"model.layers.1.mlp.switch_mlp.{p}.weight": s[p] for p in s},
    "fused": fused,
    "transposed": lambda s: {name: stack.mT for name, stack in fused(s).items()},
    "granite": lambda s: fused(
        s, "block_sparse_moe.input_linear.weight", "block_sparse_moe.output_linear.weight"
    ),
}


def to_mlx(tensor):
    return mx.array(tensor.bfloat16().float().numpy()).astype(mx.bfloat16)


def mlx_bytes(array):
    return np.array(array.view(mx.uint8)).tobytes()


def pack(folder, tensors, config=None, **settings):
    source = fp8.save(folder / "source", tensors, config, shards=2)
    return build(folder, "experts", source=source, **settings)


def assert_buffers_are_mlx(output, stacks, layer=1, bits=4, group=64):
    for projection, stack in stacks.items():
        for part, array in zip(PARTS, mx.quantize(to_mlx(stack), group, bits), strict=True):
            path = output / f"compute_buffers/layer{layer:02d}.{projection}.{part}.bin"
            assert path.read_bytes() == mlx_bytes(array), path.name


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return pack(tmp_path_factory.mktemp("clean"), separate(matrices()), expert_layouts=ALL)


@pytest.mark.parametrize("group", [32, 64, 128])
@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 8])
def test_bit_equal_to_mlx_and_read_back_alike(tmp_path, bits, group):
    stacks = matrices(count=2)
    output = pack(tmp_path, separate(stacks), expert_bits=bits, expert_group_size=group)
    assert_buffers_are_mlx(output, stacks, bits=bits, group=group)
    weight, scales, biases = mx.quantize(to_mlx(stacks["up_proj"][1]), group, bits)
    wide = mx.dequantize(weight, scales.astype(mx.float32), biases.astype(mx.float32), group, bits)
    ours = experts_reader.read(output).weights["l1.moe.exp1.w1"]
    assert ours.encoding == f"affine{bits}"
    window = ours.values.read(range(3, 90), range(37, 201))
    np.testing.assert_allclose(window, np.array(wide)[3:90, 37:201], rtol=0, atol=1e-7)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_other_floats_are_rounded_to_bf16_first(tmp_path, dtype):
    stacks = matrices(count=2, hidden=1024, inner=640, dtype=dtype)  # several chunks a matrix
    assert_buffers_are_mlx(pack(tmp_path, separate(stacks)), stacks)


def test_files_and_blobs_hold_what_mlx_gives(clean):
    assert_buffers_are_mlx(clean, matrices())
    blob = b""
    for expert in range(COUNT):
        held = mx.load(str(clean / f"layer01_expert{expert:03d}.safetensors"))
        segments = []
        for projection, stack in matrices().items():
            for part, array in zip(PARTS, mx.quantize(to_mlx(stack[expert]), 64, 4), strict=True):
                ours = held.pop(f"{projection}.{part}")
                assert ours.dtype == array.dtype
                assert mx.array_equal(ours, array)
                blob += mlx_bytes(array)
                segments.append({"proj": projection, "tensor": part, "nbytes": array.nbytes})
        assert not held
    assert (clean / "blobs/layer01.blob").read_bytes() == blob
    common = {"format": "expert_blob_v1", "quant_mode": "affine", "num_experts": COUNT}
    common |= {"stride": len(blob) // COUNT, "page_aligned": False}
    index = read_json(clean / "blobs/layer01.blob.index.json")
    assert index == common | {"layer": 1, "segments": segments}
    summary = read_json(clean / "blobs/blob_index.json")
    assert summary == common | {"layers": [1], "bits": 4, "group_size": 64}


def test_a_stride_of_whole_pages_is_marked(tmp_path):
    output = pack(tmp_path, separate(matrices(1, 512, 512)), expert_layouts="blobs")
    assert read_json(output / "blobs/blob_index.json")["page_aligned"] is True


@pytest.mark.parametrize("form", FORMS)
def test_every_source_form_gives_the_same_folder(tmp_path, clean, form):
    others = ("0.mlp.up_proj", "1.mlp.shared_experts.up_proj", "1.shared_mlp.input_linear")
    dense = {f"model.layers.{name}.weight": torch.ones(3, 5) for name in others}
    output = pack(tmp_path, FORMS[form](matrices()) | dense, expert_layouts=ALL)
    assert files_of(output) == files_of(clean)


@pytest.mark.parametrize("form", FORMS)
def test_every_source_form_in_fp8(tmp_path, form):
    tensors = fp8.quantize_tensors(FORMS[form](matrices(count=3)), (96, 96))
    output = pack(tmp_path / "1", tensors, fp8.fp8_config({}, (96, 96)))
    assert files_of(output) == files_of(pack(tmp_path / "2", fp8.widen_all(tensors, (96, 96))))


@pytest.mark.parametrize("family", ["deepseek_v3", "glm4_moe", "qwen3_next"])
def test_architectures_without_a_family_file(tmp_path, family):
    model = fp8.transformers_moe(family, tmp_path / "source")
    output = build(tmp_path, "experts", source=tmp_path / "source")
    assert read_json(output / "_split_meta.json")["moe_layers"] == [1, 2]
    experts = model.model.layers[2].mlp.experts
    gate, up = experts.gate_up_proj.data.chunk(2, 1)
    stacks = {"gate_proj": gate, "up_proj": up, "down_proj": experts.down_proj.data}
    assert_buffers_are_mlx(output, stacks, layer=2)


def mlx_checkpoint(folder, dtype=mx.bfloat16, bits=(4, 4, 4), **mode):
    folder.mkdir()
    arrays = {}
    for (projection, stack), width in zip(matrices().items(), bits, strict=True):
        quantized = mx.quantize(to_mlx(stack).astype(dtype), bits=width, **mode)
        names = (f"model.layers.1.mlp.switch_mlp.{projection}.{part}" for part in PARTS)
        arrays |= dict(zip(names, quantized, strict=False))
    mx.save_safetensors(str(folder / "model.safetensors"), arrays)
    fp8.write_json(folder / "config.json", {"quantization_config": {"group_size": 64, "bits": 4}})
    return folder


def test_an_mlx_checkpoint_passes_through(tmp_path, clean, capfd):
    source = mlx_checkpoint(tmp_path / "mlx")
    output = build(tmp_path, "experts", source=source, expert_layouts=ALL, expert_bits=8)
    assert files_of(output) == files_of(clean)
    assert "already quantised to 4 bits" in capfd.readouterr().err


def test_scales_of_another_type_pass_through_only_if_accepted(tmp_path):
    source = mlx_checkpoint(tmp_path / "mlx", mx.float16)
    with pytest.raises(WeightmillError, match=r"scales is F16.*accept=runtime_limits"):
        build(tmp_path, "experts", source=source)
    output = build(tmp_path, "experts", source=source, accept="runtime_limits")
    given = load_file(source / "model.safetensors")["model.layers.1.mlp.switch_mlp.up_proj.scales"]
    assert (output / "compute_buffers/layer01.up_proj.scales.bin").read_bytes() == raw(given)
    index = read_json(output / "compute_buffers/layer01.up_proj.index.json")
    assert index["tensors"]["scales"]["dtype"] == "F16"


def test_an_mlx_checkpoint_that_the_runtime_cannot_read(tmp_path):
    with pytest.raises(WeightmillError, match="bits 8 against 4"):
        build(tmp_path, "experts", source=mlx_checkpoint(tmp_path / "mlx", bits=(4, 4, 8)))


def test_per_expert_files_are_a_source(tmp_path, clean):
    split = pack(tmp_path / "1", separate(matrices()), expert_layouts="files")
    output = build(tmp_path / "2", "experts", source=split, expert_layouts=ALL)
    assert files_of(output) == files_of(clean)
    (split / "layer01_expert010.safetensors").unlink()
    with pytest.raises(WeightmillError, match=r"layer01_expert010\.safetensors is missing"):
        build(tmp_path / "2", "experts", source=split)


def test_settings_select_and_other_shards_may_be_absent(tmp_path):
    source = fp8.deepseek_checkpoint(tmp_path / "source")
    whole = files_of(build(tmp_path, "experts", source=source))
    for number in (1, 2, 3, 5):
        (source / f"model-0000{number}-of-00005.safetensors").unlink()
    settings = {"expert_layers": 2, "expert_projections": "up_proj", "expert_layouts": "buffers"}
    output = build(tmp_path, "experts", source=source, **settings)
    found = files_of(output)
    del found["SHA256SUMS"], found["_split_meta.json"]
    assert found == {name: digest for name, digest in whole.items() if "layer02.up_proj" in name}
    assert len(found) == 4
    assert list(experts_reader.read(output).weights) == [f"l2.moe.exp{n}.w1" for n in range(4)]


def test_mtp_experts_are_left_out_unless_named(tmp_path, capfd):
    source = fp8.deepseek_checkpoint(tmp_path / "source")
    meta = build(tmp_path, "experts", source=source) / "_split_meta.json"
    assert read_json(meta)["moe_layers"] == [1, 2]
    assert "(model.layers.3.) are left out" in capfd.readouterr().err
    build(tmp_path, "experts", source=source, expert_layers="0-3")
    assert read_json(meta)["moe_layers"] == [1, 2, 3]


def test_qwens_mtp_layer_is_not_taken_for_layer_0(tmp_path):
    stacks = matrices(count=2)
    tensors = separate(stacks, layer=0)
    extra = {name.replace("model.", "mtp."): -tensor for name, tensor in tensors.items()}
    assert_buffers_are_mlx(pack(tmp_path, tensors | extra), stacks, layer=0)


ONE = "model.layers.1.mlp.experts.1.up_proj.weight"


@pytest.mark.parametrize(
    ("changes", "settings", "message"),
    [
        ({ONE: torch.ones(64, 256).bfloat16()}, {}, f"{ONE} is BF16 [64, 256]"),
        ({ONE: torch.ones(128, 256)}, {}, f"{ONE} is F32"),
        ({ONE: torch.ones(256)}, {}, f"{ONE} has shape [256]"),
        ({ONE: torch.ones(128, 256).char()}, {}, "weight (I8)"),
        ({ONE: None}, {}, f"There is no {ONE}"),
        (
            {ONE: torch.tensor([3e38, -3e38]).repeat(128, 128).bfloat16()},
            {},
            "too large for affine",
        ),
        ({ONE.replace("weight", "bias"): torch.ones(128)}, {}, "up_proj.bias has no place"),
        ({ONE.replace("up_proj", "w3"): torch.ones(128, 256)}, {}, "the same projection"),
        (separate(matrices(3, 256, 64), layer=2), {}, "moe_intermediate 64 against 128"),
        (separate(matrices(2), layer=2), {}, "config.json gives num_experts as 3"),
        (separate(matrices(3, 256, 96)), {}, "does not divide the 96 columns"),
        ({}, {"expert_layers": 0}, "The layers with experts are 1."),
        ({}, {"expert_layers": "1,7"}, "names layer 7"),
    ],
)
def test_refusals(tmp_path, changes, settings, message):
    tensors = {n: t for n, t in (separate(matrices(3)) | changes).items() if t is not None}
    with pytest.raises(WeightmillError, match=re.escape(message)):
        pack(tmp_path, tensors, {"num_experts": 3}, **settings)


@pytest.mark.parametrize(
    ("vector", "message"), [("llama-mha", "no expert tensors"), ("pap-native", "gated experts")]
)
def test_a_source_without_gated_experts_names_the_targets_it_gives(tmp_path, vector, message):
    with pytest.raises(WeightmillError, match=rf"(?s){message}.*model\.pap"):
        build(tmp_path, "experts", source=VECTORS / vector / "source")


def test_the_reader_gives_the_same_from_every_layout(clean):
    assert experts_reader.layouts(clean) == ("files", "buffers", "blobs")
    first, *others = (experts_reader.read(clean, kind).weights for kind in ALL.split(","))
    assert len(first) == 3 * COUNT
    for weights in others:
        assert list(weights) == list(first)
        for name, weight in weights.items():
            assert np.array_equal(weight.values.load(), first[name].values.load())


@pytest.mark.parametrize(
    ("layout", "name"),
    [("buffers", "compute_buffers/layer01.up_proj.scales.bin"), ("blobs", "blobs/layer01.blob")],
)
def test_the_reader_refuses_a_short_file(tmp_path, layout, name):
    output = pack(tmp_path, separate(matrices(count=2)), expert_layouts=layout)
    (output / name).write_bytes(b"short")
    with pytest.raises(WeightmillError, match=f"{name} is damaged"):
        experts_reader.read(output)


@pytest.mark.hub
def test_granite_through_quantized_matmul(tmp_path):
    from huggingface_hub import hf_hub_download
    from safetensors import safe_open

    repo, expert = "ibm-granite/granite-3.1-1b-a400m-instruct", 17
    output = build(tmp_path, "experts", source=repo, expert_layers=11, expert_layouts="buffers")
    with safe_open(hf_hub_download(repo, "model.safetensors"), "pt") as file:
        block = "model.layers.11.block_sparse_moe"
        gate, up = file.get_slice(f"{block}.input_linear.weight")[expert].chunk(2)
        down = file.get_slice(f"{block}.output_linear.weight")[expert]
    for projection, matrix in zip(PROJECTIONS, (gate, up, down), strict=True):
        ours = []
        index = read_json(output / f"compute_buffers/layer11.{projection}.index.json")
        for part in PARTS:
            entry = index["tensors"][part]
            size, path = entry["nbytes_per_expert"], output / "compute_buffers" / entry["file"]
            data = mx.array(np.fromfile(path, np.uint8, size, offset=expert * size))
            dtype = mx.uint32 if part == "weight" else mx.bfloat16
            ours.append(data.view(dtype).reshape(entry["shape_per_expert"]))
        x = mx.random.normal((4, matrix.shape[1]), key=mx.random.key(0)).astype(mx.bfloat16)
        theirs = mx.quantized_matmul(x, *mx.quantize(to_mlx(matrix), 64, 4), group_size=64, bits=4)
        assert mx.abs(theirs).max() > 0
        assert mx.array_equal(mx.quantized_matmul(x, *ours, group_size=64, bits=4), theirs)
