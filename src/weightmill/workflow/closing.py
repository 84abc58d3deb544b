"""The end of a run: receipts are sealed, and the user reads what came of it."""

import sys
from contextlib import suppress
from pathlib import Path

from weightmill.targets import SUMMARY
from weightmill.workflow.build import Build
from weightmill.workflow.receipts import read_receipt, sealed, write_receipt
from weightmill.workflow.run import Run
from weightmill.workflow.summary import write_summary
from weightmill.workflow.workspace import RUNS

# Small notes go with their run's folder, later. Now each deletion could wait for a busy disk.
LARGEST_KEPT_NOTE_BYTES = 4 << 20
STOPPED = "The run stopped first. --keep-going builds all that can be built."


def close(run: Run, succeeded: bool) -> None:
    builds = [Build(folder) for folder in run.requests]
    lines = []
    for build in builds:
        if published := build.note("published"):
            _seal(build)
            lines.append(published)
        lines += filter(None, [build.note("verified")])
    if run.summary and not run.summary.refusal:
        if not succeeded:
            with suppress(OSError):
                write_summary(run.summary, *_failures(run))
        lines.append(f"{run.models.main.folder}{SUMMARY}: {len(run.summary.lines)} outputs listed")
    # Many jobs may meet one fault, and several targets one bad source.
    failed: dict[str, list[str]] = {}
    for build in builds:
        for message in build.errors():
            failed.setdefault(message, []).append(build.request.shown)
    for folder in (RUNS / run.id).glob(f"*/{SUMMARY}"):
        for message in Build(folder).errors():
            failed.setdefault(message, []).append(SUMMARY)
    lines += [f"error: {', '.join(names)}: {message}" for message, names in failed.items()]
    print("", *lines, "", sep="\n", file=sys.stderr, flush=True)
    if succeeded:
        for note in (RUNS / run.id).glob("*/*/*.pickle"):
            if note.stat().st_size > LARGEST_KEPT_NOTE_BYTES:
                note.unlink()


def _seal(build: Build) -> None:
    if receipt := read_receipt(build.request.receipt):
        with suppress(OSError):  # a full disk: the next run reads the output to be sure of it
            write_receipt(build.request.receipt, sealed(receipt, build.output))


def _failures(run: Run) -> tuple[dict[Path, str], dict[Path, tuple[str, str]]]:
    unbuilt, unverified = {}, {}
    for folder, request in run.requests.items():
        build, output = Build(folder), Path(request.path)
        errors = " ".join(build.errors())
        if run.stale[folder] and not build.note("published"):
            unbuilt[output] = errors or STOPPED
        elif run.inquiries.get(folder) and not build.note("verified"):
            unverified[output] = ("failed", errors) if errors else ("not run", STOPPED)
    return unbuilt, unverified
