"""Running the workflow in a process of its own, for `weightmill build` and `weightmill.build`."""

import os
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from weightmill import events
from weightmill.targets import SUMMARY, TARGETS
from weightmill.workflow import worker
from weightmill.workflow_files import SNAKEFILE, STATE, WORKFLOW

SECONDS_BETWEEN_LOOKS = 0.1
MOST_LOG_LINES = 8
NAMES_CORES = re.compile(r"-[a-zA-Z]*[jc]\w*|--(jobs|cores|profile|workflow-profile)(=.*)?")
GO_ON = "Run it again to go on: finished parts are kept."
FAILURE = re.compile(r"Exception|Error|error: ")


@dataclass(frozen=True)
class Outcome:
    status: int
    errors: list[str]  # whole lines
    log: str  # Snakemake's, unless it was shown


def snakemake_command(arguments: Sequence[str]) -> list[str]:
    words = list(arguments)
    for index, word in enumerate(words[1:], 1):
        # `--profile slurm` names the shipped profile, unless there is such a folder here.
        shipped = WORKFLOW / "profiles" / word.removeprefix("profiles/")
        is_profile = words[index - 1] in ("--profile", "--workflow-profile")
        if is_profile and shipped.is_dir() and not os.path.exists(word):
            words[index] = str(shipped)
    has_cores = any(map(NAMES_CORES.fullmatch, words)) or "SNAKEMAKE_PROFILE" in os.environ
    python = [sys.executable, "-P", str(WORKFLOW / "scripts" / "start.py")]
    return [*python, f"--snakefile={SNAKEFILE}", *([] if has_cores else ["--cores=all"]), *words]


def launch(
    arguments: Sequence[str],
    show: Callable[[list[events.Event]], None],
    folder: Path = Path(),
    hides_log: bool = True,
    hides_output: bool = True,
) -> Outcome:
    """`show` gets the new events several times a second. `folder` is Snakemake's working folder."""
    # Not in the system's temporary folder, which a cluster's nodes do not share.
    (folder / STATE).mkdir(parents=True, exist_ok=True)
    with (
        tempfile.NamedTemporaryFile(prefix="events-", dir=folder / STATE, buffering=0) as posted,
        tempfile.TemporaryFile() as log,
        ExitStack() as stack,
    ):
        posted.write(b"\n")  # which finds a full disk
        variables = {events.VARIABLE: os.path.abspath(posted.name)}
        # Any other flag may mean a dry run, a cluster or fewer cores.
        flags = {word for word in arguments if word.startswith("-")} - {"--config", "-C"}
        is_plain = not flags and "SNAKEMAKE_PROFILE" not in os.environ
        if started := worker.start_early(arguments, folder, may_hash=is_plain):
            stack.callback(started.stop)
            variables[worker.VARIABLE] = started.address
        process = subprocess.Popen(
            snakemake_command(arguments),
            stdout=log if hides_log and hides_output else None,
            stderr=log if hides_log else None,
            env=os.environ | variables,
        )
        try:
            found = _follow(process, Path(posted.name), show)
        except BaseException:
            process.send_signal(signal.SIGINT)
            process.wait()
            raise
        log.seek(0)
        text = log.read().decode(errors="replace")
    errors = events.error_lines(found)
    if process.returncode < 0:
        name = signal.Signals(-process.returncode).name
        errors.append(f"error: Snakemake was killed ({name}). {GO_ON}")
        return Outcome(128 - process.returncode, errors, text)
    if process.returncode and not errors and hides_log:
        errors = [_failure(text, process.returncode)]
    return Outcome(process.returncode, errors, text)


def _follow(
    process: "subprocess.Popen[bytes]", path: Path, show: Callable[[list[events.Event]], None]
) -> list[events.Event]:
    from threading import Thread

    # `wait` with a timeout polls, which would add its interval to every run.
    waiting = Thread(target=process.wait, daemon=True)
    waiting.start()
    found, position, is_running = [], 0, True
    while is_running:
        waiting.join(SECONDS_BETWEEN_LOOKS)
        is_running = waiting.is_alive()
        new, position = events.read(path, position)
        found += [event for event in new if event["kind"] == "error"]
        show(new)
    return found


def _failure(log: str, status: int) -> str:
    """What went wrong, where no job of ours could say it."""
    if missing := re.search(
        r"No rule to produce (.*?)( \(if you use input functions.*)?$", log, re.M
    ):
        return f"error: {unknown_target(missing[1])}"
    if "Target rules may not contain wildcards" in log:
        return "error: A rule is run for a target. Name output/<target>.steps/<rule>.sha256."
    if full := re.search(r"No space left on device|Disk quota exceeded", log):
        return f"error: {full[0]} ({os.getcwd()}). Make room and run again."
    if own := re.findall(r"^(?:\S*: )?error: (.*)", log, re.M):
        return f"error: {own[-1]}"
    if (rule := re.search(r"^Error in rule (\w+):", log, re.M)) and "Traceback" not in log:
        return f"error: A job of {rule[1]} was killed, perhaps for want of memory. {GO_ON}"
    lines = log.strip().splitlines()
    start = next((n for n, line in enumerate(lines) if FAILURE.search(line)), -MOST_LOG_LINES)
    said = "\n".join(line[:200] for line in lines[start:][:MOST_LOG_LINES])
    return f"error: Snakemake ended with status {status}. -v shows its whole log.\n{said}"


def unknown_target(path: str) -> str:
    import difflib

    folder, name = os.path.split(path.rstrip("/"))
    names = [*TARGETS, *(f"{target}.verify.json" for target in TARGETS), SUMMARY]
    known = [os.path.join(folder or "output", each) for each in names]
    if folder.endswith(".steps"):
        from weightmill.targets import ENCODING_RULES

        names = ["plan.json", *(f"{rule}.sha256" for rule in ENCODING_RULES)]
        known = [os.path.join(folder, each) for each in names]
    paths = dict(zip(names, known, strict=True)) | ({} if folder else {"sheet": "sheet"})
    nearest = difflib.get_close_matches(name.lower(), paths, n=1, cutoff=0.5)
    if nearest and paths[nearest[0]] != path:
        return f"{path} is not a target. Did you mean {paths[nearest[0]]}?"
    return f"{path} is not a target. The targets are output/ and one of {', '.join(TARGETS)}."
