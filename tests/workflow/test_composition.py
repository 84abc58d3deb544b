"""weightmill inside a user's own workflow, which has neither our profile nor our handlers."""

import json
import shutil
import sys
from pathlib import Path

import pytest
from projects import (
    FP8,
    LLAMA,
    NATIVE,
    PAP,
    assert_published,
    copy_of,
    damage,
    edit_tensor,
    native_sha256,
)
from support import ROOT, build, run, sha256, snakemake

import weightmill

MODULE = """
module mill:
    snakefile: weightmill.SNAKEFILE
    config: {"source": "checkpoints/final", "dtype": "q8"}
use rule * from mill as mill_*
"""
INCLUDE = """
config["weightmill"] = {"source": "checkpoints/final", "dtype": "q8"}
include: weightmill.SNAKEFILE
STEPS = PLAN = history = needs = 1000
"""
FOLDER = 'directory("checkpoints/final")'
FILES = 'expand("checkpoints/{{run}}/{name}", name=os.listdir("trained"))'
FLAG = 'touch("checkpoints/{run}/done")'
USERS = """
import os
import weightmill
configfile: "config/config.yaml"

rule all:
    input: "score.txt"

rule train:
    input: "trained/model.safetensors"
    output: OUTPUT
    shell: "mkdir -p checkpoints/final && cp trained/* checkpoints/final"
IMPORT
rule evaluate:
    input: "output/model.pap"
    output: "score.txt"
    shell: "sha256sum <{input} >{output} && ln -f {input} deployed"
"""


def project(folder, imported=MODULE, output=FOLDER):
    copy_of(NATIVE, folder / "trained")
    (folder / "config").mkdir()
    (folder / "config/config.yaml").write_text("learning_rate: 3e-4\ndtype: ours alone\n")
    (folder / "Snakefile").write_text(USERS.replace("IMPORT", imported).replace("OUTPUT", output))


def theirs(folder, *arguments, check=True):
    line = [sys.executable, "-m", "snakemake", "-j2", "--scheduler", "greedy", *arguments]
    return run(line, cwd=folder, check=check)


def score(folder):
    return (folder / "score.txt").read_text().split()[0]


def retrain(folder):
    edit_tensor(folder / "trained/model.safetensors")
    (folder / "trained/model.safetensors").touch()
    return sha256(build(folder / "afresh", "model.pap", source=folder / "trained", dtype="q8"))


@pytest.mark.parametrize(
    ("imported", "output"),
    [(MODULE, FOLDER), (INCLUDE, FILES), (MODULE, FLAG)],
    ids=["module", "include", "flag"],
)
def test_one_run_after_retraining_evaluates_the_new_model(tmp_path, imported, output):
    project(tmp_path, imported, output)
    theirs(tmp_path)
    assert score(tmp_path) == native_sha256("q8")
    assert "Nothing to be done" in theirs(tmp_path).text
    expected = retrain(tmp_path)
    jobs = theirs(tmp_path).jobs
    assert score(tmp_path) == expected != native_sha256("q8")
    assert sum(count for rule, count in jobs.items() if rule.endswith("serialize_weights")) == 1
    assert "Nothing to be done" in theirs(tmp_path).text


def test_later_rules_follow_the_bytes_and_not_the_timestamps(tmp_path):
    project(tmp_path)
    theirs(tmp_path)
    for path in (tmp_path / "checkpoints/final").glob("[!.]*"):
        path.touch()
    assert "Nothing to be done" in theirs(tmp_path).text
    shutil.rmtree(tmp_path / ".weightmill")
    shutil.rmtree(tmp_path / f"{PAP}.steps")
    assert "Nothing to be done" in theirs(tmp_path).text

    damage(tmp_path / PAP)
    theirs(tmp_path)
    assert assert_published(tmp_path / PAP) == score(tmp_path) == native_sha256("q8")

    edit_tensor(tmp_path / "checkpoints/final/model.safetensors")
    shutil.rmtree(tmp_path / ".snakemake/metadata")
    theirs(tmp_path, "--rerun-triggers", "mtime")
    assert assert_published(tmp_path / PAP) == score(tmp_path) != native_sha256("q8")

    good = score(tmp_path)
    (tmp_path / "checkpoints/final/config.json").write_text("{")
    failed = theirs(tmp_path, check=False)
    assert failed.returncode != 0 and failed.text.count("error: output/model.pap: ") == 1
    assert assert_published(tmp_path / PAP) == good


def test_a_temporary_source_stays_until_it_is_converted(tmp_path):
    project(tmp_path, output=f"temp({FOLDER})")
    theirs(tmp_path)
    assert score(tmp_path) == native_sha256("q8") and not (tmp_path / "checkpoints/final").exists()
    assert "Nothing to be done" in theirs(tmp_path).text
    expected = retrain(tmp_path)
    theirs(tmp_path)
    assert score(tmp_path) == expected


def test_which_of_a_users_rules_make_the_source(tmp_path):
    copy_of(NATIVE, tmp_path / "plain")
    (tmp_path / "Snakefile").write_text("""
import weightmill
module one:
    snakefile: weightmill.SNAKEFILE
    config: {"source": "plain", "output_dir": "output/full"}
use rule * from one as one_*
module two:
    snakefile: weightmill.SNAKEFILE
    config: {"source": "output/full/bf16", "adapter": "output/run/merged"}
use rule * from two as two_*
rule adapt:
    output: directory("output/run/merged")
    shell: "mkdir {output}"
rule evaluate:
    input: "output/model.pap"
    output: "{name,[a-z/]+}.json"
    shell: "touch {output}"
""")
    jobs = theirs(tmp_path, "-n", "results.json").jobs
    assert jobs["evaluate"] == jobs["adapt"] == jobs["one_publish_folder"] == 1


def test_a_modules_prefix_is_refused(tmp_path):
    project(tmp_path, MODULE.replace("use rule", '    prefix: "a"\nuse rule'))
    assert "Set its output_dir" in theirs(tmp_path, "a/output/model.pap", check=False).text


def test_a_row_reads_what_another_row_makes(tmp_path):
    source = copy_of(LLAMA, tmp_path / "source")
    (tmp_path / "config").mkdir()
    (tmp_path / "config/models.tsv").write_text(
        "name\tsource\ttargets\nsecond\toutput/first/bf16\tmodel.pap\nfirst\tsource\tbf16\n"
    )
    settings = {"verify": "false", "output_dir": tmp_path / "output"}  # another spelling
    sums = []
    for _ in range(2):
        snakemake(tmp_path, "sheet", **settings)
        widened = build(tmp_path / "afresh", "bf16", source=source)
        sums.append(sha256(build(tmp_path / "afresh", "model.pap", source=widened)))
        assert sums[-1] in (tmp_path / "output/summary.tsv").read_text()
        assert "Nothing to be done" in snakemake(tmp_path, "sheet", **settings).text
        edit_tensor(source / "model.safetensors")
    assert sums[0] != sums[1]


def test_an_output_of_the_same_folder_is_a_plain_source(tmp_path):
    widened = build(tmp_path, "bf16", source=LLAMA)
    before = assert_published(widened)
    assert "publish_folder" not in snakemake(tmp_path, PAP, source="output/bf16").jobs
    assert assert_published(widened) == before and assert_published(tmp_path / PAP)


def test_only_the_section_of_a_shared_config_is_read(tmp_path):
    (tmp_path / "config").mkdir()
    text = f"dtype: theirs\nepochs: 3\nweightmill:\n  source: {NATIVE}\n  dtype: q8\n"
    (tmp_path / "config/config.yaml").write_text(text)
    snakemake(tmp_path)
    assert assert_published(tmp_path / PAP) == native_sha256("q8")


def test_build_from_python(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    copy_of(NATIVE, tmp_path / "0123")
    [pap] = weightmill.build(PAP, source=Path("0123"), dtype="q8", cores=2)
    assert (pap.path, pap.sha256) == (tmp_path / PAP, native_sha256("q8"))
    assert pap.provenance["settings"]["dtype"] == "q8"
    folder, plan = weightmill.build("output/bf16", "output/bf16.steps/plan.json", source=FP8)
    assert folder.sha256 == assert_published(folder.path) and plan.sha256 == sha256(plan.path)
    with pytest.raises(weightmill.Error, match=r"^output/model.pap: .*nowhere"):
        weightmill.build(source="./nowhere")
    with pytest.raises(weightmill.Error, match="Did you mean dtype"):
        weightmill.build(dtpye="q8")
    with pytest.raises(weightmill.Error, match="source is empty"):
        weightmill.build(source="")


@pytest.mark.slow
def test_the_example_project_has_two_imports_side_by_side(tmp_path):
    folder = copy_of(ROOT / "examples/pipeline", tmp_path / "project")
    theirs(folder)
    for size, dtype in (("full", "f32"), ("small", "q8")):
        assert json.loads((folder / f"results/{size}/score.json").read_text())["recited"] == 1
        recorded = json.loads((folder / f"results/{size}/model.pap.provenance.json").read_text())
        assert recorded["settings"]["dtype"] == dtype
    assert "Nothing to be done" in theirs(folder).text
