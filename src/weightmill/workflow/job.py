"""One job's process: its arguments, its log, and how it ends."""

import atexit
import gc
import importlib
import signal
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any, TextIO

from weightmill import events
from weightmill.errors import WeightmillError, explain
from weightmill.workflow.build import Build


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


def main(state: str, function: str, output: str, threads: str, log: str) -> int:
    """Call a function of this package, such as `link.link_output`, on the build in `state`."""
    build, terminal = Build(Path(state)), sys.stderr
    module, _, name = function.partition(".")
    if name == "plan":
        gc.disable()  # A layout is many small objects and no garbage. Collecting takes a third.
    try:
        with open(log, "w", buffering=1, encoding="utf-8", errors="backslashreplace") as file:
            sys.stderr = _Tee(terminal, file)
            try:
                job = getattr(importlib.import_module(f"weightmill.workflow.{module}"), name)
                signal.signal(signal.SIGINT, signal.default_int_handler)
                job(build, Path(output), int(threads))
            except (WeightmillError, OSError):
                raise
            except Exception as error:
                import traceback

                traceback.print_exc()
                message = f"This is a bug in weightmill: {error!r}. See {log}."
                raise WeightmillError(message) from None
            finally:
                sys.stderr = terminal
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except (WeightmillError, OSError) as error:
        _report(build, explain(error), output, log)
        return 1
    finally:
        atexit._run_exitfuncs()  # They remove temporary folders, and the caller skips them.
        sys.stdout.flush()
        sys.stderr.flush()
    return 0


def _report(build: Build, message: str, shown: str, log: str) -> None:
    """Whoever reads the events prints the message when the run ends, below Snakemake's lines."""
    with suppress(WeightmillError):  # The summary has no request.
        shown = build.request.shown
    with suppress(OSError), open(log, "a", encoding="utf-8", errors="backslashreplace") as file:
        file.write(f"error: {message}\n")
    if not events.post("error", message, output=shown):
        print(f"error: {shown}: {message}", file=sys.stderr)
