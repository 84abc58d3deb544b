"""What Linux's file systems can do to make a large write cheaper. Elsewhere these do nothing."""

import fcntl
import sys
from typing import BinaryIO

FICLONE = 0x40049409  # linux/fs.h
FALLOC_FL_KEEP_SIZE = 1  # linux/falloc.h
SMALLEST_RESERVATION_BYTES = 8 << 20


def reserve(file: BinaryIO, offset: int, nbytes: int) -> None:
    """Allocate blocks at once, which takes a third off the time of writing them on ext4."""
    if sys.platform != "linux" or nbytes < SMALLEST_RESERVATION_BYTES:
        return
    from ctypes import CDLL, c_int64

    # Not os.posix_fallocate, which writes every block where the file system cannot reserve it.
    # A failure is left for the writes to meet.
    CDLL(None).fallocate(file.fileno(), FALLOC_FL_KEEP_SIZE, c_int64(offset), c_int64(nbytes))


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
