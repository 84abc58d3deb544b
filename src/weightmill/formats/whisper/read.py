"""Reads ggml-model.bin back, without loading its tensors."""

import math
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from weightmill.errors import WeightmillError
from weightmill.formats.contents import Contents, Entry, Weight
from weightmill.formats.whisper.write import CONV_BIASES, FILE_TYPES, HEADER_FIELDS, MAGIC
from weightmill.sources.checkpoints.files import reading
from weightmill.tensors.recipes.ggml import decode_blocks
from weightmill.tensors.recipes.tensor import Tensor

MOST_TOKENS = 1 << 20
MOST_TENSORS = 1 << 16
LONGEST_TEXT = 1 << 16
# By ggml's number: every type that whisper-quantize writes, so that its files can be compared too.
ENCODINGS = {0: "f32", 1: "f16", 2: "q4_0", 3: "q4_1", 6: "q5_0", 7: "q5_1", 8: "q8_0"}
ENCODINGS |= {10: "q2_k", 11: "q3_k", 12: "q4_k", 13: "q5_k", 14: "q6_k"}
DTYPES = {number: dtype for dtype, number in FILE_TYPES.items()}


@dataclass(frozen=True)
class _Cursor:
    path: Path
    file: BinaryIO
    size: int

    def damaged(self, reason: str) -> WeightmillError:
        return WeightmillError(f"{self.path} is not a sound whisper.cpp model: {reason}.")

    def skip(self, count: int, what: str) -> int:
        """Step over `count` bytes, and return where they start."""
        start = self.file.tell()
        if count > self.size - start:
            raise self.damaged(f"it ends inside {what}")
        self.file.seek(start + count)
        return start

    def take(self, count: int, what: str) -> bytes:
        if len(data := self.file.read(count)) < count:
            raise self.damaged(f"it ends inside {what}")
        return data

    def number(self, what: str, least: int = 1, most: int = (1 << 31) - 1) -> int:
        value: int = struct.unpack("<i", self.take(4, what))[0]
        if not least <= value <= most:
            raise self.damaged(f"{what} is {value}, outside {least} to {most}")
        return value


def read(path: Path) -> Contents:
    with reading(path) as (file, size):
        cursor = _Cursor(path, file, size)
        if file.read(4) != struct.pack("<i", MAGIC):
            raise cursor.damaged("it does not start with ggml's magic number")
        sizes = {field: cursor.number(field) for field in HEADER_FIELDS}
        file_type = cursor.number("the file type", least=0)
        bins, frequencies = cursor.number("the filter count"), cursor.number("a filter's length")
        cursor.skip(4 * bins * frequencies, "the mel filters")
        tokens = tuple(
            cursor.take(cursor.number("a token's length", 0, LONGEST_TEXT), "a token")
            for _ in range(cursor.number("the token count", 0, MOST_TOKENS))
        )
        entries, weights = [], {}
        for entry, offset in _tensors(cursor):
            if entry.name in weights:
                raise cursor.damaged(f"it holds {entry.name!r} twice")
            entries.append(entry)
            weights[entry.name] = Weight(_values(path, entry, offset), entry.encoding)
    metadata = {**sizes, "dtype": DTYPES.get(file_type, str(file_type))}
    return Contents("whisper", metadata, tuple(entries), weights, tokens)


def _tensors(cursor: _Cursor) -> Iterator[tuple[Entry, int]]:
    for _ in range(MOST_TENSORS + 1):
        if cursor.file.tell() == cursor.size:
            return
        rank = cursor.number("a tensor's rank", most=4)
        length = cursor.number("the length of a tensor's name", most=LONGEST_TEXT)
        type_ = cursor.number("a tensor's type", least=0)
        shape = tuple(cursor.number("a tensor's dimension") for _ in range(rank))[::-1]
        name = cursor.take(length, "a tensor's name").decode(errors="replace")
        if type_ not in ENCODINGS:
            raise cursor.damaged(f"{name!r} has the unknown type {type_}")
        values, nbytes = GGML_QUANT_SIZES[GGMLQuantizationType(type_)]
        if shape[-1] % values:
            raise cursor.damaged(f"the rows of {name!r} are not whole blocks of {values}")
        entry = Entry(name, ENCODINGS[type_], shape, math.prod(shape) // values * nbytes)
        yield entry, cursor.skip(entry.nbytes, repr(name))
    raise cursor.damaged(f"it has more than {MOST_TENSORS} tensors")


def _values(path: Path, entry: Entry, offset: int) -> Tensor:
    shape = (math.prod(entry.shape),) if entry.name in CONV_BIASES else entry.shape
    return decode_blocks(entry.name, str(path), offset, shape, entry.encoding)
