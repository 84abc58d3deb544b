"""Cached parts: encoded bytes under their key, each section with its checksum."""

import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import accumulate
from pathlib import Path
from typing import Any

from xxhash import xxh3_64

from weightmill.progress import Progress
from weightmill.store.atomic import replacing
from weightmill.store.blueprint import Producer
from weightmill.store.cache import Cache
from weightmill.store.space import reserve

BUFFER_BYTES = 256 << 10


@dataclass(frozen=True)
class Entry:
    key: str
    path: Path
    sizes: list[int]
    checksums: list[int]
    tools: dict[str, str] = field(default_factory=dict)  # other programs that shaped its bytes

    @cached_property
    def offsets(self) -> list[int]:
        return [0, *accumulate(self.sizes)]


def find_part(cache: Cache, key: str) -> Entry | None:
    """The part, if it seems whole. Whoever reads a section still checks its checksum."""
    seal = cache.recall("parts", key)
    if seal is None:
        return None
    path = cache.root / "parts" / key
    entry = Entry(key, path, seal["sizes"], seal["checksums"], seal.get("tools", {}))
    try:
        status = entry.path.stat()
        if status.st_size != sum(entry.sizes):
            return None
        # Another mtime is either a write or a copied cache.
        if status.st_mtime_ns != seal["mtime"]:
            if section_checksums(entry.path, entry.sizes) != entry.checksums:
                return None
            cache.remember("parts", key, seal | {"mtime": status.st_mtime_ns})
    except OSError:
        return None
    return entry


def discard_part(cache: Cache, key: str) -> None:
    for name in (f"{key}.json", key):
        (cache.root / "parts" / name).unlink(missing_ok=True)


def write_part(
    cache: Cache,
    key: str,
    producers: Sequence[Producer],
    confirm: Callable[[], None],
    progress: Progress,
    threads: int = 1,
) -> Entry:
    """Run the producers into the cache. `confirm` raises if what they read cannot be trusted."""
    sizes = [size for producer in producers for size in producer.sizes]
    starts = accumulate((sum(producer.sizes) for producer in producers), initial=0)
    path = cache.folder("parts") / key
    with replacing(path) as temporary:
        with open(temporary, "wb", buffering=0) as file:
            reserve(file, 0, sum(sizes))
            write = partial(_write, file.fileno(), progress)
            pool = ThreadPoolExecutor(threads)
            try:
                found = list((pool.map if threads > 1 else map)(write, producers, starts))
            finally:
                pool.shutdown(cancel_futures=True)
        confirm()
        temporary.chmod(cache.file_mode)
    return _seal(cache, Entry(key, path, sizes, [each for some in found for each in some]))


def adopt_part(cache: Cache, key: str, file: Path, tools: dict[str, str]) -> Entry:
    """Move into the cache a file that other programs wrote."""
    path, size = cache.folder("parts") / key, file.stat().st_size
    checksums = section_checksums(file, [size])
    with replacing(path) as temporary:
        shutil.move(file, temporary)
        temporary.chmod(cache.file_mode)
    return _seal(cache, Entry(key, path, [size], checksums, tools))


def _seal(cache: Cache, entry: Entry) -> Entry:
    seal = {"sizes": entry.sizes, "checksums": entry.checksums, "tools": entry.tools}
    cache.remember("parts", entry.key, seal | {"mtime": entry.path.stat().st_mtime_ns})
    return entry


def _write(descriptor: int, progress: Progress, producer: Producer, offset: int) -> list[int]:
    checksums = []
    chunks = _bytes_of(producer)
    for size in producer.sizes:
        hasher, end = xxh3_64(), offset + size
        while offset < end:
            chunk = next(chunks)
            if offset + len(chunk) > end:
                raise RuntimeError(f"{type(producer).__name__} overran a section")
            hasher.update(chunk)
            progress.advance(len(chunk))
            while chunk:
                count = os.pwrite(descriptor, chunk, offset)
                chunk, offset = chunk[count:], offset + count
        checksums.append(hasher.intdigest())
    if next(chunks, None) is not None:
        raise RuntimeError(f"{type(producer).__name__} gave more than it declared")
    return checksums


def _bytes_of(producer: Producer) -> Iterator[Any]:
    for chunk in producer.chunks():
        data = chunk if isinstance(chunk, bytes) else chunk.reshape(-1).view("u1").data
        if len(data):
            yield data


def section_checksums(path: Path, sizes: Sequence[int]) -> list[int]:
    checksums = []
    buffer = memoryview(bytearray(BUFFER_BYTES))
    with open(path, "rb", buffering=0) as file:
        for size in sizes:
            hasher = xxh3_64()
            while size and (count := file.readinto(buffer[:size])):
                hasher.update(buffer[:count])
                size -= count
            checksums.append(hasher.intdigest())
    return checksums
