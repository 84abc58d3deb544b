"""The same bytes wherever and however the workflow runs, and paths that stay text."""

import json
import socket
import sys
from pathlib import Path

import pytest
from projects import LLAMA, NATIVE, PAP, assert_published, copy_of, edit_tensor, native_sha256
from support import ROOT, build, command, run, snakemake, weightmill

ODD = "a b 'c' \"d\" {e} $HOME `id` ~ # ; é 模型"
STORED = Path(__file__).parent / "stored"


def test_folder_jobs_seed_locale_and_kernels_change_no_byte(tmp_path):
    targets = ["output/model.pap", "output/model.gguf"]
    snakemake(tmp_path / "one", *targets, source=LLAMA, dtype="q8", env={"PYTHONHASHSEED": "1"})
    other = tmp_path / "other"
    copy_of(LLAMA, other / "checkpoint")
    env = {"PYTHONHASHSEED": "2", "WEIGHTMILL_KERNELS": "numpy", "TZ": "Asia/Tokyo", "LC_ALL": "C"}
    line = command(other, *targets, "-j1", source="checkpoint/", dtype="q8")
    run(line, env=env, cwd=tmp_path, umask=0o077)
    names = sorted(path.name for path in (other / "output").iterdir() if path.is_file())
    assert len(names) == 6
    for name in names:
        content = (other / "output" / name).read_bytes()
        assert content == (tmp_path / "one" / "output" / name).read_bytes()
        assert str(tmp_path).encode() not in content and b"checkpoint" not in content
        assert f'"{socket.gethostname()}"'.encode() not in content


def test_odd_paths_stay_text(tmp_path):
    work = tmp_path / f"work {ODD}"
    source = copy_of(NATIVE, work / f"{{{ODD}}}")
    for path in source.iterdir():
        path.chmod(0o444)
    settings = {"source": f"{source.name}/", "output_dir": f"out {ODD}", "cache_dir": f"[{ODD}]"}
    targets = [f"out {ODD}/model.pap", f"out {ODD}/model.pap.verify.json"]
    snakemake(work, *targets, verify_memory="1kB", **settings)
    assert assert_published(work / targets[0]) == native_sha256("f16")
    made = {path.name for path in work.iterdir()}
    assert made == {".snakemake", source.name, f"out {ODD}", f"[{ODD}]"}
    assert "Nothing to be" in snakemake(work, *targets, verify_memory="1kB", **settings).text


@pytest.mark.parametrize("output_dir", [".", "../beside", "ABSOLUTE"])
def test_output_dir_may_be_anywhere(tmp_path, output_dir):
    work = tmp_path / "work"
    copy_of(NATIVE, work / "1e3")  # which Snakemake would read as a number
    output_dir = output_dir.replace("ABSOLUTE", str(tmp_path / "absolute"))
    snakemake(work, source="1e3", output_dir=output_dir)
    assert assert_published(work / output_dir / "model.pap") == native_sha256("f16")


def test_the_example_builds_offline_without_settings(tmp_path):
    line = [sys.executable, "-m", "snakemake", "-s", ROOT / "Snakefile", "-j8", PAP]
    run(line, cwd=tmp_path, env={"HF_HUB_OFFLINE": "1"})
    assert_published(tmp_path / PAP)


def test_reproduce_says_whether_the_bytes_are_the_same(tmp_path):
    source = copy_of(NATIVE, tmp_path / "source")
    provenance = f"{build(tmp_path, 'model.pap', source=source, dtype='q8')}.provenance.json"
    unnamed = weightmill(tmp_path, "reproduce", provenance, check=False)
    assert unnamed.returncode == 2 and "--source PATH" in unnamed.text
    same = weightmill(tmp_path, "reproduce", provenance, "--source", "source")
    assert f"Same bytes: model.pap has sha256 {native_sha256('q8')}" in same.text
    name = edit_tensor(source / "model.safetensors")
    other = weightmill(tmp_path, "reproduce", provenance, "--source", "source", check=False)
    assert other.returncode == 1 and f"source tensors changed: {name}\n" in other.text


def test_reproduce_takes_accepted_losses_and_the_users_own_text(tmp_path):
    source = copy_of(LLAMA, tmp_path / "source")
    (source / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 2}')
    (template := tmp_path / "chat.jinja").write_text("{{ messages[0].content }} {# é: #}")
    settings = {"accept": "adapter,task", "chat_template": template, "model_name": "1e3 'é' #"}
    path = Path(f"{build(tmp_path, 'model.gguf', source=source, **settings)}.provenance.json")
    recorded = json.loads(path.read_bytes())
    assert recorded["settings"].pop("accept") == ["adapter"]
    line = ["reproduce", path, "--source", source]
    assert "--chat-template PATH" in weightmill(tmp_path, *line, check=False).text
    assert "Same bytes" in weightmill(tmp_path, *line, "--chat-template", template).text
    path.write_text(json.dumps(recorded))  # as 0.2.0 wrote it
    assert "Same bytes" in weightmill(tmp_path, *line, "--chat-template", template).text


def test_provenance_of_version_1_reproduces(tmp_path):
    provenance = STORED / "version-1.provenance.json"
    result = weightmill(tmp_path, "reproduce", provenance, "--source", NATIVE)
    assert f"Same bytes: model.pap has sha256 {native_sha256('q8')}" in result.text
    assert "source tensors" not in result.text


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"provenance_version": 99}, "Upgrade weightmill"),
        ({"target": "../../x"}, "not a target"),
        ({"inputs": {"source": []}}, "is damaged"),
    ],
)
def test_a_bad_provenance_file_is_refused(tmp_path, change, message):
    content = json.loads((STORED / "version-1.provenance.json").read_bytes()) | change
    (tmp_path / "p.json").write_text(json.dumps(content))
    result = weightmill(tmp_path, "reproduce", "p.json", check=False)
    assert result.returncode == 2 and message in result.text and "Traceback" not in result.text
