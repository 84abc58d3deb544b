"""The link: segments become a file, which a second thread reads back, checks and hashes."""

import hashlib
import os
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from xxhash import xxh3_64

from weightmill.progress import Progress
from weightmill.store.blobs import PART, Blob
from weightmill.store.segments import Cached, Segment, Span, length
from weightmill.store.signatures import changed_during_build
from weightmill.store.space import Room, copy_range

WINDOW_BYTES = 1 << 20
MOST_WINDOWS_AHEAD = 64


class DamagedPart(Exception):
    def __init__(self, number: int) -> None:
        self.number = number


class _Piece(NamedTuple):
    """What one window holds of a cached segment."""

    start: int
    end: int
    part: int
    checksum: int | None  # the segment's, if it ends here


class _Checker:
    """Reads the file as it was written, so that what it vouches for is the output itself."""

    def __init__(self, descriptor: int, buffer: memoryview, progress: Progress) -> None:
        self.descriptor, self.buffer, self.progress = descriptor, buffer, progress
        self.whole, self.segment = hashlib.sha256(), xxh3_64()

    def check(self, offset: int, count: int, pieces: Sequence[_Piece]) -> None:
        window, filled = self.buffer[:count], 0
        while filled < count:
            if not (more := os.preadv(self.descriptor, [window[filled:]], offset + filled)):
                raise changed_during_build("The new output")
            filled += more
        self.whole.update(window)
        for piece in pieces:
            self.segment.update(window[piece.start : piece.end])
            if piece.checksum is not None:
                if self.segment.intdigest() != piece.checksum:
                    raise DamagedPart(piece.part)
                self.segment.reset()
        self.progress.advance(count)


class Linker:
    def __init__(self, parts: Callable[[int], Blob], progress: Progress) -> None:
        self.parts, self.progress = parts, progress
        self.buffer = memoryview(bytearray(WINDOW_BYTES))

    def link(
        self, path: Path, segments: Sequence[Segment], used: Callable[[int], None] | None = None
    ) -> str:
        """Returns the file's SHA-256. `used` frees the segment at a position, once it is copied."""
        with open(path, "w+b", buffering=0) as file, ThreadPoolExecutor(1) as thread:
            checker = _Checker(file.fileno(), self.buffer, self.progress)
            room = Room(file, sum(map(length, segments)), gradually=used is not None)
            checks: deque[Future[None]] = deque()
            pieces: list[_Piece] = []
            start = filled = 0  # of the window
            for position, segment in enumerate(segments):
                with ExitStack() as stack:
                    copy = self._copier(segment, file.fileno(), stack)
                    done, size = 0, length(segment)
                    while done < size:
                        room.advance(count := min(size - done, WINDOW_BYTES - filled))
                        copy(done, start + filled, count)
                        done, filled = done + count, filled + count
                        if isinstance(segment, Cached):
                            checksums = self.parts(segment.part).files[PART].checksums or []
                            last = checksums[segment.section] if done == size else None
                            pieces.append(_Piece(filled - count, filled, segment.part, last))
                        if filled == WINDOW_BYTES:
                            checks.append(thread.submit(checker.check, start, filled, pieces))
                            start, filled, pieces = start + filled, 0, []
                            if len(checks) > MOST_WINDOWS_AHEAD:
                                checks.popleft().result()
                if used:
                    used(position)
            for check in checks:
                check.result()
            checker.check(start, filled, pieces)
        return checker.whole.hexdigest()

    def _copier(
        self, segment: Segment, output: int, stack: ExitStack
    ) -> Callable[[int, int, int], None]:
        """A function that copies so many bytes, from a place in the segment to one in the file."""
        if isinstance(segment, bytes):

            def write(start: int, place: int, count: int) -> None:
                data = memoryview(segment)[start : start + count]
                while data:
                    written = os.pwrite(output, data, place)
                    data, place = data[written:], place + written

            return write
        path: str | Path
        if isinstance(segment, Span):
            path, offset = segment.path, segment.offset
        else:
            part = self.parts(segment.part)
            path, offset = part.path, part.offsets[segment.section]

        def fault() -> Exception:
            is_span = isinstance(segment, Span)
            return changed_during_build(path) if is_span else DamagedPart(int(segment[0]))

        try:
            stack.callback(os.close, source := os.open(path, os.O_RDONLY))
        except FileNotFoundError:
            raise fault() from None

        def copy(start: int, place: int, count: int) -> None:
            if not copy_range(source, offset + start, output, place, count):
                raise fault()

        return copy
