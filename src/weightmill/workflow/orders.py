"""Orders: how Snakemake learns what is stale, with no rerun trigger and none of its records.

Each rule that decides something has an order among its inputs, a small file with what its job is
to do. For a stale result the order is written anew and dated ahead, so that it is newer than the
result whatever the clocks say. For a current one, the rule marks it as ancient.
"""

import json
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from weightmill.store.atomic import write_bytes

SUFFIX = ".order"
AHEAD_SECONDS = 3650 * 86400


def give(path: Path, content: object, is_stale: bool, executes: bool) -> Path:
    """Returns the file that the rule is to have as its input."""
    path = path.with_suffix(SUFFIX)
    if is_stale and not executes:  # A run in progress may be reading the real one.
        path = path.with_suffix(".dry-run")
    order = json.loads(json.dumps(content))
    with suppress(OSError, ValueError, KeyError):
        if not is_stale and (read(path) == order or not executes):
            return path
    path.parent.mkdir(parents=True, exist_ok=True)
    # The time is there too because Snakemake passes over a newer input whose content it has seen.
    write_bytes(path, json.dumps({"order": order, "given": time.time_ns()}, indent=1).encode())
    if is_stale:
        os.utime(path, (time.time() + AHEAD_SECONDS,) * 2)
    return path


def read(path: Path) -> Any:
    return json.loads(path.with_suffix(SUFFIX).read_bytes())["order"]


def last_given(state: Path) -> int:
    return max(int(json.loads(path.read_bytes())["given"]) for path in state.glob(f"*{SUFFIX}"))


def accept(state: Path) -> None:
    """Date the orders back, or Snakemake would fail the job for an output older than its input."""
    for path in state.glob(f"*{SUFFIX}"):
        with suppress(PermissionError):  # another user's, so not one that this run gave
            os.utime(path, (1, 1))
