"""A safetensors file: the header's length as a u64, the header as JSON, then the tensors."""

import json
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from weightmill.dtypes import NUMPY
from weightmill.layout import Piece, nbytes

ALIGNMENT = 8
# transformers refuses, or warns about, a file that doesn't say which library's layout it has.
TORCH_METADATA = {"format": "pt"}

_COMPACT = json.JSONEncoder(separators=(",", ":"), ensure_ascii=False)


class Member(NamedTuple):
    """A tensor to be written."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    data: Piece


def layout(members: Iterable[Member], metadata: Mapping[str, str] | None) -> list[Piece]:
    ordered = in_order(members)
    return [header(ordered, metadata), *(member.data for member in ordered)]


def in_order(members: Iterable[Member]) -> list[Member]:
    """The format allows no gaps, so only putting wider types first aligns every tensor."""
    return sorted(members, key=lambda member: (-NUMPY[member.dtype].itemsize, member.name))


def header(ordered: Iterable[Member], metadata: Mapping[str, str] | None) -> bytes:
    entries: dict[str, Any] = {"__metadata__": metadata} if metadata else {}
    offset = 0
    for member in ordered:
        end = offset + nbytes(member.data)
        entries[member.name] = _entry(member, offset, end)
        offset = end
    text = _COMPACT.encode(entries).encode()
    text += b" " * (-len(text) % ALIGNMENT)
    return len(text).to_bytes(8, "little") + text


def split(members: Iterable[Member], limit: int) -> list[list[Member]]:
    """Runs whose files, headers included, are within the limit. A larger tensor stands alone."""
    empty = len(header((), TORCH_METADATA)) + ALIGNMENT
    shards: list[list[Member]] = []
    used = 0
    for member in members:
        # No offset in a shard of several tensors has more digits than the limit.
        entry = _COMPACT.encode({member.name: _entry(member, limit, limit)}).encode()
        size = len(entry) + nbytes(member.data)
        if not shards or used + size > limit:
            shards.append([])
            used = empty
        shards[-1].append(member)
        used += size
    return shards


def _entry(member: Member, begin: int, end: int) -> dict[str, Any]:
    return {"dtype": member.dtype, "shape": member.shape, "data_offsets": (begin, end)}
