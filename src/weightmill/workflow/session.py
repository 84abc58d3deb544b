"""The two ends of a run: its settings, and what its user reads of it."""

import atexit
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, get_args

from weightmill import events
from weightmill.configuration.files import read_config, section
from weightmill.configuration.models import Models, overlay, settings_of_run
from weightmill.configuration.values import CONFIG
from weightmill.errors import WeightmillError, explain
from weightmill.measuring import Rule
from weightmill.targets import ENCODING_RULES
from weightmill.workflow import locks, worker
from weightmill.workflow.publish import settle
from weightmill.workflow.run import Host, Run
from weightmill.workflow.sheet import Sheet
from weightmill.workflow_files import STATE

DRAWINGS = {"--dag", "--rulegraph", "--filegraph", "--d3dag"}
LATER_RULES = (*get_args(Rule), "assemble_files", "link_output")


@contextmanager
def refusing() -> Iterator[None]:
    """Snakemake would show an exception from the Snakefile with its traceback."""
    try:
        yield
    except (WeightmillError, OSError) as error:
        events.post("error", explain(error))
        sys.exit(f"error: {explain(error)}")


def open_run(
    config: Mapping[str, Any],
    host: Callable[[], Host],
    arguments: Sequence[str] | None,
    configfiles: Iterable[str | Path],
    is_job: bool,
    is_dry: bool,
) -> Run:
    """`arguments` are None when the command line, like the config file, is another workflow's."""
    if arguments is None:
        try:
            models = Models(overlay(read_config(CONFIG, section_only=True), section(config)))
        except WeightmillError as error:
            hint = "\nIn a config that you share with weightmill, give it a weightmill: section."
            raise WeightmillError(f"{error}{hint * ('not a setting' in str(error))}") from None
    else:
        models = Models({} if is_job else settings_of_run(config, arguments, configfiles))
    if arguments is not None and not is_job:
        STATE.mkdir(parents=True, exist_ok=True)
        _listen()
        if not is_dry:
            worker.serve_this_process(lambda: worker.start_early(arguments))
            locks.lock_working_folder()
    run = Run(models, "(?:.*/)?" if arguments is not None else _own_folders(models), host)
    run.shows_dag = not DRAWINGS.isdisjoint(arguments or ())
    if not is_job:
        _remove_dead_links(models.output_dir)
        atexit.register(_settle, run, os.getpid())
    return run


def check_flags(until: Sequence[str], touches: bool) -> None:
    """Refuse what Snakemake would get wrong, since the steps are known only after the plan."""
    if touches:
        raise WeightmillError(
            "weightmill goes by content, so --touch has nothing to do. Run without it: nothing is "
            "encoded again for a touched file."
        )
    for rule in until:
        name = f"{rule}.sha256" if rule in ENCODING_RULES else "plan.json"
        remedy = (
            "a path that output/<target>.steps/plan.json lists"
            if rule in LATER_RULES
            else f"output/<target>.steps/{name}"
        )
        raise WeightmillError(f"--until cannot stop at {rule}. In its place, build {remedy}.")


def close_run(run: Run, sheets: Iterable[Sheet], succeeded: bool) -> None:
    """For a run whose Snakefile is ours. One that said it would build, and did not, fails."""
    path = Path(os.environ[events.VARIABLE])
    unpublished = _settle(run, os.getpid()) if succeeded else []
    for shown in unpublished:
        message = "It is out of date, and Snakemake ran no job to publish it."
        events.post("error", message, output=shown)
    for sheet in () if succeeded else sheets:
        sheet.summarize_failure(events.read(path)[0])
    if path.name == f"events-{os.getpid()}":
        found = events.read(path)[0]
        results = [event["text"] for event in found if event["kind"] == "result"]
        print("", *results, *events.error_lines(found), "", sep="\n", file=sys.stderr, flush=True)
    # No setting turns off the scheduler's rate limiter, whose timers would delay the exit.
    for thread in threading.enumerate():
        if isinstance(thread, threading.Timer):
            thread.cancel()
    if unpublished:
        sys.exit(1)


@cache  # A workflow that imports ours has no `onsuccess` for it.
def _settle(run: Run, process: int) -> list[str]:
    """Returns the targets that the run said it would build, and did not."""
    unpublished = []
    for status in run.statuses.values() if process == os.getpid() else ():
        with suppress(OSError):
            host = run.host()
            if host.executes and not settle(status.build, not host.is_imported) and status.is_built:
                unpublished.append(status.build.request.shown)
    return unpublished


def _listen() -> None:
    """Have the jobs' results and errors gathered, unless the weightmill command does so."""
    if events.VARIABLE not in os.environ:
        path = (STATE / f"events-{os.getpid()}").absolute()
        path.write_text("\n")  # which also finds a full disk
        atexit.register(path.unlink, missing_ok=True)
        os.environ[events.VARIABLE] = str(path)


def _remove_dead_links(outputs: Path) -> None:
    """Those to blobs that have left the cache. Snakemake takes one for a file, and then fails."""
    for pattern in ("*.steps/*-*", "*/*.steps/*-*"):
        for path in outputs.glob(pattern):
            if not path.exists():
                with suppress(OSError):
                    path.unlink()


def _own_folders(models: Models) -> str:
    """An imported workflow matches its own folders alone, so that others may stand beside it."""
    homes = {models.main.folder, os.path.join(models.output_dir, "")}
    rows = []
    with suppress(WeightmillError):
        rows = [Path(row.folder).name for row in models.rows] if models.sheet.exists() else []
    inner = "|".join(f"{_escaped(row)}/" for row in rows)
    return f"(?:{'|'.join(map(_escaped, sorted(homes)))})(?:{inner}|)"


def _escaped(text: str) -> str:
    """As a regular expression in which Snakemake finds no brace and no path variable."""
    return "".join(
        char if char.isalnum() or char == "/" else f"\\U{ord(char):08x}" for char in text
    )
