"""--sdm conda, with the environments of envs/ really made from conda-forge."""

import json
import os
import shutil
from pathlib import Path

import pytest
from models import tiny_model
from support import ROOT, build, require, run, sha256, snakemake

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def with_conda(tmp_path_factory):
    """Runs the workflow with a PATH that has conda, and neither llama.cpp nor our libraries."""
    folder = tmp_path_factory.mktemp("conda")
    (folder / "bin").mkdir()
    (folder / "bin" / "conda").symlink_to(Path(require("conda")).resolve())
    path = os.pathsep.join([str(folder / "bin"), os.defpath])
    assert shutil.which("llama-quantize", path=path) is None

    def workflow(work, *targets, **settings):
        flags = ["--sdm", "conda", "--conda-prefix", folder / "envs", "--printshellcmds"]
        return snakemake(work, *targets, *flags, env={"PATH": path}, **settings)

    yield workflow
    shutil.rmtree(folder)


def test_jobs_in_the_environment_make_the_same_bytes_and_keys(with_conda, tmp_path, example_sha256):
    result = with_conda(tmp_path, "output/model.pap")
    assert sha256(tmp_path / "output/model.pap") == example_sha256
    assert result.jobs["serialize_weights"] > 0
    assert result.text.count("Activating conda environment") == result.jobs.total()
    assert f"python {ROOT}/scripts/job.py" in result.text.replace("/python ", "")

    local = snakemake(tmp_path / "local", "output/model.pap", cache_dir=tmp_path / ".weightmill")
    assert local.jobs["link_output"] == 1
    assert local.jobs["serialize_weights"] == 0


def test_a_matrix_and_verification_need_no_llama_cpp_on_path(with_conda, tmp_path):
    require("llama-imatrix")
    source = tiny_model("llama", tmp_path / "source", hidden_size=256, intermediate_size=256)
    settings = {"source": source, "dtype": "iq3_m", "calibration": ROOT / "examples/stories.txt"}
    result = with_conda(tmp_path, "output/model.gguf.verify.json", **settings)
    assert result.jobs["compute_imatrix"] == 1
    matrix = tmp_path / "output/imatrix.gguf"
    local = build(tmp_path / "local", "model.gguf", source=source, dtype="iq3_m", imatrix=matrix)
    assert sha256(tmp_path / "output/model.gguf") == sha256(local)
    verdict = json.loads((tmp_path / "output/model.gguf.verify.json").read_text())
    assert verdict["passed"]
    assert verdict["complete"]


def test_the_whisper_environment_resolves():
    definition = ROOT / "envs" / "whisper.cpp.yaml"
    command = [require("conda"), "env", "create", "--dry-run", "--name", "trial", "-f", definition]
    assert "::whisper.cpp" in run(command).text
