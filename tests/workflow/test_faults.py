"""Whatever goes wrong, no wrong or partial file gets a target's name, and a plain run mends it."""

import os
import random
import resource
import shlex
import shutil
import signal
import subprocess
import time
from contextlib import suppress

import pytest
from projects import (
    FP8,
    NATIVE,
    PAP,
    assert_published,
    cached_parts,
    copy_of,
    edit_tensor,
    native_sha256,
    parts,
    refusal,
    with_own_mounts,
)
from support import build, command, make_step, plan, run, sha256, snakemake, start

from weightmill.errors import WeightmillError
from weightmill.workflow.build import Build
from weightmill.workflow.link import link_output

KILLS = 50


def background(line):
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    return subprocess.Popen(line, start_new_session=True, stdin=subprocess.DEVNULL, **quiet)


def test_a_failed_rebuild_keeps_the_last_good_output(tmp_path):
    source = copy_of(NATIVE, tmp_path / "source")
    snakemake(tmp_path, PAP, source=source)
    with open(source / "model.safetensors", "r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(b"\xff" * 4)
    assert "holds NaN or infinity" in refusal(snakemake(tmp_path, PAP, check=False, source=source))
    assert assert_published(tmp_path / PAP) == native_sha256("f16")
    message = refusal(snakemake(tmp_path, PAP, "-F", check=False, source="./nowhere"))
    assert "nowhere" in message
    assert assert_published(tmp_path / PAP) == native_sha256("f16")


def test_a_target_is_refused_as_its_own_input(tmp_path):
    snakemake(tmp_path, PAP, source=NATIVE, dtype="f32")
    message = refusal(snakemake(tmp_path, PAP, check=False, source=PAP, dtype="q8"))
    assert "lies inside, the target output/model.pap" in message
    assert assert_published(tmp_path / PAP) == native_sha256("f32")


@pytest.mark.parametrize(
    ("arguments", "settings", "message"),
    [
        ([PAP], {"dtpye": "q8"}, "dtpye is not a setting. Did you mean dtype?"),
        ([PAP], {"dtype": "q4_0"}, "model.pap cannot hold dtype=q4_0"),
        (["output/ggml-model.bin"], {}, "This source can give: model.pap"),
        (["elsewhere/model.pap"], {}, "add --config output_dir=elsewhere"),
    ],
)
def test_a_bad_request_is_one_plain_message(tmp_path, arguments, settings, message):
    result = snakemake(tmp_path, *arguments, check=False, **settings)
    assert message in refusal(result) and not parts(result)


def test_a_row_and_a_target_of_one_name_are_not_built_in_one_run(tmp_path):
    (tmp_path / "config").mkdir()
    (tmp_path / "config/models.tsv").write_text("name\nbf16\n")
    result = snakemake(tmp_path, "output/bf16", "output/bf16/model.pap", check=False)
    assert "Rename the row" in refusal(result)


def test_a_long_sheet_is_planned_in_one_job_and_each_failure_has_its_cause(tmp_path):
    (tmp_path / "config").mkdir()
    rows = [f"{number}\t{NATIVE}\t{('f16', 'q8')[number % 2]}\t" for number in range(8)]
    rows += ["gone\t./nowhere\t\tbf16", "later\toutput/gone/bf16\t\t"]
    (tmp_path / "config/models.tsv").write_text("\n".join(["name\tsource\tdtype\ttargets", *rows]))
    result = snakemake(tmp_path, "sheet", "-k", check=False, verify=False)
    assert result.jobs == {"plan_sheet": 1, "plan": 1, "link_output": 8, "publish_file": 8}
    for number in range(8):
        expected = native_sha256(("f16", "q8")[number % 2])
        assert assert_published(tmp_path / f"output/{number}/model.pap") == expected
    gone, later = (tmp_path / "output/summary.tsv").read_text().splitlines()[-2:]
    assert "nowhere" in gone and "Its source was not built: " in later and "nowhere" in later


def test_two_runs_at_once_take_turns(tmp_path):
    runs = [background(command(tmp_path, PAP, source=NATIVE)) for _ in range(2)]
    assert [each.wait() for each in runs] == [0, 0]
    assert assert_published(tmp_path / PAP) == native_sha256("f16")
    logs = [path.read_text() for path in (tmp_path / ".snakemake" / "log").iterdir()]
    assert sorted("Nothing to be done" in log for log in logs) == [False, True]


def test_two_projects_share_a_cache_and_an_output_folder_at_once(tmp_path):
    settings = {"source": NATIVE, "cache_dir": tmp_path / "cache", "output_dir": tmp_path / "out"}
    runs = [background(command(tmp_path / name, **settings)) for name in ("one", "other")]
    assert [each.wait() for each in runs] == [0, 0]
    assert assert_published(tmp_path / "out" / "model.pap") == native_sha256("f16")


def test_a_killed_run_keeps_its_finished_parts(tmp_path):
    process = background(command(tmp_path, PAP, "-j1", source=NATIVE))
    while len(list(tmp_path.glob(".weightmill/parts/*.json"))) < 2:
        assert process.poll() is None
        time.sleep(0.005)
    os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    kept = len(list(tmp_path.glob(".weightmill/parts/*.json")))
    assert f", {kept} of " in snakemake(tmp_path, PAP, source=NATIVE).text
    assert assert_published(tmp_path / PAP) == native_sha256("f16")


@pytest.mark.slow
def test_kills_at_random_moments(tmp_path):
    """Half the kills take the jobs too. The others leave them running, as orphans."""
    (tmp_path / "config").mkdir()
    sources = [copy_of(FP8, tmp_path / "one"), copy_of(FP8, tmp_path / "other")]
    edit_tensor(sorted(sources[1].glob("*.safetensors"))[0], layer=0)
    folders = [assert_published(build(tmp_path / "x", "bf16", source=s)) for s in sources]
    files = [native_sha256("f16"), native_sha256("q8")]
    file, folder = tmp_path / "output/file/model.pap", tmp_path / "output/folder/bf16"
    line = command(tmp_path, file, folder)

    def ask_for(turn):
        rows = f"file\t{NATIVE}\t{('f16', 'q8')[turn]}\nfolder\t{sources[turn]}\t\n"
        (tmp_path / "config" / "models.tsv").write_text(f"name\tsource\tdtype\n{rows}")

    def finish_plainly(turn):
        began = time.monotonic()
        run(line)
        assert (assert_published(file), assert_published(folder)) == (files[turn], folders[turn])
        return time.monotonic() - began

    ask_for(1)
    seconds = finish_plainly(1)
    chance, kills, turn = random.Random(0), 0, 0
    while kills < KILLS:
        if chance.random() < 0.5:
            shutil.rmtree(tmp_path / ".weightmill", ignore_errors=True)
        turn = 1 - turn
        ask_for(turn)
        process = background(line)
        try:
            process.wait(chance.uniform(0.25, 1) * seconds)
            seconds *= 0.9
        except subprocess.TimeoutExpired:
            with suppress(ProcessLookupError):
                chance.choice([os.kill, os.killpg])(process.pid, signal.SIGKILL)
            process.wait()
            kills += 1
        # Snakemake removes an output just before the job that renames its successor into place.
        with suppress(FileNotFoundError):
            assert sha256(file) in files
        with suppress(FileNotFoundError):
            assert sha256(folder / "SHA256SUMS") in folders
        if kills % 10 == 0:
            seconds = max(seconds, finish_plainly(turn))


def test_a_run_waits_for_a_job_that_outlived_its_own(tmp_path):
    snakemake(tmp_path, PAP, source=NATIVE, dtype="q8")
    (state,) = tmp_path.glob(".snakemake/weightmill/*/model.pap")
    with Build(state).locked(alone=False):
        process = background(command(tmp_path, PAP, source=NATIVE))
        while (tmp_path / f"{PAP}.steps/plan.json").exists():  # until the plan's job starts
            assert process.poll() is None
            time.sleep(0.01)
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(2)
        assert not (tmp_path / f"{PAP}.steps/plan.json").exists()
    assert process.wait() == 0
    assert assert_published(tmp_path / PAP) == native_sha256("f16")


@pytest.mark.parametrize("moment", ["before encoding", "before the link"])
def test_a_source_that_changes_during_the_build(tmp_path, moment):
    source = copy_of(NATIVE, tmp_path / "source")
    job = start(tmp_path, "model.pap", source=source)
    planned = plan(job)
    steps = {
        "before encoding": lambda: [make_step(job, part["name"]) for part in planned],
        "before the link": lambda: link_output(job, job.steps / "linked", 1),
    }
    with pytest.raises(WeightmillError, match="changed during the build"):
        for name, step in steps.items():
            if name == moment:
                edit_tensor(source / "model.safetensors")
            step()
    assert not job.output.exists()
    edit_tensor(source / "model.safetensors")  # back: no part of the other bytes may be cached
    assert sha256(build(tmp_path, "model.pap", source=source)) == native_sha256("f16")


def test_a_disk_that_fills_during_the_link(tmp_path):
    snakemake(tmp_path, PAP, source=NATIVE, dtype="q8")
    size = (NATIVE / "model.safetensors").stat().st_size * 3 // 4  # above any part, below the file
    result = run(
        command(tmp_path, PAP, source=NATIVE, dtype="f32"),
        check=False,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size)),
    )
    assert "Make room and run again" in refusal(result)
    assert assert_published(tmp_path / PAP) == native_sha256("q8")
    assert not parts(snakemake(tmp_path, PAP, source=NATIVE, dtype="f32"))
    assert assert_published(tmp_path / PAP) == native_sha256("f32")
    assert not list((tmp_path / "output").rglob(".*"))


@pytest.mark.parametrize("folder", ["output", ".weightmill"])
def test_too_little_disk_is_refused_before_any_work(tmp_path, folder):
    (tmp_path / folder).mkdir()
    mount = f"mount -t tmpfs -o size=100k tmpfs {shlex.quote(str(tmp_path / folder))}"
    result = with_own_mounts(mount, command(tmp_path, PAP, source=NATIVE))
    message = refusal(result)
    assert "Too little disk" in message and " needed, " in message and " free." in message
    assert not parts(result)


def test_a_read_only_output_folder(tmp_path):
    snakemake(tmp_path, PAP, source=NATIVE)
    output = shlex.quote(str(tmp_path / "output"))
    mount = f"mount --bind {output} {output} && mount -o remount,bind,ro {output}"
    result = with_own_mounts(mount, command(tmp_path, PAP, source=NATIVE, dtype="q8"))
    assert "is read-only" in refusal(result) and not parts(result)
    assert assert_published(tmp_path / PAP) == native_sha256("f16")
    snakemake(tmp_path, PAP, source=NATIVE, dtype="q8")
    assert assert_published(tmp_path / PAP) == native_sha256("q8")


def test_writing_to_an_output_leaves_the_cache_sound(tmp_path):
    output = build(tmp_path, "bf16", source=FP8)
    before = {path: sha256(path) for path in cached_parts(tmp_path / ".weightmill")}
    for shard in output.glob("*.safetensors"):
        shard.write_bytes(b"overwritten in place")
    assert before and {path: sha256(path) for path in before} == before
    assert_published(build(tmp_path, "bf16", source=FP8))
