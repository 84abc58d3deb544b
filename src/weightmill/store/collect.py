"""Choosing what to remove from a cache, while builds may be using it."""

import os
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from weightmill.store.atomic import TEMPORARY_SUFFIX, remove, try_lock
from weightmill.store.cache import Cache

# Pins are not here: without its pin, a build could move to another commit.
KINDS = ("parts", "digests", "verdicts")
KEY = re.compile(r"[0-9a-f]{64}")
TEMPORARY = re.compile(rf"\.([0-9a-f]{{16}}|{KEY.pattern}){re.escape(TEMPORARY_SUFFIX)}")
LEASE = re.compile(r"[0-9a-f]{8}")
LEFTOVERS = "leftovers"


@dataclass(frozen=True)
class Item:
    kind: str
    paths: tuple[Path, ...]  # a part's record comes first, because it is what makes the part known
    nbytes: int
    used: float  # when, last

    def remove(self) -> bool:
        """False if it has been used since it was listed."""
        with suppress(FileNotFoundError):
            if self.paths[0].stat().st_mtime > self.used:
                return False
        for path in self.paths:
            remove(path)
        return True


@dataclass(frozen=True)
class Survey:
    items: list[Item]  # the least recently used first
    running: int  # builds
    busy_since: float  # the start of the oldest of them, or now


def survey(cache: Cache) -> Survey:
    """Only files with names of our own making are listed, in case the folder holds others."""
    now = time.time()
    items = [item for kind in KINDS for item in _entries(cache.root / kind)]
    items += [item for item in _locks(cache.root / "locks", KEY) if not _is_held(item.paths[0])]
    starts = []
    for lease in _locks(cache.root / "leases", LEASE):
        if _is_held(lease.paths[0]):
            starts.append(lease.used)
        else:
            items.append(lease)
    return Survey(sorted(items, key=lambda item: item.used), len(starts), min([now, *starts]))


def choose(found: Survey, older_than: float | None, cap: int | None) -> list[Item]:
    """Leftovers, what is older than so many seconds, and then the oldest until the rest fits."""
    oldest = -1.0 if older_than is None else time.time() - older_than
    idle = [item for item in found.items if item.used < found.busy_since]
    chosen = [item for item in idle if item.kind == LEFTOVERS or item.used < oldest]
    size = sum(item.nbytes for item in found.items) - sum(item.nbytes for item in chosen)
    for item in idle:
        if cap is not None and size > cap and item.kind != LEFTOVERS and item.used >= oldest:
            chosen.append(item)
            size -= item.nbytes
    return chosen


def size_of(path: Path) -> int:
    """Of a file or a folder, without what its links lead to."""
    size = 0
    with suppress(FileNotFoundError):
        for each in (path, *(() if path.is_symlink() else path.rglob("*"))):
            size += 0 if each.is_symlink() or each.is_dir() else each.stat().st_size
    return size


def _files(folder: Path) -> dict[str, os.stat_result]:
    files = {}
    for path in folder.iterdir() if folder.is_dir() else ():
        with suppress(FileNotFoundError):  # a running job's temporary file
            files[path.name] = path.lstat()
    return files


def _entries(folder: Path) -> Iterator[Item]:
    files = _files(folder)
    for name, status in files.items():
        key = name.removesuffix(".json")
        if key != name and KEY.fullmatch(key):
            names = [name, key] if key in files else [name]
            size = sum(size_of(folder / each) for each in names)
            yield Item(folder.name, tuple(folder / each for each in names), size, status.st_mtime)
        elif TEMPORARY.fullmatch(name) or (KEY.fullmatch(name) and f"{name}.json" not in files):
            yield Item(LEFTOVERS, (folder / name,), size_of(folder / name), status.st_mtime)


def _locks(folder: Path, names: re.Pattern[str]) -> Iterator[Item]:
    for name, status in _files(folder).items():
        if names.fullmatch(name):
            yield Item(LEFTOVERS, (folder / name,), 0, status.st_mtime)


def _is_held(path: Path) -> bool:
    try:
        descriptor = os.open(path, os.O_RDWR)
    except FileNotFoundError:
        return False
    except PermissionError:  # another user's, and we cannot tell
        return True
    try:
        return not try_lock(descriptor)
    finally:
        os.close(descriptor)
