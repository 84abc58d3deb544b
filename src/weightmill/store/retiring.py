"""Making a large file cheap to replace. No result depends on it."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

SMALLEST_BYTES = 64 << 20
CACHESTAT = {"x86_64": 451, "aarch64": 451}  # the system call, from Linux 6.5


def _is_worth_it(path: Path) -> bool:
    # Network file systems have no block device, and keep a deleted file that is open under a name.
    if sys.platform != "linux" or not (path.is_file() and os.access(path, os.R_OK)):
        return False
    status = path.stat()
    return status.st_size >= SMALLEST_BYTES and os.major(status.st_dev) > 0


def release_pages(path: Path) -> None:
    """Give the file's page cache to its successor, unless that would mean writing it out first."""
    if not _is_worth_it(path) or (number := CACHESTAT.get(os.uname().machine)) is None:
        return
    from ctypes import CDLL, c_long, c_uint64

    whole, counts = (c_uint64 * 2)(), (c_uint64 * 5)()  # cached, dirty, and three more
    with open(path, "rb") as file:
        failed = CDLL(None).syscall(c_long(number), c_long(file.fileno()), whole, counts, c_long(0))
        if not failed and counts[1] == 0:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@contextmanager
def freed_in_background(path: Path) -> Iterator[None]:
    """The block may delete the file without waiting for the disk to take its blocks back.

    Whoever closes a deleted file last does that waiting. Here it is a `cat` that holds the file,
    read-only, and ends when its empty input does.
    """
    reader, writer = os.pipe()
    try:
        if _is_worth_it(path):
            actions = [
                (os.POSIX_SPAWN_DUP2, reader, 0),
                (os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0),
                (os.POSIX_SPAWN_OPEN, 2, str(path), os.O_RDONLY, 0),
            ]
            with suppress(OSError):
                os.posix_spawnp("cat", ["cat"], {}, file_actions=actions)
        yield
    finally:
        os.close(reader)
        os.close(writer)
