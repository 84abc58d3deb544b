"""What `weightmill build` prints."""

import os
import pty
import shlex
import signal
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest
from projects import (
    NATIVE,
    PAP,
    assert_published,
    copy_of,
    edit_tensor,
    native_sha256,
    with_own_mounts,
)
from support import snakemake, weightmill

from weightmill.cli import display
from weightmill.cli.launch import unknown_target
from weightmill.cli.main import main

BUILD = [sys.executable, "-m", "weightmill", "build"]


def test_a_build_says_why_in_a_few_lines(tmp_path):
    def lines(*words, dtype="f16"):
        settings = ["--config", "source=source", f"dtype={dtype}"]
        return weightmill(tmp_path, "build", PAP, *words, *settings).text.splitlines()

    copy_of(NATIVE, tmp_path / "source")
    assert lines("-n") == [f"{PAP}: would be built (first build)"]
    assert not (tmp_path / "output").exists()
    first, last = lines()
    assert native_sha256("f16") in last and "first build" in first
    assert lines() == [f"{PAP}: up to date, sha256 {native_sha256('f16')}"]
    edit_tensor(tmp_path / "source/model.safetensors")
    assert lines("-n", dtype="q8") == [
        f"{PAP}: would be built (dtype f16 → q8; the source changed)"
    ]
    verbose = lines("-v")
    assert "localrule publish_file:" in verbose and "parts reused" in verbose[-1]
    assert f"Provided cores: {len(os.sched_getaffinity(0))}" in "\n".join(verbose)


@pytest.mark.parametrize("flags", [[], ["-v"]])
def test_an_error_is_the_last_thing_printed_and_once(tmp_path, flags):
    targets = [PAP, "output/model.gguf", "-k", *flags]
    result = weightmill(tmp_path, "build", *targets, "--config", "source=./nowhere", check=False)
    assert result.returncode == 1 and result.text.count("error: ") == 1
    assert result.text.splitlines()[-1].startswith("error: output/model.")


def test_flags_that_cannot_work_say_what_to_use(tmp_path):
    def said(*words):
        result = weightmill(tmp_path, "build", PAP, *words, check=False)
        return result.returncode, result.text

    status, text = said("--until", "serialize_weights")
    assert status == 1 and text.count("\n") == 1 and ".steps/serialize_weights.sha256" in text
    status, text = said("--touch")
    assert status == 1 and text.count("\n") == 1 and "Run without it" in text
    status, text = said("--dag")
    assert status == 0 and "digraph" in text and f"build {PAP}.steps/plan.json first" in text
    weightmill(tmp_path, "build", f"{PAP}.steps/plan.json")
    assert 'label = "serialize_weights' in said("--dag")[1]
    status, text = said("--omit-from", "publish_file")
    assert status == 1 and "ran no job to publish it" in text


def test_the_help_gives_each_settings_meaning(capsys):
    assert main(["build", "--help"]) == 0
    assert "keep_source         whether a hub source" in capsys.readouterr().out


def test_a_mistyped_target_gets_a_suggestion(tmp_path):
    result = weightmill(tmp_path, "build", "output/model.guff", check=False)
    assert result.text == (
        "error: output/model.guff is not a target. Did you mean output/model.gguf?\n"
    )
    for typed, meant in {
        "shet": "sheet",
        "output/row/BF16": "output/row/bf16",
        "output/model.pap.verify": "output/model.pap.verify.json",
        "output/bf16.steps/plan": "output/bf16.steps/plan.json",
    }.items():
        assert unknown_target(typed).endswith(f"Did you mean {meant}?")
    assert "The targets are" in unknown_target("output/zzz")


@pytest.mark.parametrize(
    "typed",
    [
        "--config source='my model' output/model.pap",
        "output/model.pap --source 'my model'",
        "--source='my model' output/model.pap",
        "output/model.pap source='my model'",
    ],
)
def test_a_wrong_form_gets_the_right_one_in_one_line(capsys, typed):
    assert main(["build", *shlex.split(typed)]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert line.endswith(": weightmill build output/model.pap --config 'source=my model'")


def test_a_terminal_gets_a_bar_that_is_gone_at_the_end(tmp_path):
    ours, theirs = pty.openpty()
    process = subprocess.Popen([*BUILD, "-j1"], cwd=tmp_path, stdout=theirs, stderr=theirs)
    os.close(theirs)
    shown = b""
    with suppress(OSError):  # which is how a terminal ends
        while chunk := os.read(ours, 4096):
            shown += chunk
    assert process.wait() == 0
    assert b"encoding [" in shown and b"kB of " in shown and b" left" in shown
    kept = [line.rstrip("\r").rpartition("\r")[2] for line in shown.decode().split("\n")]
    assert len(kept) <= 5 and not any(" left" in line for line in kept)


def test_many_warnings_and_escape_codes_do_not_take_the_terminal(capsys):
    shown = display.Display(has_bar=False)
    shown.show([{"kind": "warning", "text": f"warning: \x1b[2J {n // 2}"} for n in range(60)])
    shown.close()
    lines = capsys.readouterr().err.splitlines()
    assert len(lines) == display.MOST_WARNINGS + 1 and "\x1b" not in "".join(lines)
    assert lines[-1].startswith(f"{30 - display.MOST_WARNINGS} more warnings")


@pytest.mark.parametrize("is_killed", [False, True])
def test_ctrl_c_or_a_kill_is_one_line_and_a_plain_run_goes_on(tmp_path, is_killed):
    line = [*BUILD, "-j1", "--config", f"source={NATIVE}"]
    with subprocess.Popen(
        line,
        cwd=tmp_path,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        while not list(tmp_path.glob(".weightmill/parts/*.json")):
            assert process.poll() is None
        if is_killed:
            children = psutil.Process(process.pid).children()
            next(each for each in children if "start.py" in str(each.cmdline())).kill()
        else:
            os.killpg(process.pid, signal.SIGINT)
        said = process.stderr.read().splitlines()
    status, word = (137, "was killed (SIGKILL)") if is_killed else (130, "interrupted")
    assert process.returncode == status and len(said) == 2 and word in said[1]
    snakemake(tmp_path, PAP, source=NATIVE)
    assert assert_published(tmp_path / PAP) == native_sha256("f16")


@pytest.mark.parametrize("size", ["4k", "40k"])
def test_a_full_working_folder_is_one_line(tmp_path, size):
    script = f"mount -t tmpfs -o size={size} tmpfs {tmp_path} && cd {tmp_path}"
    result = with_own_mounts(script, [*BUILD, "--config", f"source={NATIVE}"])
    last = result.text.splitlines()[-1]
    assert result.returncode != 0 and result.text.count("error") == 1 and "Make room" in last
    assert len(result.text.splitlines()) <= 2


def test_a_script_tag_in_the_output_folder_stays_text_in_the_report(tmp_path):
    folder = "a</script><img src=x onerror=alert(1)>"
    snakemake(tmp_path, source=NATIVE, output_dir=folder)
    snakemake(tmp_path, "--report", "report.html")
    page = (tmp_path / "report.html").read_text()
    assert "summary.html" in page and "<img src=x" not in page
