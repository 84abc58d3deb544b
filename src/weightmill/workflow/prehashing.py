"""Hashing a local checkpoint on the cores that would idle while the plan's job lays it out.

No result depends on this. The digests reach the plan through the cache, as an earlier run's would.
"""

import json
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from weightmill.progress import Progress
from weightmill.store.digests import digest_file, remembered
from weightmill.store.signatures import signature
from weightmill.workflow.build import Build
from weightmill.workflow.staleness import LARGEST_HEADER_BYTES

READ_IN_PART = ("merged", "experts", "mmproj.gguf")


@contextmanager
def prehashing(build: Build, threads: int) -> Iterator[None]:
    """In a process, since a thread would wait for the interpreter's lock at every read."""
    reads_all = build.target.has_weights and build.target.name not in READ_IN_PART
    if not (threads > 1 and reads_all and os.path.isdir(build.request.settings.source)):
        yield
        return
    if (child := os.fork()) == 0:
        with suppress(BaseException):  # The plan meets any fault again, and names it.
            _hash(build, threads)
        os._exit(0)
    try:
        yield
    finally:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)


def _hash(build: Build, threads: int) -> None:
    parent, files = os.getppid(), []
    for path in sorted(map(str, Path(build.request.settings.source).glob("model*.safetensors"))):
        if (known := signature(path)) and not remembered(build.cache, path, known):
            files.append((path, known))
    progress = Progress(f"{build.request.shown}: hashing", sum(known[1] for _, known in files))
    for path, known in files:
        with open(path, "rb") as file:
            size = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(min(size, LARGEST_HEADER_BYTES)))
        header.pop("__metadata__", None)
        spans = [entry["data_offsets"] for entry in header.values()]
        extents = [(8 + size + start, end - start) for start, end in spans]
        if os.getppid() == parent:  # which may have been killed
            digest_file(build.cache, path, known, extents, threads, progress)
