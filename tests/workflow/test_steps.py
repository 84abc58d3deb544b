"""Each step is a file, which can be named as a target and is then not made again."""

import json
import os
import shutil
import subprocess
from dataclasses import replace

import pytest
from projects import FP8, LLAMA, NATIVE, PAP, assert_published, native_sha256, parts, refusal
from support import VECTORS, build, require, sha256, snakemake, weightmill

from weightmill.workflow import resources


def listed(sums):
    subprocess.run(["sha256sum", "--quiet", "-c", sums.name], cwd=sums.parent, check=True)
    return [line.split()[1] for line in sums.read_text().splitlines()]


@pytest.mark.parametrize("keep_parts", [True, False])
def test_a_plan_then_a_rule_then_the_target(tmp_path, keep_parts):
    def ask(target):
        return snakemake(tmp_path, target, source=NATIVE, keep_parts=keep_parts)

    assert ask(f"{PAP}.steps/plan.json").jobs == {"plan": 1}
    assert not (tmp_path / ".weightmill/parts").exists()
    steps = json.loads((tmp_path / f"{PAP}.steps/plan.json").read_text())["steps"]
    weights = [step for step in steps if step["rule"] == "serialize_weights"]
    assert ask(weights[0]["path"]).jobs == {"serialize_weights": 1}

    sums = f"{PAP}.steps/serialize_weights.sha256"
    assert ask(sums).jobs == {"serialize_weights": len(weights) - 1, "list_steps": 1}
    assert len(listed(tmp_path / sums)) == len(weights) and not (tmp_path / PAP).exists()
    assert all((tmp_path / step["path"]).stat().st_size == step["bytes"] for step in weights)
    assert "Nothing to be done" in ask(sums).text

    run = ask(PAP)
    assert run.jobs == dict.fromkeys(["plan", "export_tokenizer", "link_output", "publish_file"], 1)
    assert f"{len(weights)} of {len(steps)} parts reused" in run.text
    assert assert_published(tmp_path / PAP) == native_sha256("f16")

    shutil.rmtree(tmp_path / ".weightmill")
    assert "Nothing to be done" in ask(PAP).text
    assert parts(ask(sums)) == {"serialize_weights": len(weights)} and listed(tmp_path / sums)


def test_every_other_conversion_rule_can_be_named(tmp_path):
    (tmp_path / "config").mkdir()
    # bf16 and merged have a part in common. In one cache, the later plan might find it made.
    (tmp_path / "config/models.tsv").write_text(
        "name\tsource\tquantized\tcache_dir\n"
        f"fp8\t{FP8}\t\t\n"
        f"mtp\t{FP8}\t{VECTORS / 'fp8-mtp/quantized'}\tapart\n"
        f"moe\t{VECTORS / 'experts/source'}\t\t\nllama\t{LLAMA}\t\t\n"
    )
    targets = {
        "dequantize_fp8": "output/fp8/bf16",
        "merge_mtp": "output/mtp/merged",
        "pack_experts": "output/moe/experts",
        "emit_graph": "output/llama/model.ncnn.param",
        "export_tokenizer": "output/llama/model_tokenizer.bin",
    }
    sums = [f"{target}.steps/{rule}.sha256" for rule, target in targets.items()]
    assert set(snakemake(tmp_path, *sums).jobs) == {*targets, "plan", "list_steps"}
    before = [listed(tmp_path / name) for name in sums]
    assert before[0][0].endswith(".safetensors")
    assert set(snakemake(tmp_path, *targets.values()).jobs) == {
        *("plan", "link_output", "publish_file", "publish_folder")
    }
    assert [listed(tmp_path / name) for name in sums] == before
    # A published folder's steps hold no second copy.
    assert all(path.is_symlink() for path in tmp_path.glob("output/*/*.steps/*/*.safetensors"))
    result = snakemake(tmp_path, "output/fp8/bf16.steps/pack_experts.sha256", check=False)
    assert "It is made by dequantize_fp8" in refusal(result)


def test_steps_that_no_plan_names_are_removed_and_nothing_else(tmp_path):
    build(tmp_path, "model.pap", source=NATIVE, dtype="f32")
    steps = tmp_path / f"{PAP}.steps"
    (steps / "notes.txt").write_text("mine")
    build(tmp_path, "model.pap", source=NATIVE, dtype="q8")
    planned = [step["path"] for step in json.loads((steps / "plan.json").read_text())["steps"]]
    assert set(steps.glob("*.part")) == {tmp_path / path for path in planned}
    assert (steps / "notes.txt").read_text() == "mine"


def test_a_calibration_text_becomes_a_matrix_with_provenance_and_is_used(tmp_path):
    require("llama-imatrix")
    text = shutil.copy(VECTORS.parent.parent / "examples/stories.txt", tmp_path / "notes.txt")
    settings = {"source": LLAMA, "dtype": "q4_1"}
    run = snakemake(tmp_path, "output/model.gguf", calibration="notes.txt", **settings)
    assert run.jobs["compute_imatrix"] == 1 and "model.gguf: building (first build)" in run.text
    matrix, model = tmp_path / "output/imatrix.gguf", tmp_path / "output/model.gguf"
    assert_published(matrix)
    recorded = json.loads((tmp_path / "output/imatrix.gguf.provenance.json").read_text())
    assert set(recorded["inputs"]) == {"source", "calibration"} and recorded["tools"]
    given = build(tmp_path / "given", "model.gguf", imatrix=matrix, **settings)
    assert (
        sha256(model) == sha256(given) != sha256(build(tmp_path / "no", "model.gguf", **settings))
    )

    run = snakemake(
        tmp_path, "output/model.gguf", calibration="notes.txt", source=LLAMA, dtype="q5_1"
    )
    assert "compute_imatrix" not in run.jobs
    text.write_text(text.read_text()[500:])
    run = snakemake(tmp_path, "output/model.gguf", calibration="notes.txt", **settings)
    assert "the calibration changed" in run.text and "the imatrix is rebuilt" in run.text
    assert sha256(model) != sha256(given)


@pytest.mark.parametrize("cores", [1, 2, 8, 64])
@pytest.mark.parametrize("count", [1, 4, 8, 64])
def test_the_steps_threads_fill_the_cores(cores, count):
    threads = resources.threads(replace(resources.UNKNOWN, share=1 / count), cores)
    busy = threads * min(count, cores // threads)
    assert busy == min(cores, count * resources.MOST_THREADS)


def test_a_release_that_keeps_no_parts_is_built_and_reproduced(tmp_path):
    settings = {"source": LLAMA, "quants": "q8,q6_k", "keep_parts": False}
    run = snakemake(tmp_path, "output/release", env={"PATH": os.defpath}, **settings)
    assert ", 0 of " in run.text and assert_published(tmp_path / "output/release")
    assert not list(tmp_path.rglob("*.part")) and not list(tmp_path.rglob("parts"))
    result = weightmill(tmp_path, "reproduce", "output/release.provenance.json", "--source", LLAMA)
    assert "Same bytes in each GGUF file" in result.text and "not measured" not in result.text


def test_a_step_that_was_damaged_before_the_link_is_made_again(tmp_path):
    snakemake(tmp_path, "output/bf16.steps/dequantize_fp8.sha256", source=FP8)
    next(tmp_path.glob("output/bf16.steps/*/*.safetensors")).unlink()
    snakemake(tmp_path, "output/bf16", source=FP8)
    afresh = build(tmp_path / "afresh", "bf16", source=FP8)
    assert assert_published(tmp_path / "output/bf16") == assert_published(afresh)
