"""Cached parts: encoded bytes under their key, each section with its checksum."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any

from xxhash import xxh3_64

from weightmill.progress import Progress
from weightmill.store.atomic import replacing
from weightmill.store.blueprint import Producer
from weightmill.store.cache import Cache
from weightmill.store.space import reserve

BUFFER_BYTES = 1 << 20


@dataclass(frozen=True)
class Entry:
    key: str
    path: Path
    sizes: list[int]
    checksums: list[int]

    @cached_property
    def offsets(self) -> list[int]:
        return [0, *accumulate(self.sizes)]


def find_part(cache: Cache, key: str) -> Entry | None:
    """The part, if it seems whole. Whoever reads a section still checks its checksum."""
    seal = cache.recall("parts", key)
    if seal is None:
        return None
    entry = Entry(key, cache.root / "parts" / key, seal["sizes"], seal["checksums"])
    try:
        status = entry.path.stat()
        if status.st_size != sum(entry.sizes):
            return None
        # Another mtime is either a write or a copied cache.
        if status.st_mtime_ns != seal["mtime"]:
            if _checksums(entry) != entry.checksums:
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
) -> Entry:
    """Run the producers into the cache. `confirm` raises if what they read cannot be trusted."""
    path = cache.folder("parts") / key
    sizes = [size for producer in producers for size in producer.sizes]
    checksums = []
    with replacing(path) as temporary:
        with open(temporary, "wb", buffering=1 << 16) as file:
            reserve(file, 0, sum(sizes))
            for producer in producers:
                chunks = _bytes_of(producer)
                for size in producer.sizes:
                    hasher = xxh3_64()
                    while size > 0:
                        chunk = next(chunks)
                        hasher.update(chunk)
                        file.write(chunk)
                        size -= len(chunk)
                        progress.advance(len(chunk))
                    if size < 0:
                        raise RuntimeError(f"{type(producer).__name__} overran a section")
                    checksums.append(hasher.intdigest())
                if next(chunks, None) is not None:
                    raise RuntimeError(f"{type(producer).__name__} gave more than it declared")
            os.fchmod(file.fileno(), cache.file_mode)
        confirm()
        mtime = temporary.stat().st_mtime_ns
    cache.remember("parts", key, {"sizes": sizes, "checksums": checksums, "mtime": mtime})
    return Entry(key, path, sizes, checksums)


def _bytes_of(producer: Producer) -> Iterator[Any]:
    for chunk in producer.chunks():
        data = chunk if isinstance(chunk, bytes) else chunk.reshape(-1).view("u1").data
        if len(data):
            yield data


def _checksums(entry: Entry) -> list[int]:
    checksums = []
    with open(entry.path, "rb") as file:
        for size in entry.sizes:
            hasher = xxh3_64()
            for start in range(0, size, BUFFER_BYTES):
                hasher.update(file.read(min(BUFFER_BYTES, size - start)))
            checksums.append(hasher.intdigest())
    return checksums
