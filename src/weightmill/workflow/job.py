"""One job's process: its arguments, its log, and how it ends."""

import json
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from weightmill.errors import WeightmillError, explain
from weightmill.workflow.build import Build


@dataclass(frozen=True)
class Job:
    build: Build
    number: int  # of the part, or of the batch of files
    threads: int


class _Tee:
    """The user sees warnings and progress as they come, and the log keeps them."""

    def __init__(self, terminal: TextIO, log: TextIO) -> None:
        self.terminal, self.log = terminal, log

    def write(self, text: str) -> int:
        self.log.write(text)
        return self.terminal.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.terminal, name)


def run(step: Callable[[Job], object]) -> None:
    """The arguments are the build's folder, the log and the threads, then perhaps a marker.

    The marker is the job's output to Snakemake. It gets what the step returns.
    """
    folder, log, threads, *markers = sys.argv[1:]
    number = Path(log).stem
    job = Job(Build(Path(folder)), int(number) if number.isdigit() else 0, int(threads))
    with open(log, "w", buffering=1, encoding="utf-8", errors="backslashreplace") as file:
        terminal, sys.stderr = sys.stderr, _Tee(sys.stderr, file)
        try:
            found = step(job)
            for marker in markers:
                Path(marker).write_text(json.dumps(found))
        except (WeightmillError, OSError) as error:
            _fail(job.build, explain(error), file)
        except Exception as error:
            import traceback

            traceback.print_exc()
            _fail(job.build, f"This is a bug in weightmill: {error!r}. See {log}.", file)
        finally:
            sys.stderr = terminal
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)  # All is written, and taking the interpreter apart costs a fifth of its start.


def _fail(build: Build, message: str, log: TextIO) -> None:
    """The main process prints the message when the run ends, below Snakemake's own lines."""
    try:
        log.write(f"error: {message}\n")
        build.record_error(message)
    except OSError:
        print(f"error: {message}", file=sys.__stderr__, flush=True)
    sys.exit(1)
