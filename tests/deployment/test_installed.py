"""The package, installed outside the checkout with none of its extras."""

import json
import os
import sys
import venv
import zipfile

import pytest
import torch
from installs import copy_project, install, kernels_of
from support import ROOT, VECTORS, build, require, run, sha256, weightmill

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def without_the_checkout(monkeypatch):
    """Or an installed program would import the checkout, and the tests would prove nothing."""
    monkeypatch.delenv("PYTHONPATH", raising=False)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from the source archive, so that what the archive lacks is missed."""
    project = copy_project(tmp_path_factory.mktemp("project"))
    # -P, because the working folder has a file named build.
    run([sys.executable, "-P", "-m", "build", "--no-isolation"], cwd=project)
    (found,) = (project / "dist").glob("*.whl")
    return found


@pytest.fixture(scope="module")
def installed(wheel, tmp_path_factory):
    return install(tmp_path_factory.mktemp("wheel") / "my venv", wheel)


def build_with(program, folder, *arguments, check=True):
    return run([program, "build", "-j8", *arguments], cwd=folder, check=check)


def test_the_wheel_carries_the_workflow_and_every_file_of_the_package(wheel):
    packed = set(zipfile.ZipFile(wheel).namelist())
    folders = ["rules", "scripts", "config", "envs", "profiles/default", "profiles/slurm"]
    files = [ROOT / "Snakefile", *(file for name in folders for file in (ROOT / name).glob("*.*"))]
    wanted = {f"weightmill/bundled/{file.relative_to(ROOT)}" for file in files}
    command = ["git", "ls-files", "--cached", "--others", "--exclude-standard"]
    tracked = run(command, cwd=ROOT / "src").text.splitlines()
    wanted |= {name for name in tracked if (ROOT / "src" / name).is_file()}
    assert wanted - packed == set()
    assert {name.split("/")[0].split("-")[0] for name in packed} == {"weightmill"}


def test_a_wheel_builds_and_runs_the_example(installed, tmp_path, example_sha256):
    build_with(installed, tmp_path, "output/model.pap")
    assert sha256(tmp_path / "output/model.pap") == example_sha256
    assert kernels_of(installed.with_name("python")) == "c"
    said = run([installed, "run", "output/model.pap", "--prompt", "The", "-n", "8"], cwd=tmp_path)
    assert len(said.text.split()) > 1


@pytest.mark.hub
def test_the_newest_dependencies_give_a_real_model_the_same_bytes(wheel, tmp_path):
    """As a user installs it: an empty environment, the package index, and no lock file."""
    venv.create(tmp_path / "venv", symlinks=True)
    python, program = (tmp_path / "venv/bin" / name for name in ("python", "weightmill"))
    pip = [sys.executable, "-m", "pip", "--python", python]
    run([*pip, "install", "--no-compile", wheel], env={"PIP_CONSTRAINT": os.devnull}, cwd=tmp_path)

    settings = {"source": "HuggingFaceTB/SmolLM2-135M-Instruct", "dtype": "q8"}
    targets, config = ["output/model.gguf", "output/model.pap"], map("=".join, settings.items())
    run([program, "build", *targets, "--config", *config], cwd=tmp_path)
    for target in ("model.gguf", "model.pap"):
        locked = build(tmp_path / "locked", target, **settings)
        assert sha256(tmp_path / "output" / target) == sha256(locked)

    arguments = ["run", "output/model.pap", "--prompt", "The capital of France is", "-n", "3"]
    said = run([program, *arguments], cwd=tmp_path).text
    assert "Paris" in said
    assert said == weightmill(tmp_path, *arguments).text
    flags = ["-m", "output/model.gguf", "-p", arguments[3], "-n", "3", "-t", "1", "-c", "256"]
    flags += ["--temp", "0", "-no-cnv"]
    assert "Paris" in run([require("llama-completion"), *flags], cwd=tmp_path).text


def test_without_torch_a_pickle_gets_the_install_command(installed, tmp_path):
    source = tmp_path / "source"
    source.mkdir()
    (source / "config.json").write_bytes((VECTORS / "llama-gqa/source/config.json").read_bytes())
    torch.save({"model.norm.weight": torch.ones(4)}, source / "pytorch_model.bin")
    arguments = ["output/model.pap", "--config", "source=source"]
    result = build_with(installed, tmp_path, *arguments, check=False)
    assert result.returncode != 0
    assert "pip install torch" in result.text
    assert "Traceback" not in result.text


def test_without_torch_verification_is_incomplete_and_says_what_to_install(installed, tmp_path):
    build_with(installed, tmp_path, "output/model.pap.verify.json")
    evidence = (tmp_path / "output/model.pap.verify.json").read_text()
    assert json.loads(evidence)["passed"]
    assert not json.loads(evidence)["complete"]
    assert "pip install torch" in evidence


def test_a_git_url_installs_without_a_compiler_and_gives_the_same_bytes(tmp_path, example_sha256):
    project = copy_project(tmp_path / "project")
    git = [require("git"), "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "The work tree"]):
        run([*git, *step], cwd=project)
    no_compiler = {"CC": str(tmp_path / "no-such-compiler")}
    program = install(tmp_path / "venv", f"git+{project.as_uri()}", no_compiler)
    assert kernels_of(program.with_name("python")) == "numpy"

    folder = tmp_path / "work"
    folder.mkdir()
    result = build_with(program, folder, "output/model.pap")
    assert sha256(folder / "output/model.pap") == example_sha256
    assert result.text.count("The C extension is not built") == 1
