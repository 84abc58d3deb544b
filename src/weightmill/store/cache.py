"""The cache folder, which several projects and users may use at once."""

import fcntl
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from weightmill.store.atomic import read_record, write_record


@dataclass(frozen=True)
class Cache:
    root: Path

    @property
    def pins(self) -> Path:
        """Hub revisions resolved to commits."""
        return self.root / "pins"

    @property
    def file_mode(self) -> int:
        """Whoever may read the root may read what is in it, whatever the writer's umask."""
        return self.root.stat().st_mode & 0o444

    def folder(self, name: str) -> Path:
        path = self.root / name
        if not path.is_dir():
            path.mkdir(parents=True, exist_ok=True)
            with suppress(PermissionError):  # another user made it first
                path.chmod(stat.S_IMODE(self.root.stat().st_mode) & ~stat.S_ISVTX)
        return path

    def blob(self, key: str) -> Path:
        return self.root / "parts" / key

    def recall(self, kind: str, key: str) -> Any:
        return recall(self.root / kind / f"{key}.json")

    def remember(self, kind: str, key: str, value: Any) -> None:
        remember(self.folder(kind) / f"{key}.json", value)

    def open_lock(self, kind: str, name: str) -> int:
        descriptor = os.open(self.folder(kind) / name, os.O_RDWR | os.O_CREAT, 0o666)
        with suppress(PermissionError):
            os.fchmod(descriptor, self.root.stat().st_mode & 0o666)
        return descriptor

    @contextmanager
    def alone_on(self, key: str) -> Iterator[None]:
        """Spares a second job the same work. No result's correctness rests on it."""
        descriptor = self.open_lock("locks", key)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
        finally:
            os.close(descriptor)

    def lease(self, run: str) -> Path:
        """Until this process ends, `weightmill gc` spares all that is used from now on."""
        fcntl.flock(self.open_lock("leases", run), fcntl.LOCK_EX)
        return self.root / "leases" / run


def recall(path: Path) -> Any:
    """A record, or None. Reading counts as a use, which `weightmill gc` goes by."""
    value = read_record(path)
    if value is not None:
        try:
            os.utime(path)
        except OSError:  # another user's file, or a cache that we may only read
            with suppress(OSError):
                remember(path, value)
    return value


def remember(path: Path, value: Any) -> None:
    write_record(path, value, path.parent.stat().st_mode & 0o444)
