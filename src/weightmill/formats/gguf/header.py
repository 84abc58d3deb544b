"""The bytes of a GGUF header: typed fields, then a table of tensors.

The gguf package names and types the fields, but packs and parses arrays an element at a time,
which takes seconds for a vocabulary, and its reader has no limits.
"""

import math
import struct
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from gguf import (
    GGML_QUANT_SIZES,
    GGUF_DEFAULT_ALIGNMENT,
    GGUF_MAGIC,
    GGUF_VERSION,
    GGMLQuantizationType,
    GGUFValue,
    GGUFValueType,
    Keys,
)

from weightmill.errors import WeightmillError
from weightmill.sources.checkpoints.files import reading

MOST_HEADER_BYTES = 64 << 20
MOST_ENTRIES = 1 << 16  # fields, and tensors
MOST_STRINGS = 1 << 21
MOST_AXES = 4
LONGEST_AXIS = 1 << 24

_NUMBERS = {
    GGUFValueType.UINT8: "<u1",
    GGUFValueType.INT8: "<i1",
    GGUFValueType.UINT16: "<u2",
    GGUFValueType.INT16: "<i2",
    GGUFValueType.UINT32: "<u4",
    GGUFValueType.INT32: "<i4",
    GGUFValueType.UINT64: "<u8",
    GGUFValueType.INT64: "<i8",
    GGUFValueType.FLOAT32: "<f4",
    GGUFValueType.FLOAT64: "<f8",
    GGUFValueType.BOOL: "?",
}
_LENGTH = struct.Struct("<Q")


@dataclass(frozen=True)
class TensorInfo:
    name: str
    encoding: str  # ggml's name for the type, in lower case
    shape: tuple[int, ...]  # slowest axis first; the file lists them the other way round
    offset: int  # when writing, from the start of the data; when read, from that of the file

    @property
    def nbytes(self) -> int:
        values, size = GGML_QUANT_SIZES[GGMLQuantizationType[self.encoding.upper()]]
        return math.prod(self.shape) // values * size


@dataclass(frozen=True)
class Header:
    version: int
    fields: Mapping[str, Any]  # arrays of numbers are NumPy's, and those of strings are lists
    tensors: tuple[TensorInfo, ...]
    extents: Mapping[str, range] = field(default_factory=dict)  # of each field, in the file


@dataclass
class Copied(GGUFValue):
    """A field of another file. It is written as the bytes that it was, which may not be UTF-8."""

    data: bytes = b""  # with its key


def padding(length: int, alignment: int = GGUF_DEFAULT_ALIGNMENT) -> bytes:
    return bytes(-length % alignment)


def pack_preamble(tensors: int, fields: int) -> bytes:
    return struct.pack("<IIQQ", GGUF_MAGIC, GGUF_VERSION, tensors, fields)


def pack_fields(fields: Mapping[str, GGUFValue]) -> bytes:
    return b"".join(
        value.data if isinstance(value, Copied) else _strings([key]) + _typed(value)
        for key, value in fields.items()
    )


def pack_tensor(info: TensorInfo) -> bytes:
    kind, axes = GGMLQuantizationType[info.encoding.upper()], len(info.shape)
    numbers = struct.pack(f"<I{axes}QIQ", axes, *reversed(info.shape), kind, info.offset)
    return _strings([info.name]) + numbers


def _strings(texts: Iterable[str]) -> bytes:
    # `join` would hold a second copy of every token at once, and 80 bytes beside each.
    packed, length = bytearray(), _LENGTH.pack
    for data in map(str.encode, texts):
        packed += length(len(data))
        packed += data
    return bytes(packed)


def _typed(field: GGUFValue) -> bytes:
    if field.type != GGUFValueType.ARRAY:
        return struct.pack("<I", field.type) + _values([field.value], field.type)
    kind = GGUFValueType.get_type(field.value[0]) if field.sub_type is None else field.sub_type
    return struct.pack("<IIQ", field.type, kind, len(field.value)) + _values(field.value, kind)


def _values(values: Any, kind: GGUFValueType) -> bytes:
    if kind == GGUFValueType.STRING:
        return _strings(values)
    return np.fromiter(values, _NUMBERS[kind], len(values)).tobytes()


def read_header(path: Path) -> Header:
    """The header, checked against the size of the file."""
    with reading(path) as (file, size):
        try:
            return _Parser(file, size).header()
        except _Damaged as fault:
            raise damaged(path, str(fault)) from None


def copied_fields(path: Path, header: Header) -> dict[str, GGUFValue]:
    """The header's fields, with their types and their bytes."""
    fields: dict[str, GGUFValue] = {}
    with reading(path) as (file, _):
        for key, extent in header.extents.items():
            file.seek(extent.start)
            data = file.read(len(extent))
            kinds = np.frombuffer(data[8 + _LENGTH.unpack_from(data)[0] :][:8].ljust(8), "<u4")
            kind = GGUFValueType(kinds[0])
            sub_type = GGUFValueType(kinds[1]) if kind == GGUFValueType.ARRAY else None
            fields[key] = Copied(header.fields[key], kind, sub_type, data)
    return fields


def damaged(path: Path, fault: str) -> WeightmillError:
    return WeightmillError(f"{path} is not a sound GGUF file: {fault}. Build or copy it again.")


class _Damaged(Exception):
    pass


class _Parser:
    def __init__(self, file: BinaryIO, size: int) -> None:
        self._file, self._size = file, size
        self._bytes_left = min(size, MOST_HEADER_BYTES)
        self._strings_left = MOST_STRINGS

    def header(self) -> Header:
        magic, version, tensor_count, field_count = self._numbers("<IIQQ")
        if magic != GGUF_MAGIC:
            raise _Damaged("it does not start with GGUF")
        if version not in (2, GGUF_VERSION):
            raise _Damaged(f"its version is {version}, and only little-endian 2 and 3 are read")
        if max(tensor_count, field_count) > MOST_ENTRIES:
            raise _Damaged(f"it has more fields or tensors than the limit of {MOST_ENTRIES}")
        fields, extents = {}, {}
        for _ in range(field_count):
            first, key = self._file.tell(), self._string()
            fields[key] = self._field()
            extents[key] = range(first, self._file.tell())
        listed = [self._tensor() for _ in range(tensor_count)]
        if len(fields) < field_count or len({info.name for info in listed}) < tensor_count:
            raise _Damaged("two fields or two tensors have the same name")
        alignment = fields.get(Keys.General.ALIGNMENT, GGUF_DEFAULT_ALIGNMENT)
        if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
            raise _Damaged("its alignment is no power of two")
        start = -(-self._file.tell() // alignment) * alignment
        end = 0
        for info in sorted(listed, key=lambda info: info.offset):
            if info.offset < end or info.offset % alignment:
                raise _Damaged(f"{info.name!r:.80} is misaligned, or overlaps another tensor")
            end = info.offset + info.nbytes
            if start + end > self._size:
                raise _Damaged(f"it is truncated inside {info.name!r:.80}")
        placed = [TensorInfo(i.name, i.encoding, i.shape, start + i.offset) for i in listed]
        return Header(version, fields, tuple(placed), extents)

    def _bytes(self, count: int) -> bytes:
        self._bytes_left -= count
        if self._bytes_left < 0 or len(data := self._file.read(count)) < count:
            raise _Damaged(
                f"its header is truncated, or over the limit of {MOST_HEADER_BYTES >> 20} MiB"
            )
        return data

    def _numbers(self, layout: str) -> tuple[int, ...]:
        return struct.unpack(layout, self._bytes(struct.calcsize(layout)))

    def _string(self) -> str:
        return self._bytes(_LENGTH.unpack(self._bytes(8))[0]).decode(errors="replace")

    def _field(self) -> Any:
        (kind,) = self._numbers("<I")
        if kind == GGUFValueType.ARRAY:
            return self._array(*self._numbers("<IQ"))
        return self._string() if kind == GGUFValueType.STRING else self._array(kind, 1).item()

    def _array(self, kind: int, count: int) -> Any:
        if kind == GGUFValueType.STRING:
            self._strings_left -= count
            if self._strings_left < 0:
                raise _Damaged(f"it has more strings than the limit of {MOST_STRINGS}")
            return [self._string() for _ in range(count)]
        if kind not in _NUMBERS:
            raise _Damaged(f"a field has type {kind}, which is unknown or a nested array")
        dtype = np.dtype(_NUMBERS[GGUFValueType(kind)])
        return np.frombuffer(self._bytes(count * dtype.itemsize), dtype)

    def _tensor(self) -> TensorInfo:
        name = self._string()
        (axes,) = self._numbers("<I")
        if not 1 <= axes <= MOST_AXES:
            raise _Damaged(f"{name!r:.80} has {axes} axes")
        *lengths, kind, offset = self._numbers(f"<{axes}QIQ")
        if kind not in GGML_QUANT_SIZES:
            raise _Damaged(f"{name!r:.80} has type {kind}, which the gguf package does not know")
        encoding = GGMLQuantizationType(kind)
        if min(lengths) < 1 or lengths[0] % GGML_QUANT_SIZES[encoding][0]:
            raise _Damaged(f"{name!r:.80} is empty, or its rows are not whole blocks")
        if max(lengths) > LONGEST_AXIS:
            raise _Damaged(f"{name!r:.80} has an axis over the limit of {LONGEST_AXIS}")
        return TensorInfo(name, encoding.name.lower(), tuple(reversed(lengths)), offset)
