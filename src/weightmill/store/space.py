"""What Linux's file systems can do to make a large write cheaper. Elsewhere these do nothing."""

import fcntl
import os
import sys
from typing import BinaryIO

FICLONE = 0x40049409  # linux/fs.h
SMALLEST_RESERVATION_BYTES = 8 << 20
GRADUAL_RESERVATION_BYTES = 64 << 20
FETCH_BYTES = 2 << 20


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
        self.file, self.descriptor, self.size = file, file.fileno(), size
        self.written = self.reserved = self.fetched = 0
        # Network file systems have no block device, and would send the zeros over the wire.
        self.is_local = sys.platform == "linux" and os.major(os.fstat(self.descriptor).st_dev) > 0

    def advance(self, nbytes: int) -> None:
        self.written += nbytes
        if self.reserved < min(self.written + self.step // 2, self.size):
            more = min(self.step, self.size - self.reserved)
            reserve(self.file, self.reserved, more)
            self.reserved += more

    def fetch_pages(self) -> None:
        """Have the page cache hold some reserved blocks, from any thread.

        In a virtual machine whose host lends memory on demand, getting the pages is most of the
        cost of a write, and only one thread at a time can write to a file.
        """
        start = max(self.fetched, (self.written // FETCH_BYTES + 3) * FETCH_BYTES)
        if sys.platform == "linux" and self.is_local and start < self.reserved:
            self.fetched = start + FETCH_BYTES
            os.posix_fadvise(self.descriptor, start, FETCH_BYTES, os.POSIX_FADV_WILLNEED)


def reflink(source: str, file: BinaryIO) -> bool:
    """Whether `file` now shares the blocks of `source`, until either is written to."""
    if sys.platform != "linux":
        return False
    try:
        with open(source, "rb") as original:
            fcntl.ioctl(file.fileno(), FICLONE, original.fileno())
    except OSError:
        return False
    return True
