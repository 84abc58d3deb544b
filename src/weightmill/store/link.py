"""The link: segments become a file, which is checked and hashed in the same pass."""

import hashlib
import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO

from xxhash import xxh3_64

from weightmill.progress import Progress
from weightmill.store.blueprint import Cached, Segment, Span, length
from weightmill.store.parts import Entry
from weightmill.store.signatures import changed_during_build
from weightmill.store.space import Room, reflink

BUFFER_BYTES = 1 << 20
BUFFERS = 8


class DamagedPart(Exception):
    def __init__(self, number: int) -> None:
        self.number = number


class Linker:
    """Writes files. SHA-256 has a thread of its own, which helps the writer when it is ahead."""

    def __init__(
        self, entries: Callable[[int], Entry], progress: Progress, has_spare_core: bool = False
    ) -> None:
        self.entries, self.progress, self.has_spare_core = entries, progress, has_spare_core
        self.hashing = ThreadPoolExecutor(1)
        self.free = [memoryview(bytearray(BUFFER_BYTES)) for _ in range(BUFFERS)]
        self.busy: deque[tuple[Future[None], memoryview]] = deque()

    def link(
        self,
        path: Path,
        segments: Sequence[Segment],
        used: Callable[[int], None] | None = None,
    ) -> str:
        """Returns the file's SHA-256. `used` frees the segment at a position, once it is read."""
        hasher = hashlib.sha256()
        with open(path, "w+b", buffering=1 << 16) as file:
            cloned = _clone(segments, file)
            room = Room(file, sum(map(length, segments)), gradually=used is not None)
            for buffer, filled in self._buffers(segments, used):
                is_hasher_idle = not self.busy or self.busy[-1][0].done()
                self.busy.append((self.hashing.submit(hasher.update, buffer[:filled]), buffer))
                if not cloned:
                    room.advance(filled)
                    if self.has_spare_core and is_hasher_idle:
                        self.hashing.submit(room.fetch_pages)
                    file.write(buffer[:filled])
                self.progress.advance(filled)
            while self.busy:
                self.free.append(self._oldest())
        return hasher.hexdigest()

    def _oldest(self) -> memoryview:
        hashed, buffer = self.busy.popleft()
        hashed.result()
        return buffer

    def _buffers(
        self, segments: Sequence[Segment], used: Callable[[int], None] | None
    ) -> Iterator[tuple[memoryview, int]]:
        """The file's bytes in full buffers, so that small segments cost no write of their own."""
        buffer, filled = self.free.pop(), 0
        for position, segment in enumerate(segments):
            with _Reader(segment, self.entries) as reader:
                while reader.left:
                    filled += reader.read_into(buffer[filled:])
                    if filled == BUFFER_BYTES:
                        yield buffer, filled
                        buffer, filled = self.free.pop() if self.free else self._oldest(), 0
            if used:
                used(position)
        yield buffer, filled


class _Reader:
    """Reads one segment, and holds a cached one to its checksum."""

    def __init__(self, segment: Segment, entries: Callable[[int], Entry]) -> None:
        self.segment, self.hasher = segment, xxh3_64()
        self.descriptor, self.offset = -1, 0
        if isinstance(segment, bytes):
            self.left = len(segment)
            return
        self.left = segment.nbytes
        if isinstance(segment, Span):
            self.descriptor, self.offset = os.open(segment.path, os.O_RDONLY), segment.offset
            return
        entry = entries(segment.part)
        self.offset = entry.offsets[segment.section]
        self.checksum = entry.checksums[segment.section]
        try:
            self.descriptor = os.open(entry.path, os.O_RDONLY)
        except FileNotFoundError:
            raise DamagedPart(segment.part) from None

    def read_into(self, buffer: memoryview) -> int:
        segment, buffer = self.segment, buffer[: self.left]
        if isinstance(segment, bytes):
            count = len(buffer)
            buffer[:] = segment[self.offset : self.offset + count]
        else:
            count = os.preadv(self.descriptor, [buffer], self.offset)
        self.offset += count
        self.left -= count
        if isinstance(segment, Cached):
            self.hasher.update(buffer[:count])
            if count == 0 or (self.left == 0 and self.hasher.intdigest() != self.checksum):
                raise DamagedPart(segment.part)
        elif isinstance(segment, Span) and count == 0:
            raise changed_during_build(segment.path)
        return count

    def __enter__(self) -> "_Reader":
        return self

    def __exit__(self, *_: object) -> None:
        if self.descriptor >= 0:
            os.close(self.descriptor)


def _clone(segments: Sequence[Segment], file: BinaryIO) -> bool:
    """Reflink a file that is a whole source file, where the file system can."""
    span = segments[0] if len(segments) == 1 else None
    return (
        isinstance(span, Span)
        and (span.offset, span.nbytes) == (0, os.path.getsize(span.path))
        and reflink(span.path, file)
    )


def sha256_of(path: Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
