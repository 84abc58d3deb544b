"""BLAKE3 digests of source tensors, remembered for as long as their file does not change."""

import json
import os
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from blake3 import blake3

from weightmill.progress import Progress
from weightmill.store.cache import Cache
from weightmill.store.signatures import Signature, changed_during_build, check_unchanged, settle

Extent = tuple[int, int]  # offset and length

BUFFER_BYTES = 256 << 10
TASK_BYTES = 32 << 20


def digest_of(*values: object) -> str:
    """A key for plain values."""
    return blake3(ascii(values).encode()).hexdigest()


def digest_of_json(value: object) -> str:
    """For a value that is too large to spell out at once."""
    hasher = blake3()
    for chunk in json.JSONEncoder().iterencode(value):
        hasher.update(chunk.encode())
    return hasher.hexdigest()


def digest_of_file(path: str | Path) -> str:
    hasher = blake3()
    with open(path, "rb") as file:
        while chunk := file.read(BUFFER_BYTES):
            hasher.update(chunk)
    return hasher.hexdigest()


def _record_key(path: str, known: Signature) -> str:
    return digest_of(os.path.realpath(path), known)


def remembered(cache: Cache, path: str, known: Signature) -> dict[Extent, str]:
    record = cache.recall("digests", _record_key(path, known)) or []
    return {(offset, length): digest for offset, length, digest in record}


def digest_file(
    cache: Cache,
    path: str,
    known: Signature,
    extents: Sequence[Extent],
    threads: int = 1,
    progress: Progress | None = None,
) -> dict[Extent, str]:
    """The digests of at least these extents of a file that has the signature `known`."""
    digests = remembered(cache, path, known)
    if all(extent in digests for extent in extents):
        return digests
    key = _record_key(path, known)
    with cache.alone_on(key):
        digests = remembered(cache, path, known)
        settle(known)
        digests |= digest_extents(path, set(extents) - set(digests), threads, progress)
        check_unchanged({path: known})
        cache.remember("digests", key, [[*extent, digest] for extent, digest in digests.items()])
    return digests


def digest_extents(
    path: str, extents: Iterable[Extent], threads: int, progress: Progress | None = None
) -> dict[Extent, str]:
    # The largest first, so that the threads finish together.
    tasks = sorted(_tasks(sorted(extents)), key=lambda task: -sum(length for _, length in task))
    with ThreadPoolExecutor(threads) as pool:
        found = pool.map(lambda task: _digest_extents(path, task, progress), tasks)
        return {extent: digest for some in found for extent, digest in some.items()}


def _tasks(extents: Iterable[Extent]) -> Iterator[list[Extent]]:
    task, size = [], 0
    for extent in extents:
        task.append(extent)
        size += extent[1]
        if size >= TASK_BYTES:
            yield task
            task, size = [], 0
    if task:
        yield task


def _digest_extents(
    path: str, extents: Sequence[Extent], progress: Progress | None
) -> dict[Extent, str]:
    buffer = memoryview(bytearray(BUFFER_BYTES))
    digests = {}
    with open(path, "rb", buffering=0) as file:
        for offset, length in extents:
            hasher, position, end = blake3(), offset, offset + length
            while position < end:
                count = os.preadv(file.fileno(), [buffer[: end - position]], position)
                if count == 0:
                    raise changed_during_build(path)
                hasher.update(buffer[:count])
                position += count
                if progress:
                    progress.advance(count)
            digests[offset, length] = hasher.hexdigest()
    return digests
