"""Files that appear whole, records that show their damage, and locks that die with a process."""

import fcntl
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from xxhash import xxh3_64_hexdigest

TEMPORARY_SUFFIX = ".tmp"


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A name that no other process uses, which is renamed to `path` if the block succeeds."""
    temporary = path.parent / f".{os.urandom(8).hex()}{TEMPORARY_SUFFIX}"
    try:
        yield temporary
        os.replace(temporary, path)
    finally:
        remove(temporary)


def write_bytes(path: Path, data: bytes, mode: int | None = None) -> None:
    with replacing(path) as temporary:
        temporary.write_bytes(data)
        if mode is not None:
            temporary.chmod(mode)


def write_record(path: Path, value: Any, mode: int | None = None) -> None:
    """JSON behind a line with its checksum."""
    body = json.dumps(value).encode()
    write_bytes(path, xxh3_64_hexdigest(body).encode() + b"\n" + body, mode)


def read_record(path: Path) -> Any:
    """What `write_record` wrote, or None if it is missing or damaged."""
    try:
        checksum, _, body = path.read_bytes().partition(b"\n")
    except OSError:
        return None
    return json.loads(body) if xxh3_64_hexdigest(body).encode() == checksum else None


def point(path: Path, target: str | Path) -> None:
    with replacing(path) as temporary:
        temporary.symlink_to(target)


def try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
