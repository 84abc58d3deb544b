"""./build in a copy of the project. Its .venv borrows libraries, so that nothing is downloaded."""

import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from installs import OFFLINE, bare_environment, copy_project, kernels_of
from support import run, sha256

pytestmark = pytest.mark.slow


def build_script(project, *arguments, check=True, cwd=None):
    return run([project / "build", *arguments], cwd=cwd or project, env=OFFLINE, check=check)


@pytest.fixture(scope="module")
def first_runs(tmp_path_factory):
    """The project, and what two runs that started at once said."""
    project = copy_project(tmp_path_factory.mktemp("clone") / "my models")
    (bare_environment(project / ".venv") / "bin" / "pip").touch()
    with ThreadPoolExecutor() as pool:
        return project, [result.text for result in pool.map(build_script, [project] * 2)]


@pytest.fixture
def project(first_runs):
    return first_runs[0]


def test_two_first_runs_set_up_once_and_build_the_example(first_runs, example_sha256):
    project, said = first_runs
    assert "".join(said).count("setup: installing setuptools") == 1
    assert sha256(project / "output/model.pap") == example_sha256
    assert kernels_of(project / ".venv/bin/python") == "c"
    assert "model.pap" in run([project / ".venv/bin/weightmill", "build", "--help"]).text


def test_a_later_run_sets_up_nothing_and_passes_its_arguments_on(project, tmp_path):
    arguments = ["output/model.pap.steps/plan.json", "-v", "--config", "output_dir=output"]
    said = build_script(project, *arguments, cwd=tmp_path).text
    assert "setup:" not in said
    assert f"Provided cores: {len(os.sched_getaffinity(0))}" in said
    assert "Provided cores: 3" in build_script(project, "-c3", "-F", *arguments, cwd=tmp_path).text


def test_an_edited_kernel_is_compiled_and_the_chatter_stays_off_standard_output(project):
    with open(project / "src/weightmill/tensors/kernels/q8.c", "a") as source:
        source.write("/* edited */\n")
    assert kernels_of(project / ".venv/bin/python") == "numpy"
    result = subprocess.run([project / "build", "--version"], capture_output=True, text=True)
    assert "setup: compiling" in result.stderr
    assert result.stdout.startswith("9.")
    assert kernels_of(project / ".venv/bin/python") == "c"


def test_a_changed_lock_file_is_noticed_until_it_is_met(project):
    lock = project / "requirements.lock"
    before = lock.read_text()
    lock.write_text(before.replace("\nblake3==", "\nblake3==99"))
    try:
        results = [build_script(project, "--version", check=False) for _ in range(2)]
    finally:
        lock.write_text(before)
    for result in results:
        assert result.returncode != 0
        assert "blake3" in result.text
    assert build_script(project, "--version").text.splitlines()[-1].startswith("9.")
