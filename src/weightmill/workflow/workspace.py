"""What the workflow keeps for itself in the working folder. All of it is disposable."""

import atexit
import fcntl
import os
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from weightmill.store.atomic import remove, try_lock, write_bytes
from weightmill.store.cache import Cache
from weightmill.store.digests import digest_of
from weightmill.workflow.receipts import read_receipt

STATE = Path(".snakemake", "weightmill")
RUNS = STATE / "runs"
RECEIPTS = STATE / "receipts"
PAGES = STATE / "report"
LATEST = RUNS / "latest"


def model_of(folder: str) -> str:
    """A plain name for an output folder, the same for all its spellings."""
    path = os.path.realpath(folder)
    name = re.sub(r"[^A-Za-z0-9_]+", "-", os.path.basename(path))[:40]
    return f"{name}-{digest_of(path)[:10]}"


def receipt_of(folder: str, target: str) -> Path:
    return RECEIPTS / model_of(folder) / f"{target}.json"


def lock_working_folder() -> None:
    STATE.mkdir(parents=True, exist_ok=True)
    _wait_for(os.open(STATE / "lock", os.O_RDWR | os.O_CREAT, 0o666), Path.cwd())


def lock_output_folder(folder: Path) -> None:
    """Against runs from other working folders. A folder that we can't make is refused later."""
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        _wait_for(os.open(folder, os.O_RDONLY), folder)


def _wait_for(descriptor: int, folder: Path) -> None:
    """The lock lasts as long as this process. Jobs don't inherit it."""
    if not try_lock(descriptor):
        print(f"Waiting for another run in {folder} to end.", file=sys.stderr, flush=True)
        fcntl.flock(descriptor, fcntl.LOCK_EX)


def lease(cache: Cache, run: str) -> None:
    with suppress(OSError):  # the first job says why the cache cannot be written
        atexit.register(remove, cache.lease(run))


def take_over(run: str, forget: Callable[[str], object]) -> None:
    """Make this the latest run, and remove those that no published output comes from."""
    (RUNS / run).mkdir(parents=True)
    write_bytes(LATEST, run.encode())
    receipts = map(read_receipt, RECEIPTS.glob("*/*.json"))
    wanted = {run, LATEST.name, *(receipt.run for receipt in receipts if receipt)}
    for folder in RUNS.iterdir():
        if folder.name not in wanted:
            # Every job has a log beside its output, from the moment that it starts.
            for log in folder.rglob("*.log"):
                forget(str(log.with_suffix(".done")))
            remove(folder)
