"""output/bf16, output/merged and output/experts, sound and damaged."""

import shutil

import pytest
import torch
from planting import check, edit_bytes, edit_json, edit_shard, failed, judge, statuses, verified
from safetensors.torch import save_file
from support import VECTORS, build, sha256

FP8 = {"source": VECTORS / "fp8-mtp/source"}
MERGED = {**FP8, "quantized": VECTORS / "fp8-mtp/quantized"}
EXPERTS = {"source": VECTORS / "experts/source", "expert_layouts": "files,buffers,blobs"}
SETTINGS = {"bf16": FP8, "merged": MERGED, "experts": EXPERTS}
SHARD = "model-00001-of-000002.safetensors"
INDEX = "model.safetensors.index.json"
ENORM = "model.layers.2.enorm.weight"


def sum_again(folder):
    """As a writer with a fault would: its checksums are true."""
    files = sorted(p for p in folder.rglob("*") if p.is_file() and p.name != "SHA256SUMS")
    (folder / "SHA256SUMS").unlink()
    lines = [f"{sha256(path)}  {path.relative_to(folder)}\n" for path in files]
    (folder / "SHA256SUMS").write_text("".join(lines))


def flip_last(content):
    content[-2] ^= 1


@pytest.mark.parametrize("target", SETTINGS)
def test_the_vectors_pass(tmp_path, target):
    document = verified(tmp_path, target, **SETTINGS[target])
    assert document["passed"]
    assert document["complete"] is (target != "bf16")  # that source has no tokenizer
    assert document["sha256"] == sha256(tmp_path / "output" / target / "SHA256SUMS")
    assert (check(document, "tensors")["figures"]["relative_error"] > 0) is (target == "experts")


@pytest.mark.parametrize(("bits", "group"), [(2, 32), (3, 64), (5, 32), (6, 64), (8, 32)])
def test_experts_at_other_widths(tmp_path, bits, group):
    settings = {**EXPERTS, "expert_bits": bits, "expert_group_size": group, "expert_layers": "1"}
    assert set(statuses(verified(tmp_path, "experts", **settings)).values()) == {"passed"}
    assert (
        f"bits is {bits}" in judge(tmp_path, "experts", **settings | {"expert_bits": 4})["failure"]
    )


def test_learned_scales_stay_and_those_of_the_runtime_go(tmp_path):
    kept = ("altup.correct_output_scale",)
    dropped = ("mlp.input_scale", "mlp.input_zero_point", "stack_scale", "stack_input_scale")
    tensors = {f"model.{name}": torch.ones(2) for name in (*kept, *dropped)}
    tensors["model.stack"] = torch.ones(2, 4, 4).to(torch.float8_e4m3fn)
    source = tmp_path / "source"
    source.mkdir()
    save_file(tensors, source / "model.safetensors")
    (source / "config.json").write_text("{}")
    document = verified(tmp_path, "bf16", source=source)
    assert failed(document) == set()
    assert check(document, "tensors")["figures"]["tensors"] == 2


def test_experts_that_pass_through_must_be_exact(tmp_path):
    source = build(tmp_path / "first", "experts", **EXPERTS)
    settings = {"source": source, "expert_layouts": "buffers"}
    assert verified(tmp_path, "experts", **settings)["passed"]
    edit_bytes(tmp_path / "output/experts/compute_buffers/layer01.up_proj.scales.bin", flip_last)
    assert "l1.moe.exp2.w1" in judge(tmp_path, "experts", **settings)["failure"]


def test_merging_a_merged_checkpoint_in_small_shards(tmp_path):
    once = build(tmp_path / "first", "merged", **MERGED)
    settings = {**FP8, "quantized": once, "max_shard_size": "60kB"}
    assert verified(tmp_path, "merged", **settings)["passed"]
    build(tmp_path, "merged", **MERGED)
    assert "max_shard_size is 60,000" in judge(tmp_path, "merged", **settings)["failure"]


def reversed_offsets(index):
    index["tensors"]["scales"]["offsets"].reverse()


DAMAGE = {
    "one bit of a tensor": ("bf16", SHARD, edit_bytes, flip_last, "tensors", "1 of"),
    "total size": (
        *("bf16", INDEX, edit_json),
        *(lambda index: index["metadata"].update(total_size=1), "indexes", "total_size as 1"),
    ),
    "index entry": (
        *("bf16", INDEX, edit_json),
        *(lambda index: index["weight_map"].pop(ENORM), "indexes", ENORM),
    ),
    "stale index entry": (
        *("bf16", INDEX, edit_json),
        *(lambda index: index["weight_map"].update(gone=SHARD), "indexes", "lists gone"),
    ),
    "config still quantised": (
        *("bf16", "config.json", edit_json),
        *(lambda c: c.update(quantization_config={"quant_method": "fp8"}), "indexes", "still"),
    ),
    "unreadable shard": ("bf16", SHARD, edit_bytes, bytearray.pop, "tensors", "safetensors"),
    "lost tensor": (
        *("merged", "mtp-1.safetensors", edit_shard),
        *(lambda tensors: tensors.pop(ENORM), "tensors", f"{ENORM} is missing"),
    ),
    "another dtype": (
        *("merged", "mtp-1.safetensors", edit_shard),
        *(lambda t: t.update({ENORM: t[ENORM].double()}), "tensors", f"{ENORM} is F64"),
    ),
    "quantised shard": (
        *("merged", "quant_model_weight_w8a8-00001-of-00001.safetensors"),
        *(edit_bytes, flip_last, "tensors", "1 of"),
    ),
    "description": (
        *("merged", "quant_model_description_w8a8.json", edit_json),
        *(lambda notes: notes.pop(ENORM), "indexes", "not 'FLOAT'"),
    ),
    "stale shard": (
        *("merged", "mtp-1.safetensors"),
        *(lambda path, name: shutil.copy(path, path.with_name(name)), "mtp-2.safetensors"),
        *("indexes", "is in two shards"),
    ),
    "buffer": (
        *("experts", "compute_buffers/layer01.gate_proj.weight.bin", edit_bytes, flip_last),
        *("copies", "l1.moe.exp2.wg differs between the files and the buffers"),
    ),
    "blob": (
        *("experts", "blobs/layer00.blob", edit_bytes, flip_last),
        *("copies", "l0.moe.exp2.w2 differs between the files and the blobs"),
    ),
    "offsets": (
        *("experts", "compute_buffers/layer00.up_proj.index.json", edit_json, reversed_offsets),
        *("indexes", "gives offsets as [512, 256, 0]"),
    ),
}


@pytest.mark.parametrize("fault", DAMAGE)
def test_damage_under_true_checksums(tmp_path, fault):
    target, file, edit, change, name, message = DAMAGE[fault]
    folder = build(tmp_path, target, **SETTINGS[target])
    edit(folder / file, change)
    sum_again(folder)
    document = judge(tmp_path, target, **SETTINGS[target])
    assert name in failed(document)
    assert "checksums" not in failed(document)
    assert message in check(document, name)["reason"]


def test_false_checksums(tmp_path):
    folder = build(tmp_path, "merged", **MERGED)
    edit_bytes(folder / "config.json", lambda content: content.extend(b"\n"))
    (folder / "notes.txt").write_text("left behind")
    document = judge(tmp_path, "merged", **MERGED)
    assert failed(document) == {"checksums"}
    assert "notes.txt is not in SHA256SUMS; config.json does not have" in document["failure"]


@pytest.mark.parametrize("target", SETTINGS)
def test_any_missing_file_fails(tmp_path, target):
    folder = build(tmp_path, target, **SETTINGS[target])
    for path in sorted(path for path in folder.rglob("*") if path.is_file()):
        aside = path.rename(tmp_path / "aside")
        assert f"{path.name} is missing" in judge(tmp_path, target, **SETTINGS[target])["failure"]
        aside.rename(path)
