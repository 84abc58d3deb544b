"""A process that has imported what jobs need, and forks for each job of a run on one machine.

Imports are most of a small job. No result rests on this: without a worker, a job runs by itself.
"""

import atexit
import fcntl
import gc
import importlib
import os
import select
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from weightmill.workflow_files import STATE, WORKFLOW

VARIABLE = "WEIGHTMILL_WORKER"  # names its socket from the working folder, or is OFF
OFF = "off"
JOBS = ("planning", "drafting", "steps", "link", "publish")
LONGEST_MESSAGE = 1 << 20


@dataclass(frozen=True)
class Worker:
    process: "subprocess.Popen[bytes]"
    address: str
    path: Path

    def stop(self) -> None:
        self.path.unlink(missing_ok=True)
        self.process.terminate()
        self.process.communicate()


def start_if_first(words: Iterable[str], folder: Path = Path()) -> Worker | None:
    """Where nothing has been built there is sure to be work, so it starts beside Snakemake."""
    if any((folder / STATE).glob("*/*/manifest.json")):
        return None
    return start([os.path.basename(word).removesuffix(".verify.json") for word in words], folder)


def start(targets: Iterable[str], folder: Path = Path()) -> Worker | None:
    path = STATE / f"worker-{os.getpid()}"
    with suppress(OSError), socket.socket(socket.AF_UNIX) as listener:
        (folder / path).unlink(missing_ok=True)
        listener.bind(str(folder / path))
        (folder / path).chmod(0o600)
        listener.listen(1024)
        script = [sys.executable, str(WORKFLOW / "scripts" / "worker.py")]
        process = subprocess.Popen(
            [*script, str(listener.fileno()), *targets],
            stdin=subprocess.PIPE,  # which closes when this process ends, however it does
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=[listener.fileno()],
            env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},  # Threads do not survive a fork.
            cwd=folder,
        )
        return Worker(process, str(path), (folder / path).absolute())
    return None


def serve_this_process(begin: Callable[[], Worker | None]) -> None:
    """Unless the weightmill command has started one for it, or its jobs must run elsewhere."""
    owner = os.environ.get(VARIABLE, "-").rpartition("-")[2]
    if owner not in (str(os.getpid()), str(os.getppid()), OFF):
        os.environ.pop(VARIABLE, None)
        if worker := begin():
            atexit.register(worker.stop)
            os.environ[VARIABLE] = worker.address


def serve(descriptor: int, targets: list[str]) -> None:
    gc.disable()
    from weightmill.store.code import TENSOR_CODE, code_digest
    from weightmill.targets import TARGETS

    code_digest(tuple(sorted(TENSOR_CODE)))  # of the code as it is loaded here, whatever follows
    modules = [TARGETS[name].module for name in targets if name in TARGETS]
    for module in (*(f"weightmill.workflow.{name}" for name in JOBS), *modules):
        with suppress(Exception):  # The job meets it again, and names it.
            importlib.import_module(module)
    gc.freeze()
    gc.enable()
    listener = socket.socket(fileno=descriptor)
    signal.signal(signal.SIGCHLD, lambda number, frame: _reap())
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        with listener.accept()[0] as connection:
            if os.fork() == 0:
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                listener.close()
                _run(connection)


def _reap() -> None:
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def _run(connection: socket.socket) -> None:
    """Take the place of the command that has connected, as scripts/job.py describes itself."""
    from weightmill.workflow.job import main

    try:
        for number, descriptor in enumerate(socket.recv_fds(connection, 1, 3)[1]):
            os.dup2(descriptor, number)
        message = b""
        while not message.endswith(b"\0\0") and (more := connection.recv(LONGEST_MESSAGE)):
            message += more
        state, function, output, threads, log, *variables = os.fsdecode(message[:-2]).split("\0")
        os.environ.clear()
        os.environ.update(each.partition("=")[::2] for each in variables)
        # SIGIO ends this process once that command has gone.
        fcntl.fcntl(connection, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(connection, fcntl.F_SETFL, os.O_ASYNC)
        connection.send(bytes([main(state, function, output, threads, log)]))
    finally:
        os._exit(0)
