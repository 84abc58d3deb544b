"""A blob is a file or a folder under a key, with a record beside it that says what it holds."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import accumulate
from pathlib import Path
from typing import Any

from xxhash import xxh3_64

from weightmill.progress import Progress
from weightmill.store.atomic import remove, replacing
from weightmill.store.cache import recall, remember
from weightmill.store.checksums import sha256_of
from weightmill.store.segments import Producer
from weightmill.store.signatures import Signature, signature
from weightmill.store.space import reserve

BUFFER_BYTES = 256 << 10
PART = ""  # the name of the one file of a blob that is not a folder


@dataclass(frozen=True)
class Seal:
    """A file's checksum, and its signature when it last had that checksum."""

    signature: Signature
    sha256: str = ""
    # A part has the length and the XXH3 of each section instead, which cost far less.
    sizes: list[int] | None = None
    checksums: list[int] | None = None


@dataclass(frozen=True)
class Blob:
    path: Path
    files: dict[str, Seal]

    @cached_property
    def offsets(self) -> list[int]:
        return [0, *accumulate(self.files[PART].sizes or ())]


def seal(path: Path, sha256: str = "") -> Seal:
    return Seal(signature(path) or [], sha256 or sha256_of(path))


def intact(folder: Path, files: Mapping[str, Seal]) -> dict[str, Seal]:
    """Those that hold what they held, with their present signatures.

    A file whose signature has moved in any way is read again.
    """
    found = {}
    for name, was in files.items():
        now = signature(path := folder / name)
        if now is None or now[1] != was.signature[1]:
            continue
        with suppress(OSError):
            if now == was.signature or _has_checksum(path, was):
                found[name] = replace(was, signature=now)
    return found


def _has_checksum(path: Path, was: Seal) -> bool:
    if was.sizes is None:
        return sha256_of(path) == was.sha256
    buffer = memoryview(bytearray(BUFFER_BYTES))
    with open(path, "rb", buffering=0) as file:
        for size, checksum in zip(was.sizes, was.checksums or (), strict=True):
            hasher = xxh3_64()
            while size and (count := file.readinto(buffer[:size])):
                hasher.update(buffer[:count])
                size -= count
            if hasher.intdigest() != checksum:
                return False
    return True


def find_blob(path: Path) -> Blob | None:
    """The blob, if all of it is intact."""
    if (record := recall(_record_of(path))) is None:
        return None
    sealed = {name: Seal(**fields) for name, fields in record.items()}
    files = intact(path, sealed)
    if len(files) < len(sealed):
        return None
    if files != sealed:
        with suppress(OSError):  # a cache that we may only read
            record_blob(path, files)
    return Blob(path, files)


def record_blob(path: Path, files: dict[str, Seal]) -> Blob:
    remember(_record_of(path), {name: vars(each) for name, each in files.items()})
    return Blob(path, files)


def discard_blob(path: Path) -> None:
    remove(_record_of(path))
    remove(path)


def _record_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.json")


def adopt_folder(path: Path, results: Path) -> Blob:
    """Make a blob of a folder on the same disk. It is open to the same users as its parent."""
    mode, names = path.parent.stat().st_mode, []
    for each in (results, *sorted(results.rglob("*"))):
        each.chmod(mode & (0o2777 if each.is_dir() else 0o444))
        names += [] if each.is_dir() else [str(each.relative_to(results))]
    files = {name: seal(results / name) for name in names}
    discard_blob(path)
    results.rename(path)
    return record_blob(path, files)


def write_part(
    path: Path,
    producers: Sequence[Producer],
    confirm: Callable[[], None],
    progress: Progress,
    threads: int = 1,
) -> Blob:
    """Run the producers into a blob. `confirm` raises if what they read cannot be trusted."""
    sizes = [size for producer in producers for size in producer.sizes]
    starts = accumulate((sum(producer.sizes) for producer in producers), initial=0)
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
        temporary.chmod(path.parent.stat().st_mode & 0o444)
    checksums = [each for some in found for each in some]
    return record_blob(path, {PART: Seal(signature(path) or [], "", sizes, checksums)})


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
