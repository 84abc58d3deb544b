"""What a file is joined from. Plain data, so that a job which only joins needs no NumPy."""

import base64
import typing
from collections.abc import Iterable, Iterator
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
Kind = typing.Literal["part", "files", "results"]  # what a step makes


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


def pack_segment(segment: Segment) -> object:
    return base64.b64encode(segment).decode() if isinstance(segment, bytes) else segment


def unpack_segment(packed: Any) -> Segment:
    if isinstance(packed, str):
        return base64.b64decode(packed)
    return Span(*packed) if isinstance(packed[0], str) else Cached(*packed)
