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
    """One job's work. Its key is `template` and the digests of `spans`."""

    rule: str
    label: str
    template: str  # the recipes and their code
    spans: tuple[Span, ...]
    nbytes: int
    # In a folder, the job also makes files from the part, and from spans that it only copies.
    files_template: str = ""
    copied: tuple[Span, ...] = ()
    files_nbytes: int = 0


@dataclass(frozen=True)
class Work:
    """What only a part's own job needs."""

    producers: Sequence[Producer]
    modules: tuple[str, ...]
    code: str  # the digest of `modules` that went into the template
    files: dict[str, list[Segment]]


@dataclass(frozen=True)
class Blueprint:
    parts: list[Part]
    segments: list[Segment]  # a file target's bytes
    small_files: dict[str, bytes]  # a folder target's
    names: dict[Span, str]  # every span that is read, and its tensor's name

    @property
    def nbytes(self) -> int:
        return (
            sum(map(length, self.segments))
            + sum(part.files_nbytes for part in self.parts)
            + sum(map(len, self.small_files.values()))
        )
