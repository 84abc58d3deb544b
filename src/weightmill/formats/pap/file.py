"""Takes a .pap apart into its header, its sections and the places of its tensors."""

import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from blake3 import blake3

from weightmill.errors import WeightmillError
from weightmill.formats.pap.header import (
    DTYPES,
    HEADER,
    MAGIC,
    MOST_SECTION_BYTES,
    PLACE,
    SHAPE,
    U32,
    Header,
    aligned,
    data_bytes,
)
from weightmill.formats.pap.tokenizer import damaged
from weightmill.models.decoder.anatomy import MOST_EXPERTS_IN_ALL
from weightmill.models.reading.fields import MOST_LAYERS
from weightmill.sources.checkpoints.files import reading
from weightmill.store.digests import digest_of
from weightmill.tensors.kernels.q8 import BLOCK

MOST_TENSORS = 4 * MOST_EXPERTS_IN_ALL
MOST_NAME_BYTES = 255


class Place(NamedTuple):
    name: str
    shape: tuple[int, int]
    dtype: str
    offset: int
    nbytes: int


@dataclass(frozen=True)
class PapFile:
    header: Header
    mask: bytes
    vocabulary: bytes
    metadata: bytes  # this and the tokenizer are empty in version 1
    tokenizer: bytes
    places: tuple[Place, ...]

    @property
    def header_digest(self) -> str:
        """Of all but the tensors' data."""
        sections = (self.mask, self.vocabulary, self.metadata, self.tokenizer)
        digests = [blake3(section).hexdigest() for section in sections]
        return digest_of(tuple(self.header), list(map(tuple, self.places)), digests)


class _Cursor:
    def __init__(self, file: BinaryIO, size: int, label: str) -> None:
        self.file, self.size, self.label = file, size, label

    def take(self, count: int, what: str) -> bytes:
        data = self.file.read(count) if self.file.tell() + count <= self.size else b""
        if len(data) < count:
            raise self.truncated(what)
        return data

    def unpack(self, form: struct.Struct, what: str) -> tuple[Any, ...]:
        return form.unpack(self.take(form.size, what))

    def count(self, most: int, what: str) -> int:
        (count,) = self.unpack(U32, what)
        if count > most:
            raise damaged(self.label, f"{what} has a length of {count}, over the limit of {most}")
        return int(count)

    def section(self, what: str) -> bytes:
        return self.take(self.count(MOST_SECTION_BYTES, what), what)

    def name(self) -> str:
        what = "a tensor's name"
        return self.take(self.count(MOST_NAME_BYTES, what), what).decode(errors="replace")

    def dtype(self, number: int) -> str:
        if number >= len(DTYPES):
            raise WeightmillError(
                f"{self.label} uses dtype {number}, and this weightmill knows 0 to 2. Upgrade "
                "weightmill, or build the file again."
            )
        return DTYPES[number]

    def truncated(self, what: str) -> WeightmillError:
        return WeightmillError(
            f"{self.label} is truncated: it ends inside {what}. Build or copy it again."
        )

    def expect_end(self, offset: int) -> None:
        if offset != self.size:
            raise damaged(self.label, f"{self.size - offset} bytes follow its last tensor")


def parse(path: Path) -> PapFile:
    """Reads no tensor's data."""
    with reading(path) as (file, size):
        cursor = _Cursor(file, size, str(path))
        header = _header(cursor)
        mask = cursor.take(header.n_layer, "the layer mask")
        vocabulary = cursor.section("the vocabulary")
        if header.version == 1:
            return PapFile(header, mask, vocabulary, b"", b"", _records(cursor, header))
        metadata, tokenizer = cursor.section("the metadata"), cursor.section("the tokenizer")
        return PapFile(header, mask, vocabulary, metadata, tokenizer, _directory(cursor))


def _header(cursor: _Cursor) -> Header:
    if cursor.file.read(len(MAGIC)) != MAGIC:
        raise WeightmillError(f"{cursor.label} is not a .pap file: it does not start with PAP1.")
    cursor.file.seek(0)
    header = Header(*cursor.unpack(HEADER, "the header")[1:])
    if header.version not in (1, 2):
        raise WeightmillError(
            f"{cursor.label} is version {header.version} of .pap, and this weightmill reads 1 and "
            "2. Upgrade weightmill, or build the file again."
        )
    cursor.dtype(header.dtype)
    if header.n_layer > MOST_LAYERS:
        raise damaged(cursor.label, f"{header.n_layer} layers are over the limit of {MOST_LAYERS}")
    return header


def _records(cursor: _Cursor, header: Header) -> tuple[Place, ...]:
    """Version 1. The original writer pads the last q8 block, and only the file's end tells."""
    start, dtype = cursor.file.tell(), DTYPES[header.dtype]
    try:
        return _walk(cursor, dtype, padding_to=1)
    except WeightmillError as short_form:
        if dtype != "q8":
            raise
        cursor.file.seek(start)
        try:
            return _walk(cursor, dtype, padding_to=BLOCK)
        except WeightmillError:
            raise short_form from None


def _walk(cursor: _Cursor, dtype: str, padding_to: int) -> tuple[Place, ...]:
    places = []
    for _ in range(cursor.count(MOST_TENSORS, "the list of tensors")):
        name = cursor.name()
        rows, cols = cursor.unpack(SHAPE, name)
        nbytes = data_bytes(rows * cols + -(rows * cols) % padding_to, dtype)
        offset = cursor.file.tell()
        if offset + nbytes > cursor.size:
            raise cursor.truncated(name)
        places.append(Place(name, (rows, cols), dtype, offset, nbytes))
        cursor.file.seek(offset + nbytes)
    cursor.expect_end(cursor.file.tell())
    return tuple(places)


def _directory(cursor: _Cursor) -> tuple[Place, ...]:
    places = []
    for _ in range(cursor.count(MOST_TENSORS, "the list of tensors")):
        name = cursor.name()
        rows, cols, number, offset = cursor.unpack(PLACE, "the list of tensors")
        dtype = cursor.dtype(number)
        places.append(Place(name, (rows, cols), dtype, offset, data_bytes(rows * cols, dtype)))
    end = cursor.file.tell()
    for place in places:
        if place.offset != aligned(end):
            raise damaged(cursor.label, f"{place.name} lies at {place.offset}, not {aligned(end)}")
        end = place.offset + place.nbytes
        if end > cursor.size:
            raise cursor.truncated(place.name)
    cursor.expect_end(end)
    return tuple(places)
