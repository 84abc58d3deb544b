"""One job's process: its arguments, its log, and how it ends."""

import os
import signal
import sys
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from weightmill import events
from weightmill.errors import WeightmillError, explain
from weightmill.workflow import orders
from weightmill.workflow.build import Build


@dataclass(frozen=True)
class Job:
    build: Build
    output: Path  # the first that its rule names
    threads: int


class _Tee:
    """The user sees warnings and progress as they come, and the log keeps them."""

    def __init__(self, terminal: TextIO, log: TextIO) -> None:
        self.terminal, self.log = terminal, log
        self.warnings: set[str] = set()

    def write(self, text: str) -> int:
        if text in self.warnings:
            return len(text)
        if text.startswith("warning: "):
            self.warnings.add(text)
            events.post("warning", text.rstrip())
        self.log.write(text)
        return self.terminal.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.terminal, name)


def run(step: Callable[[Job], object], alone: bool | None = True) -> None:
    """The arguments are the build's state folder, the log, the threads and the output.

    `alone` says whether the job holds the build's lock by itself. With None it takes none.
    """
    signal.signal(signal.SIGINT, lambda number, _: sys.exit(128 + number))  # with no traceback
    state, log, threads, output = sys.argv[1:]
    job = Job(Build(Path(state)), Path(output), int(threads))
    terminal = sys.stderr
    try:
        with (
            open(log, "w", buffering=1, encoding="utf-8", errors="backslashreplace") as file,
            nullcontext() if alone is None else job.build.locked(alone),
        ):
            sys.stderr = _Tee(terminal, file)
            orders.accept(job.build.state)
            try:
                step(job)
            except (WeightmillError, OSError):
                raise
            except Exception as error:
                import traceback

                traceback.print_exc()
                raise WeightmillError(
                    f"This is a bug in weightmill: {error!r}. See {log}."
                ) from None
            finally:
                sys.stderr = terminal
    except (WeightmillError, OSError) as error:
        _fail(job, explain(error), log)
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)  # All is written, and taking the interpreter apart costs a fifth of its start.


def _fail(job: Job, message: str, log: str) -> None:
    """Whoever reads the events prints the message when the run ends, below Snakemake's lines."""
    shown = str(job.output)
    with suppress(OSError), open(log, "a", encoding="utf-8", errors="backslashreplace") as file:
        shown = job.build.request.shown
        file.write(f"error: {message}\n")
    if not events.post("error", message, output=shown):
        print(f"error: {shown}: {message}", file=sys.stderr, flush=True)
    sys.exit(1)
