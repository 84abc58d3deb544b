"""Locks that last as long as this process, so that a killed run leaves nothing to unlock."""

import atexit
import fcntl
import os
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

from weightmill import events
from weightmill.store.atomic import remove, try_lock
from weightmill.store.cache import Cache
from weightmill.workflow_files import STATE


def lock_working_folder() -> None:
    STATE.mkdir(parents=True, exist_ok=True)
    _wait_for(os.open(STATE / "lock", os.O_RDWR | os.O_CREAT, 0o666), Path.cwd())


@cache  # Two imports of the workflow may share a folder.
def lock_output_folder(folder: Path) -> None:
    """Against runs from other working folders. A folder that we can't make is refused later."""
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        _wait_for(os.open(folder, os.O_RDONLY), folder)


@cache
def lease(cache_dir: str) -> None:
    with suppress(OSError):  # the first job says why the cache cannot be written
        atexit.register(remove, Cache(Path(cache_dir)).lease(os.urandom(4).hex()))


def _wait_for(descriptor: int, folder: Path) -> None:
    if not try_lock(descriptor):
        message = f"Waiting for another run in {folder} to end."
        events.post("note", message)
        print(message, file=sys.stderr, flush=True)
        fcntl.flock(descriptor, fcntl.LOCK_EX)
