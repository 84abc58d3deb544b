"""What Linux's file systems can do to make a large write cheaper."""

import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

SMALLEST_RESERVATION_BYTES = 8 << 20
GRADUAL_RESERVATION_BYTES = 64 << 20


def reserve(file: BinaryIO, offset: int, nbytes: int) -> None:
    """Allocate blocks at once, which takes a third off the time of writing them on ext4."""
    if sys.platform != "linux" or nbytes < SMALLEST_RESERVATION_BYTES:
        return
    from ctypes import CDLL, c_int64

    # Not os.posix_fallocate, which writes every block where the file system cannot reserve it.
    # A failure is left for the writes to meet.
    CDLL(None).fallocate(file.fileno(), 0, c_int64(offset), c_int64(nbytes))


class Room:
    """Keeps a file of known size ready ahead of its writer."""

    def __init__(self, file: BinaryIO, size: int, gradually: bool) -> None:
        """At once is faster: a later reservation may wait for the disk, behind our own writes."""
        self.step = GRADUAL_RESERVATION_BYTES if gradually else size
        self.file, self.size, self.written, self.reserved = file, size, 0, 0

    def advance(self, nbytes: int) -> None:
        self.written += nbytes
        if self.reserved < min(self.written + self.step // 2, self.size):
            more = min(self.step, self.size - self.reserved)
            reserve(self.file, self.reserved, more)
            self.reserved += more


def copy_range(source: int, offset: int, output: int, place: int, count: int) -> bool:
    """False if the source ends first. Linux copies in the kernel, or shares the blocks."""
    while count:
        copied = 0
        if hasattr(os, "copy_file_range"):  # conda-forge's Python lacks it, on Linux too
            with suppress(OSError):  # as between two file systems. A real fault recurs below.
                copied = os.copy_file_range(source, output, count, offset, place)
        if not (copied := copied or os.pwrite(output, os.pread(source, count, offset), place)):
            return False
        offset, place, count = offset + copied, place + copied, count - copied
    return True


def forget(paths: Iterable[Path]) -> None:
    """Free the cached pages of files that are being replaced. Fresh ones cost far more."""
    for path in paths if hasattr(os, "posix_fadvise") else ():
        with suppress(OSError), open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
