"""Telling from `stat` that a file has not changed."""

import os
import time
from collections.abc import Mapping
from pathlib import Path

from weightmill.errors import WeightmillError

# Inode, size, mtime and ctime. No program can set a ctime back. The device number is left out,
# because it differs between the nodes of a cluster.
Signature = list[int]

CLOCK_TICK_SECONDS = 0.02
COARSE_CLOCK_TICK_SECONDS = 2.0


def signature(path: str | Path) -> Signature | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return [status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def settle(known: Signature) -> None:
    """Wait until the file's clock has ticked, after which any write changes its signature."""
    changed = known[3]
    tick = CLOCK_TICK_SECONDS if changed % 10**9 else COARSE_CLOCK_TICK_SECONDS
    time.sleep(min(tick, max(0.0, changed / 1e9 + tick - time.time())))


def changed_during_build(path: str | Path) -> WeightmillError:
    return WeightmillError(
        f"{path} changed during the build, so nothing read from it was kept. Run again once it "
        "is no longer being written."
    )


def check_unchanged(known: Mapping[str, Signature]) -> None:
    for path, before in known.items():
        if signature(path) != before:
            raise changed_during_build(path)
