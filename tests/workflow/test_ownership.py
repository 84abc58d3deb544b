"""We remove only what we wrote, and the example replaces nobody's model."""

import os
import shutil

import pytest
from projects import FP8, LLAMA, NATIVE, PAP, assert_published, damage, native_sha256, refusal
from support import VECTORS, build, make_step, plan, snakemake, start, weightmill

from weightmill.errors import WeightmillError
from weightmill.workflow.link import link_output
from weightmill.workflow.publish import publish


def test_a_users_own_folders_are_refused_even_when_forced(tmp_path):
    targets = ["bf16", "experts", "model.gguf"]
    for name in targets:
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text("mine")
    for flags in ([], ["-f"], ["-F"], ["--forcerun", "publish_folder", "publish_file"]):
        result = snakemake(
            tmp_path, *targets, "-k", *flags, check=False, source=FP8, output_dir="."
        )
        assert result.returncode != 0 and "Traceback" not in result.text
        for name in targets:
            assert f"{name} is a folder that weightmill did not write" in result.text
            assert (tmp_path / name / "config.json").read_text() == "mine"
    result = snakemake(tmp_path, "bf16", "--delete-all-output", check=False, output_dir=".")
    assert "did not write" in result.text and (tmp_path / "bf16/config.json").exists()


@pytest.mark.parametrize("target", ["model.gguf", "bf16"])
def test_a_users_own_file_is_refused(tmp_path, target):
    (tmp_path / "output").mkdir()
    (tmp_path / "output" / target).write_text("mine")
    with pytest.raises(WeightmillError, match="a file that weightmill did not write"):
        build(tmp_path, target, source=LLAMA, force=True)
    assert (tmp_path / "output" / target).read_text() == "mine"


@pytest.mark.parametrize("name", ["README.md", ".git/HEAD", "my_lora.safetensors", "empty/"])
def test_what_a_user_adds_to_a_built_folder_stops_its_rebuild(tmp_path, name):
    output = build(tmp_path, "bf16", source=FP8)
    (output / os.path.dirname(name)).mkdir(exist_ok=True)
    (output / name).touch()
    with pytest.raises(WeightmillError, match=f"did not write: {name.split('/')[0]}"):
        build(tmp_path, "bf16", source=LLAMA, force=True)
    assert (output / name).exists() and assert_published(output)


@pytest.mark.parametrize(
    ("target", "name", "lost"),
    [
        ("bf16", "config.json", None),
        ("bf16", "model.safetensors", None),
        ("mlx", "README.md", None),
        ("bf16", "config.json", "*/manifest.json"),
    ],
)
def test_an_edit_inside_a_built_folder_is_replaced_only_when_forced(tmp_path, target, name, lost):
    output = build(tmp_path, target, source=LLAMA)
    expected = assert_published(output)
    for path in tmp_path.rglob(lost) if lost else ():  # as in a folder that 0.2.0 built
        path.unlink()
    edited = (output / name).read_bytes() + b" "
    (output / name).write_bytes(edited)
    with pytest.raises(WeightmillError, match=f"would lose your edits to {name}.* -f"):
        build(tmp_path, target, source=LLAMA)
    assert (output / name).read_bytes() == edited
    assert assert_published(build(tmp_path, target, source=LLAMA, force=True)) == expected


def linked_again(folder):
    output = build(folder, "bf16", source=FP8)
    job = start(folder, "bf16", source=LLAMA)
    for step in plan(job):
        make_step(job, step["name"])
    return output, job


def test_a_file_that_is_added_before_the_link_is_refused(tmp_path):
    output, job = linked_again(tmp_path)
    (output / "notes.txt").write_text("mine")
    with pytest.raises(WeightmillError, match=r"did not write: notes\.txt"):
        link_output(job, job.steps / "linked", 1)
    assert (output / "notes.txt").read_text() == "mine" and not output.is_symlink()


def test_what_is_written_between_the_link_and_publishing_is_kept(tmp_path):
    output, job = linked_again(tmp_path)
    link_output(job, job.steps / "linked", 1)
    assert assert_published(output)  # The old one is still there to read.
    (output / "notes").mkdir()
    for name in ("notes/late.txt", "config.json"):
        (output / name).write_text("mine")
    output.unlink()  # as Snakemake does before the job
    publish(job, output, 1)
    assert assert_published(output)
    assert (output / "notes/late.txt").read_text() == "mine"
    assert (output / "config.json.yours").read_text() == "mine"


def test_a_run_that_ends_just_before_publishing_loses_nothing(tmp_path):
    output, job = linked_again(tmp_path)
    before = assert_published(output)
    link_output(job, job.steps / "linked", 1)
    (output / "late.txt").write_text("mine")
    for path in (output, output.with_name("bf16.provenance.json"), job.steps / "manifest.json"):
        path.unlink()
    assert "late.txt" in refusal(snakemake(tmp_path, "output/bf16", check=False, source=LLAMA))
    assert assert_published(output) == before and (output / "late.txt").read_text() == "mine"


def test_an_added_file_does_not_make_a_folder_stale(tmp_path):
    snakemake(tmp_path, "output/bf16", source=FP8)
    (tmp_path / "output/bf16/README.md").write_text("mine")
    assert "Nothing to be done" in snakemake(tmp_path, "output/bf16", source=FP8).text
    snakemake(tmp_path, "--delete-all-output", source=FP8, targets="bf16")
    assert "README.md" in refusal(snakemake(tmp_path, "output/bf16", "-f", check=False, source=FP8))
    assert (tmp_path / "output/bf16/README.md").read_text() == "mine"


def test_a_checkpoint_saved_where_our_folder_stood_is_not_ours(tmp_path):
    output = build(tmp_path, "bf16", source=LLAMA)
    names = [path.name for path in output.iterdir() if path.name != "SHA256SUMS"]
    shutil.rmtree(output)
    output.mkdir()
    for name in names:
        (output / name).write_text("mine")
    with pytest.raises(WeightmillError, match="a folder that weightmill did not write"):
        build(tmp_path, "bf16", source=LLAMA)


@pytest.mark.parametrize("lost", ["bf16.steps", "bf16.provenance.json", "bf16/SHA256SUMS"])
def test_our_folder_is_known_by_its_provenance_or_by_its_manifest(tmp_path, lost):
    output = build(tmp_path, "bf16", source=FP8)
    path = output.parent / lost
    shutil.rmtree(path) if path.is_dir() else path.unlink()
    assert_published(build(tmp_path, "bf16", source=LLAMA))


def test_a_link_to_another_disk_is_refused_and_a_linked_output_folder_is_used(tmp_path):
    for name in ("output", "disk", "other"):
        (tmp_path / name).mkdir()
    (tmp_path / "output/bf16").symlink_to(tmp_path / "disk")
    assert "symbolic link" in refusal(snakemake(tmp_path, "output/bf16", check=False, source=FP8))
    assert (tmp_path / "output/bf16").is_symlink()
    (tmp_path / "other/output").symlink_to(tmp_path / "disk")
    snakemake(tmp_path / "other", "output/bf16", source=FP8)
    assert assert_published(tmp_path / "disk/bf16")


def test_the_example_replaces_another_model_only_when_forced(tmp_path):
    snakemake(tmp_path, PAP, source=NATIVE)
    for arguments in ([f"{PAP}.verify.json"], [PAP, "--config", "source="]):
        message = refusal(snakemake(tmp_path, *arguments, check=False))
        assert "example would replace" in message or "source= has no value" in message
        assert assert_published(tmp_path / PAP) == native_sha256("f16")
    assert "this is the embedded example" in snakemake(tmp_path, PAP, "-f").text
    assert assert_published(tmp_path / PAP) != native_sha256("f16")


def test_a_summary_stands_when_the_sheet_fails(tmp_path):
    sheet, summary = tmp_path / "config/models.tsv", tmp_path / "output/summary.tsv"
    sheet.parent.mkdir()
    sheet.write_text(f"name\tsource\nours\t{NATIVE}\nTotal\t\n")
    run = snakemake(tmp_path, "sheet", verify_memory="1kB")
    assert "output/Total/model.pap: no source is set" in run.text
    before = summary.read_text()
    snakemake(tmp_path, "sheet", verify="false")
    assert summary.read_text() == before and before.count("incomplete") == 2
    assert "passed" not in before
    sheet.write_text("name\tdtpye\nours\tq8\n")
    assert "Did you mean dtype" in refusal(snakemake(tmp_path, "sheet", check=False))
    assert summary.read_text() == before

    sheet.write_text("name\nours\n")
    summary.write_text("my own table\n")
    assert "not a summary that" in refusal(snakemake(tmp_path, "sheet", "-F", check=False))
    assert summary.read_text() == "my own table\n"


@pytest.mark.parametrize(("target", "victim"), [("model.pap", ""), ("bf16", "config.json")])
def test_reproduce_checks_the_output_beside_the_provenance(tmp_path, target, victim):
    source = VECTORS / "llama-mha/source"
    output = build(tmp_path, target, source=source)
    damage(output / victim)
    result = weightmill(
        tmp_path, "reproduce", f"{output}.provenance.json", "--source", source, check=False
    )
    assert result.returncode == 1 and "damaged" in result.text and "Same bytes" not in result.text
