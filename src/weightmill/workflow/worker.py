"""A process that has imported what jobs need, and forks for each job of a run on one machine.

Imports are most of a small job. No result rests on this: without a worker, a job runs by itself.
"""

import atexit
import fcntl
import gc
import importlib
import json
import os
import select
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from weightmill.store.signatures import signature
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


def start_early(
    words: Sequence[str], folder: Path = Path(), may_hash: bool = False
) -> Worker | None:
    """Start beside Snakemake, if a first build or an edited input shows that there is work."""
    targets = [os.path.basename(word).removesuffix(".verify.json") for word in words]
    manifests = list((folder / STATE).glob("*/*/manifest.json"))
    edited = [path.parent for path in manifests if path.parent.name in targets and _is_edited(path)]
    if manifests and not edited:
        return None
    return start(targets, folder, str(edited[0].absolute()) if edited and may_hash else "")


def _is_edited(manifest: Path) -> bool:
    with suppress(OSError, ValueError, KeyError):
        for path, (_, was) in json.loads(manifest.read_bytes())["inputs"].items():
            if was.startswith("[") and was != str(signature(path)):
                return True
    return False


def start(targets: Iterable[str], folder: Path = Path(), edited: str = "") -> Worker | None:
    """`edited` is the state folder of a target whose source is to be hashed at once."""
    path = STATE / f"worker-{os.getpid()}"
    with suppress(OSError), socket.socket(socket.AF_UNIX) as listener:
        (folder / path).unlink(missing_ok=True)
        listener.bind(str(folder / path))
        (folder / path).chmod(0o600)
        listener.listen(1024)
        script = [sys.executable, str(WORKFLOW / "scripts" / "worker.py")]
        process = subprocess.Popen(
            [*script, str(listener.fileno()), edited, *targets],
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


def serve(descriptor: int, edited: str, targets: list[str]) -> None:
    gc.disable()
    if edited and os.fork() == 0:
        from weightmill.workflow.build import Build
        from weightmill.workflow.resources import MOST_THREADS
        from weightmill.workflow.source import hash_checkpoint

        os.close(descriptor)
        threading.Thread(target=lambda: os._exit(len(os.read(0, 1))), daemon=True).start()
        hash_checkpoint(Build(Path(edited)), min(os.cpu_count() or 1, MOST_THREADS))
        os._exit(0)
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
