"""What each kind of change costs, counted in the jobs of the real workflow."""

import json
import os
import shutil

import pytest
from projects import (
    FP8,
    LLAMA,
    NATIVE,
    PAP,
    assert_published,
    cached_parts,
    copy_of,
    copy_of_workflow,
    damage,
    edit_tensor,
    native_sha256,
    parts,
)
from support import build, sha256, snakemake, start

from weightmill.store.signatures import signature
from weightmill.workflow.planning import check_source, hash_tensors


@pytest.fixture
def source(tmp_path):
    return copy_of(NATIVE, tmp_path / "source")


@pytest.fixture
def built(tmp_path, source):
    run = snakemake(tmp_path, PAP, source=source)
    assert parts(run)["serialize_weights"] > 1
    assert f"sha256 {native_sha256('f16')}, 0 of " in run.text
    return tmp_path / PAP


def test_no_change_a_touch_or_a_copy_encodes_nothing(tmp_path, source, built):
    assert "Nothing to be done" in snakemake(tmp_path, PAP, source=source).text
    for path in source.iterdir():
        path.touch()
    inode = built.stat().st_ino
    assert not parts(snakemake(tmp_path, PAP, source=source))
    elsewhere = copy_of(source, tmp_path / "elsewhere")
    assert not parts(snakemake(tmp_path, PAP, source=elsewhere))
    assert built.stat().st_ino == inode
    assert "Nothing to be done" in snakemake(tmp_path, PAP, source=elsewhere).text


def test_an_edited_tensor_is_one_part_though_size_and_mtime_are_kept(tmp_path, source, built):
    edit_tensor(source / "model.safetensors")
    run = snakemake(tmp_path, PAP, source=source)
    assert parts(run) == {"serialize_weights": 1}
    assert run.jobs["link_output"] == 1
    afresh = sha256(build(tmp_path / "afresh", "model.pap", source=source))
    assert assert_published(built) == afresh != native_sha256("f16")


def test_a_symlink_moved_to_an_older_file_is_noticed(tmp_path, source):
    shard, older, newer = source / "model.safetensors", tmp_path / "older", tmp_path / "newer"
    shard.rename(older)
    shutil.copy(older, newer)
    edit_tensor(newer)
    shard.symlink_to(newer)
    snakemake(tmp_path, PAP, source=source)
    shard.unlink()
    shard.symlink_to(older)
    snakemake(tmp_path, PAP, source=source)
    assert sha256(tmp_path / PAP) == native_sha256("f16")


def test_an_edited_tokenizer_encodes_no_weight(tmp_path, source, built):
    path = source / "tokenizer.json"
    tokenizer = json.loads(path.read_bytes())
    (tokenizer.get("model") or tokenizer)["merges"].pop()
    path.write_text(json.dumps(tokenizer))
    assert parts(snakemake(tmp_path, PAP, source=source)) == {"export_tokenizer": 1}
    assert assert_published(built) != native_sha256("f16")


def test_a_dtype_changed_back_encodes_nothing(tmp_path, source, built):
    assert parts(snakemake(tmp_path, PAP, source=source, dtype="Q8_0"))["serialize_weights"] > 1
    assert assert_published(built) == native_sha256("q8")
    assert not parts(snakemake(tmp_path, PAP, source=source, dtype="fp16"))
    assert assert_published(built) == native_sha256("f16")


def test_edited_code_rebuilds_the_steps_that_use_it(tmp_path):
    workflow = copy_of_workflow(tmp_path / "workflow")

    def after_editing(*names):
        for name in names:
            with open(workflow / name, "a") as file:
                file.write("\n")
        return snakemake(tmp_path / "work", PAP, workflow=workflow, source=NATIVE, dtype="q8")

    weights = {"serialize_weights": parts(after_editing())["serialize_weights"]}
    assert "Nothing to be done" in after_editing("README.md", "src/weightmill/cli/main.py").text
    assert not parts(after_editing("src/weightmill/formats/pap/write.py"))
    assert parts(after_editing("src/weightmill/tensors/recipes/q8.py")) == weights
    run = after_editing("src/weightmill/tensors/kernels/q8.c")
    assert parts(run) == weights
    assert run.text.count("Running on the NumPy kernels") == 1
    assert sha256(tmp_path / "work" / PAP) == native_sha256("q8")


def test_a_cluster_hashes_in_batches_and_only_what_changed(tmp_path, monkeypatch):
    def batches():
        job = start(tmp_path, "bf16", source=source)
        check_source(job, tmp_path / "findings.json", threads=2)
        found = json.loads((tmp_path / "findings.json").read_text())
        for number in range(len(found["hashing"])):
            hash_tensors(job, tmp_path / f"hash_tensors-{number}.json", threads=2)
        return len(found["hashing"]), found["bytes"] > 0

    monkeypatch.setattr("weightmill.workflow.planning.HASHING_JOB_BYTES", 1)
    source = copy_of(FP8, tmp_path / "source")
    assert batches() == (2, True)
    assert batches() == (0, False)
    edit_tensor(sorted(source.glob("*.safetensors"))[0], layer=0)
    assert batches() == (0, True)  # A single batch is left to the plan's own job.


def test_a_damaged_or_deleted_output_is_repaired(tmp_path, source, built):
    checksum, provenance = (
        built.with_suffix(".pap.sha256"),
        built.with_suffix(".pap.provenance.json"),
    )
    for harm, path in ((damage, built), (os.unlink, checksum), (damage, provenance)):
        before = path.read_bytes()
        harm(path)
        assert not parts(snakemake(tmp_path, PAP, source=source))
        assert path.read_bytes() == before
    assert "Nothing to be done" in snakemake(tmp_path, PAP, source=source).text


def test_a_damaged_or_deleted_part_is_encoded_again(tmp_path, source, built):
    damaged, deleted, *_ = cached_parts(tmp_path / ".weightmill")
    sound = sha256(damaged)
    damage(damaged)
    deleted.unlink()
    built.unlink()
    assert parts(snakemake(tmp_path, PAP, source=source)) == {"serialize_weights": 2}
    assert assert_published(built) == native_sha256("f16")
    assert sha256(damaged) == sound and deleted.exists()


def test_a_folder_is_repaired_and_its_other_files_stay(tmp_path):
    assert snakemake(tmp_path, "output/bf16/", source=FP8).jobs["dequantize_fp8"] == 2
    output = tmp_path / "output" / "bf16"
    sums = assert_published(output)
    first, second = sorted(output.glob("*.safetensors"))
    inode = second.stat().st_ino
    assert "Nothing to be done" in snakemake(tmp_path, "output/bf16", source=FP8).text
    damage(first)
    (output / "config.json").unlink()
    run = snakemake(tmp_path, "output/bf16", source=FP8)
    assert not parts(run) and run.jobs["assemble_files"] == 1
    assert assert_published(output) == sums and second.stat().st_ino == inode


def test_a_weight_edit_leaves_the_graph_and_the_tokenizer_alone(tmp_path):
    source = copy_of(LLAMA, tmp_path / "source")
    targets = [f"output/model{end}" for end in (".ncnn.param", ".ncnn.bin", "_tokenizer.bin")]
    run = snakemake(tmp_path, *targets, source=source)
    assert run.jobs["emit_graph"] == run.jobs["export_tokenizer"] == 1
    edit_tensor(source / "model.safetensors")
    run = snakemake(tmp_path, *targets, source=source)
    assert parts(run) == {"serialize_weights": 1} and run.jobs["publish_file"] == 1


def test_a_dry_run_changes_nothing(tmp_path, source, built):
    def listing():
        paths = [*built.parent.rglob("*"), *(tmp_path / ".weightmill").rglob("*")]
        return {path: path.stat().st_ctime_ns for path in paths}

    before = listing()
    assert snakemake(tmp_path, PAP, "-n", source=source, dtype="q8").jobs["publish_file"] == 1
    assert listing() == before
    assert "Nothing to be done" in snakemake(tmp_path, PAP, source=source).text


def test_forcing_encodes_again(tmp_path, source, built):
    assert parts(snakemake(tmp_path, PAP, "-F", source=source))["serialize_weights"] > 1
    assert assert_published(built) == native_sha256("f16")


def test_a_restored_backup_of_another_model_is_not_taken_for_this_one(tmp_path):
    source = copy_of(LLAMA, tmp_path / "source")
    output = build(tmp_path, "bf16", source=source)
    output.rename(tmp_path / "backup")
    provenance = (tmp_path / "output/bf16.provenance.json").read_bytes()
    edit_tensor(source / "model.safetensors")
    expected = assert_published(build(tmp_path, "bf16", source=source))
    shutil.rmtree(output)
    (tmp_path / "backup").rename(output)
    (tmp_path / "output/bf16.provenance.json").write_bytes(provenance)
    assert assert_published(build(tmp_path, "bf16", source=source)) == expected


def test_damage_just_after_a_build_is_mended_whatever_is_touched_then(tmp_path, source, built):
    damage(built)
    for path in built.parent.rglob("*"):
        if not path.is_symlink():
            path.chmod(0o755)
            path.touch()
    assert "changed or damaged" in snakemake(tmp_path, PAP, source=source).text
    assert assert_published(built) == native_sha256("f16")
    manifest = json.loads((tmp_path / f"{PAP}.steps/manifest.json").read_text())
    assert manifest["files"]["model.pap"]["signature"] == signature(built)  # so it is not read


@pytest.mark.parametrize("years", [-50, 20])
def test_files_from_another_clock_hide_no_change(tmp_path, source, built, years):
    for path in (source, *source.iterdir(), built.parent, *built.parent.rglob("*")):
        os.utime(path, (path.lstat().st_mtime + years * 365 * 86400,) * 2, follow_symlinks=False)
    snakemake(tmp_path, PAP, source=source, dtype="q8")
    assert assert_published(built) == native_sha256("q8")
    assert "Nothing to be done" in snakemake(tmp_path, PAP, source=source, dtype="q8").text
    assert "update pending" not in snakemake(tmp_path, PAP, "-S", source=source, dtype="q8").text
