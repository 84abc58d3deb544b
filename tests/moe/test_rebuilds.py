"""What a second build of a folder does after an edit, damage or a failure."""

import os
import shutil

import fp8_models as fp8
import pytest
import torch
from fp8_models import files_of
from safetensors.torch import load_file, save_file
from support import build, finish, make_step, plan, sha256, start

from weightmill.errors import WeightmillError

EXPERT = "model.layers.2.mlp.experts.1.up_proj.weight"
MTP_EXPERT = "model.layers.3.mlp.experts.1.up_proj.weight"
ENCODERS = {"dequantize_fp8", "merge_mtp", "pack_experts"}
# A file that is encoded, and one that is copied or holds only text.
VICTIMS = {
    "bf16": ("model-00003-of-00005.safetensors", "config.json"),
    "merged": ("mtp-1.safetensors", "quant_model_weights-00001-of-00002.safetensors"),
    "experts": ("layer01_expert002.safetensors", "compute_buffers/layer02.up_proj.index.json"),
}


@pytest.fixture
def inputs(tmp_path):
    source = fp8.deepseek_checkpoint(tmp_path / "source")
    return {"source": source, "quantized": fp8.dropped_mtp(tmp_path / "quantized", source)}


def rebuild(folder, target, **settings):
    """The labels of the shards or layers that a build encodes."""
    job = start(folder, target, **settings)
    parts = plan(job)
    finish(job, parts)
    return [part["label"] for part in parts if part["rule"] in ENCODERS]


def inodes(folder):
    return {name: (folder / name).stat().st_ino for name in files_of(folder)}


@pytest.mark.parametrize(
    ("target", "name", "redone"),
    [
        ("bf16", EXPERT, ["model-00004-of-00005.safetensors"]),
        ("bf16", f"{EXPERT}_scale_inv", ["model-00004-of-00005.safetensors"]),
        ("experts", EXPERT, ["layer 2"]),
        ("experts", f"{EXPERT}_scale_inv", ["layer 2"]),
        ("experts", "model.layers.2.self_attn.o_proj.weight", []),
        ("merged", MTP_EXPERT, ["mtp-1.safetensors"]),
        ("merged", EXPERT, []),
    ],
)
def test_an_edit_redoes_one_shard_or_layer(tmp_path, inputs, target, name, redone):
    output = build(tmp_path, target, **inputs)
    before, places = files_of(output), inodes(output)
    fp8.edit(inputs["source"], name)
    assert rebuild(tmp_path, target, **inputs) == redone
    after = files_of(output)
    assert after == files_of(build(tmp_path / "fresh", target, **inputs))
    changed = {name for name in after if after[name] != before[name]}
    assert bool(changed) == bool(redone)
    assert {name for name, inode in inodes(output).items() if inode != places[name]} == changed


def test_a_scale_in_another_shard_redoes_its_weights_shard(tmp_path):
    tensors = fp8.quantize_tensors({f"{n}.o_proj.weight": torch.ones(4, 4) * n for n in (1, 2)})
    source = fp8.save(tmp_path / "source", tensors, shards=3)
    build(tmp_path, "bf16", source=source)
    fp8.edit(source, "1.o_proj.weight_scale_inv")
    assert rebuild(tmp_path, "bf16", source=source) == ["model-00001-of-00003.safetensors"]
    assert (fp8.load(tmp_path / "output/bf16")["1.o_proj.weight"] == -1).all()


def test_adding_blobs_quantises_nothing_again(tmp_path, inputs):
    build(tmp_path, "experts", **inputs)
    assert rebuild(tmp_path, "experts", expert_layouts="files,blobs", **inputs) == []
    fresh = build(tmp_path / "fresh", "experts", expert_layouts="files,blobs", **inputs)
    assert files_of(tmp_path / "output/experts") == files_of(fresh)


def flip_a_bit(path):
    """In a text file, a change that moves the mtime would be an edit."""
    data, status = bytearray(path.read_bytes()), path.stat()
    data[-1] ^= 1
    path.write_bytes(data)
    if path.suffix == ".json":
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize("keep_parts", [True, False])
@pytest.mark.parametrize("target", VICTIMS)
def test_damaged_and_missing_files_are_repaired(tmp_path, inputs, target, keep_parts):
    settings = inputs | {"keep_parts": keep_parts}
    output = build(tmp_path, target, **settings)
    expected = files_of(output)
    for name in (*VICTIMS[target], "SHA256SUMS"):
        for harm in (flip_a_bit, type(output).unlink):
            harm(output / name)
            assert files_of(build(tmp_path, target, **settings)) == expected, (name, harm)
    provenance = fp8.read_json(output.with_name(f"{target}.provenance.json"))
    assert provenance["sha256"] == sha256(output / "SHA256SUMS")


@pytest.mark.parametrize("target", VICTIMS)
def test_nothing_appears_before_every_job_is_done(tmp_path, inputs, target):
    job = start(tmp_path, target, **inputs)
    for step in plan(job)[:-1]:
        make_step(job, step["name"])
    assert not job.output.exists()
    assert len(rebuild(tmp_path, target, **inputs)) == 1


def test_a_failed_rebuild_keeps_the_last_good_folder(tmp_path, inputs):
    output = build(tmp_path, "experts", **inputs)
    expected = files_of(output)
    fp8.edit(inputs["source"], EXPERT.replace("layers.2", "layers.1"))
    shard = inputs["source"] / "model-00004-of-00005.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(shard).items()}
    tensors[f"{EXPERT}_scale_inv"][0, 0] = torch.nan
    save_file(tensors, shard)
    with pytest.raises(WeightmillError, match="holds NaN"):
        build(tmp_path, "experts", **inputs)
    assert files_of(output) == expected


@pytest.mark.parametrize("target", VICTIMS)
def test_the_twins_and_a_copied_source_give_the_same_bytes(tmp_path, inputs, target, monkeypatch):
    expected = files_of(build(tmp_path, target, **inputs))
    monkeypatch.setenv("WEIGHTMILL_KERNELS", "numpy")
    copies = {key: shutil.copytree(path, tmp_path / f"{key} 2") for key, path in inputs.items()}
    assert files_of(build(tmp_path / "twins", target, **copies)) == expected
