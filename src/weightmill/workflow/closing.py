"""The two ends of a run whose Snakefile is ours: its user reads what came of it."""

import atexit
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from weightmill import events
from weightmill.errors import WeightmillError, explain
from weightmill.workflow.run import Run
from weightmill.workflow_files import STATE


@contextmanager
def refusing() -> Iterator[None]:
    """Snakemake would show an exception from the Snakefile with its traceback."""
    try:
        yield
    except (WeightmillError, OSError) as error:
        events.post("error", explain(error))
        sys.exit(f"error: {explain(error)}")


def listen() -> None:
    """Have the jobs' results and errors gathered, unless the weightmill command does so."""
    if events.VARIABLE not in os.environ:
        path = (STATE / f"events-{os.getpid()}").absolute()
        path.write_text("\n")  # which also finds a full disk
        atexit.register(path.unlink, missing_ok=True)
        os.environ[events.VARIABLE] = str(path)


def close(run: Run, succeeded: bool) -> None:
    path = Path(os.environ[events.VARIABLE])
    if not succeeded:
        run.summarize_failure(events.read(path)[0])
    if path.name == f"events-{os.getpid()}":
        found = events.read(path)[0]
        results = [event["text"] for event in found if event["kind"] == "result"]
        print("", *results, *events.error_lines(found), "", sep="\n", file=sys.stderr, flush=True)
    # No setting turns off the scheduler's rate limiter, whose timers would delay the exit.
    for thread in threading.enumerate():
        if isinstance(thread, threading.Timer):
            thread.cancel()
