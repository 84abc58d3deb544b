import shutil
import subprocess

import fp8_models as fp8
import pytest
import torch
from fp8_models import INDEX, files_of, load, read_json, signatures
from models import tiny_model
from safetensors import safe_open
from support import VECTORS, build, sha256

from weightmill.dtypes import NUMPY
from weightmill.errors import WeightmillError
from weightmill.sources.checkpoints.safetensors import read_header


def test_the_folder_is_the_checkpoint_without_fp8(tmp_path):
    source = fp8.deepseek_checkpoint(tmp_path / "source")
    for name in (
        "tokenizer.json",
        "modeling_deepseek.py",
        "hf_quant_config.json",
        ".gitattributes",
    ):
        (source / name).write_text("{}")
    (source / "SHA256SUMS").write_text("stale")
    before = files_of(source)
    output = build(tmp_path, "bf16", source=source)

    expected = fp8.widen_all(load(source))
    assert signatures(load(output)) == signatures(expected)
    assert set(files_of(output)) == set(before) - {"hf_quant_config.json", ".gitattributes"}
    assert files_of(output)["tokenizer.json"] == before["tokenizer.json"]
    assert files_of(source) == before
    placed = read_json(source / INDEX)["weight_map"]
    assert read_json(output / INDEX) == {
        "metadata": {"total_size": sum(tensor.nbytes for tensor in expected.values())},
        "weight_map": {name: placed[name] for name in expected},
    }
    assert read_json(output / "config.json") == fp8.deepseek_tensors()[1]
    subprocess.run(["sha256sum", "-c", "--quiet", "SHA256SUMS"], cwd=output, check=True)


def test_other_tensors_are_unchanged_and_aligned(tmp_path):
    types = (torch.bool, torch.int64, torch.float16, torch.uint8, torch.float64, torch.float32)
    tensors = {f"t{n}": torch.arange(3).to(dtype) for n, dtype in enumerate(types)}
    tensors |= {"empty": torch.ones(0, 4), "scalar": torch.tensor(2.5), "名": torch.ones(1)}
    output = build(tmp_path, "bf16", source=fp8.save(tmp_path / "source", tensors))
    assert signatures(load(output)) == signatures(tensors)
    for tensor in read_header(output / "model.safetensors").values():
        assert tensor.offset % NUMPY[tensor.dtype].itemsize == 0
    with safe_open(output / "model.safetensors", "pt") as file:
        assert file.metadata() == {"format": "pt"}


def test_a_shard_of_scales_alone_stays_as_an_empty_shard(tmp_path):
    tensors = fp8.quantize_tensors({"a.o_proj.weight": torch.ones(4, 4)})
    output = build(tmp_path, "bf16", source=fp8.save(tmp_path / "source", tensors, shards=2))
    assert read_header(output / "model-00002-of-00002.safetensors") == {}
    assert list(load(output)) == ["a.o_proj.weight"]


@pytest.mark.parametrize("shards", [1, 2])
def test_a_pickle_in_another_order_gives_the_same_bytes(tmp_path, shards):
    tensors, config = fp8.deepseek_tensors(layers=1)
    clean = fp8.save(tmp_path / "a", fp8.quantize_tensors(tensors), config, shards=shards)
    pickled = tmp_path / "b"
    pickled.mkdir()
    shutil.copy(clean / "config.json", pickled)
    weight_map = {}
    for shard in clean.glob("*.safetensors"):
        held = dict(reversed(fp8.load_file(shard).items()))
        held = {name: tensor.t().contiguous().t().clone() for name, tensor in held.items()}
        torch.save(held, pickled / f"pytorch_{shard.stem}.bin")
        weight_map |= dict.fromkeys(held, f"pytorch_{shard.stem}.bin")
    if shards > 1:
        fp8.write_json(pickled / "pytorch_model.bin.index.json", {"weight_map": weight_map})
    expected = files_of(build(tmp_path / "1", "bf16", source=clean))
    assert files_of(build(tmp_path / "2", "bf16", source=pickled)) == expected


@pytest.mark.parametrize("family", ["deepseek_v3", "glm4_moe", "qwen3_next"])
def test_transformers_loads_architectures_that_have_no_family_file(tmp_path, family):
    from transformers import AutoModelForCausalLM

    original = fp8.transformers_moe(family, tmp_path / "float").float().eval()
    source = fp8.quantize_to_fp8(tmp_path / "float", tmp_path / "fp8", shards=3)
    output = build(tmp_path, "bf16", source=source)
    assert signatures(load(output)) == signatures(fp8.widen_all(load(source)))
    model, info = AutoModelForCausalLM.from_pretrained(
        output, dtype=torch.float32, output_loading_info=True
    )
    assert not any(info.values())
    ids = torch.arange(16)[None]
    ours, theirs = model(ids).logits, original(ids).logits
    assert 0 < (ours - theirs).norm() < 0.15 * theirs.norm()


@pytest.mark.parametrize(
    ("family", "target", "dtype"),
    [
        ("llama", "model.pap", "q8"),
        ("llama", "model.ncnn.bin", "f16"),
        ("llama", "model.gguf", "f16"),
        ("granitemoe", "model.pap", "f32"),
        ("granitemoe", "model.gguf", "q8"),
    ],
)
def test_other_targets_give_the_same_bytes_from_either(tmp_path, family, target, dtype):
    model = tiny_model(family, tmp_path / "float")
    source = fp8.quantize_to_fp8(model, tmp_path / "fp8", block=(40, 24))
    assert any(tensor.dtype == torch.float8_e4m3fn for tensor in load(source).values())
    folder = build(tmp_path / "1", "bf16", source=source)
    direct = build(tmp_path / "2", target, source=source, dtype=dtype)
    assert sha256(direct) == sha256(build(tmp_path / "3", target, source=folder, dtype=dtype))


@pytest.mark.parametrize("code", [0x7F, 0xFF])
def test_nan_passes_with_a_warning_and_other_targets_refuse_it(tmp_path, capfd, code):
    tensors, config = fp8.deepseek_tensors()
    tensors, name = fp8.quantize_tensors(tensors), "model.layers.1.mlp.experts.2.up_proj.weight"
    tensors[name].view(torch.uint8)[5, 7] = code
    source = fp8.save(tmp_path / "source", tensors, fp8.fp8_config(config))
    assert load(build(tmp_path, "bf16", source=source))[name].isnan().sum() == 1
    warnings = capfd.readouterr().err
    assert warnings.count("holds NaN") == 1
    assert f"{name} holds NaN" in warnings
    with pytest.raises(WeightmillError, match=f"{name} holds NaN"):
        build(tmp_path, "experts", source=source)


def test_a_pap_file_is_refused(tmp_path):
    pap = build(tmp_path / "1", "model.pap", source=VECTORS / "pap-odd/source")
    with pytest.raises(WeightmillError, match="made from a safetensors or torch checkpoint"):
        build(tmp_path / "2", "bf16", source=pap)


@pytest.mark.hub
def test_smollm2_in_block_fp8(tmp_path):
    from huggingface_hub import snapshot_download
    from transformers import AutoModelForCausalLM, AutoTokenizer

    files = ["config.json", "model.safetensors", "tokenizer*.json"]
    original = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=files)
    source = fp8.quantize_to_fp8(original, tmp_path / "fp8")
    output = build(tmp_path / "1", "bf16", source=source)
    tokenizer = AutoTokenizer.from_pretrained(output)
    model = AutoModelForCausalLM.from_pretrained(output, dtype=torch.float32)
    prompt = tokenizer("The capital of France is", return_tensors="pt")
    assert "Paris" in tokenizer.decode(model.generate(**prompt, max_new_tokens=6)[0])

    direct = build(tmp_path / "2", "model.pap", source=source, dtype="q8")
    assert sha256(direct) == sha256(build(tmp_path / "3", "model.pap", source=output, dtype="q8"))
    # The output and its parts leave no room for a BF16 copy, which is twice as large as either.
    written = sum(path.lstat().st_size for path in (tmp_path / "2").rglob("*"))
    assert written < 3.5 * direct.stat().st_size


def test_a_tokenizer_loses_its_byte_order_mark(tmp_path):
    source = fp8.deepseek_checkpoint(tmp_path / "source", layers=1)
    (source / "tokenizer_config.json").write_text("{}", encoding="utf-8-sig")
    assert (build(tmp_path, "bf16", source=source) / "tokenizer_config.json").read_bytes() == b"{}"
