"""A layout cut into parts. Plain data, so that the jobs that only plan or link need no NumPy."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from blake3 import blake3


class Span(NamedTuple):
    """Bytes of a source file."""

    path: str
    offset: int
    nbytes: int


class Cached(NamedTuple):
    """One section of one part."""

    part: int
    section: int
    nbytes: int


WHOLE = ""  # the name of a file target's one file
Segment = bytes | Span | Cached


def length(segment: Segment) -> int:
    return len(segment) if isinstance(segment, bytes) else segment.nbytes


def outline(segments: Iterable[Segment]) -> str:
    """A digest of the literal bytes, and of where the other segments go."""
    hasher = blake3()
    for segment in segments:
        if isinstance(segment, bytes):
            hasher.update(b"literal %d " % len(segment) + segment)
        elif isinstance(segment, Span):
            hasher.update(b"span %d " % segment.nbytes)
        else:
            hasher.update(b"section %d " % segment.section)
    return hasher.hexdigest()


class Producer(Protocol):
    """What fills sections of a part: a recipe, or `Literal`."""

    @property
    def sizes(self) -> tuple[int, ...]: ...

    def chunks(self) -> Iterator[Any]: ...


@dataclass(frozen=True)
class Literal:
    data: bytes

    @property
    def sizes(self) -> tuple[int, ...]:
        return (len(self.data),)

    def chunks(self) -> Iterator[bytes]:
        yield self.data


@dataclass(frozen=True)
class Part:
    """What is cached as one. Its key is `template`, and the digests of `spans` or of `model`."""

    rule: str | None  # None if the job of its batch encodes it
    label: str
    template: str  # the recipes and their code
    spans: tuple[Span, ...]
    nbytes: int  # for a derived part, only a guess
    model: int | None = None  # the batch that a program derives it from


@dataclass(frozen=True)
class Work:
    """What only the job that encodes a part needs."""

    producers: Sequence[Producer]
    code_files: tuple[str, ...]
    code: str  # their digest, as it went into the template


@dataclass(frozen=True)
class Files:
    """A batch of files, joined from literal bytes, source spans and sections of parts."""

    rule: str | None  # None if the link, or a derived part's job, joins them
    label: str
    template: str  # their names and literal bytes
    reads: tuple[Span | int, ...]  # each span that is copied and each part's number, in order
    nbytes: int
    dtype: str | None = None

    @property
    def parts(self) -> list[int]:
        return list(dict.fromkeys(read for read in self.reads if isinstance(read, int)))


@dataclass(frozen=True)
class Blueprint:
    """A part comes after the batch that it is derived from, and a batch after its parts."""

    parts: list[Part]
    batches: list[Files]  # the last one is a file target's
    small_files: dict[str, bytes]  # a folder target's
    names: dict[Span, str]  # every span that is read, and its tensor's name
    reference: int | None = None  # the part that a release is measured against
