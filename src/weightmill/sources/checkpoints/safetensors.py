"""The header of a safetensors file: its length as a u64, then JSON that places each tensor.

The safetensors library does not reveal offsets, and needs the whole file on disk to read a header.
"""

import reprlib
import sys
from pathlib import Path
from typing import Any, BinaryIO

from weightmill.dtypes import NUMPY
from weightmill.errors import WeightmillError
from weightmill.sources.checkpoints.files import is_unicode, parse_object, reading
from weightmill.tensors.recipes.tensor import Stored

LENGTH_BYTES = 8
MAX_HEADER_BYTES = 100_000_000  # the format's own limit
MAX_AXES = 16
MAX_AXIS_LENGTH = 1 << 40

_ITEM_SIZES = {name: dtype.itemsize for name, dtype in NUMPY.items()}
_REMEDY = "Download or copy it again."


def read_header(path: Path) -> dict[str, Stored]:
    """The file's tensors, in the order of their data."""
    with reading(path) as (file, size):
        return read_safetensors(file, size, str(path), str(path))[0]


def read_safetensors(
    file: BinaryIO, size: int, label: str, path: str
) -> tuple[dict[str, Stored], Any]:
    """The tensors and the metadata of the file that is, or will be, at `path`."""
    length = _header_length(file.read(LENGTH_BYTES), size, label)
    entries = parse_object(file.read(length), f"The header of {label}")
    metadata = entries.pop("__metadata__", None)
    return _placed(entries, LENGTH_BYTES + length, size, label, path), metadata


def _header_length(start: bytes, file_size: int, label: str) -> int:
    if len(start) < LENGTH_BYTES:
        raise WeightmillError(f"{label} is truncated: it has only {file_size} bytes. {_REMEDY}")
    length = int.from_bytes(start[:LENGTH_BYTES], "little")
    if length > MAX_HEADER_BYTES:
        raise WeightmillError(
            f"{label} declares a header of {length:,} bytes, over the limit of 100 MB. It is "
            f"damaged, or not a safetensors file. {_REMEDY}"
        )
    if LENGTH_BYTES + length > file_size:
        raise WeightmillError(f"{label} is truncated: it ends inside its header. {_REMEDY}")
    return length


def _placed(
    entries: dict[str, Any], data_start: int, file_size: int, label: str, path: str
) -> dict[str, Stored]:
    if not is_unicode("".join(entries)):
        raise WeightmillError(f"{label} has a tensor name that is not Unicode. {_REMEDY}")
    spans = sorted(_span(name, entry, label) for name, entry in entries.items())

    tensors = {}
    shapes: dict[tuple[int, ...], tuple[int, ...]] = {}  # 200,000 tensors may share a dozen
    position, previous = 0, ""
    for begin, end, name, dtype, shape in spans:
        if data_start + end > file_size:
            raise WeightmillError(
                f"{label} is truncated, or the offsets of {name} are out of range: the tensor "
                f"ends at byte {data_start + end:,}, and the file has {file_size:,}. {_REMEDY}"
            )
        if begin < position:
            raise WeightmillError(
                f"{label} is damaged: the offsets of {name} overlap those of {previous}. {_REMEDY}"
            )
        shape = shapes.setdefault(shape, shape)
        tensors[name] = Stored(name, sys.intern(dtype), shape, path, data_start + begin)
        position, previous = end, name
    # A name that the header gives twice shows here too, as the bytes of its first tensor.
    unclaimed = file_size - data_start - sum(span[1] - span[0] for span in spans)
    if unclaimed:
        raise WeightmillError(
            f"{label} is damaged: {unclaimed:,} of its bytes belong to no tensor. {_REMEDY}"
        )
    return tensors


def _span(name: str, entry: Any, label: str) -> tuple[int, int, str, str, tuple[int, ...]]:
    try:
        dtype, shape, (begin, end) = entry["dtype"], entry["shape"], entry["data_offsets"]
    except (KeyError, TypeError, ValueError):
        raise _bad_entry(label, name, "lacks a dtype, a shape or two offsets") from None
    if type(dtype) is not str or dtype not in _ITEM_SIZES:
        raise WeightmillError(
            f"{name} in {label} has the dtype {reprlib.repr(dtype)}. "
            f"Those supported are {', '.join(NUMPY)}."
        )
    if type(shape) is not list or len(shape) > MAX_AXES:
        raise _bad_entry(label, name, f"has a shape that is not a list of up to {MAX_AXES} axes")
    nbytes = _ITEM_SIZES[dtype]
    for length in shape:
        if type(length) is not int or not 0 <= length <= MAX_AXIS_LENGTH:
            raise _bad_entry(label, name, f"has the impossible shape {reprlib.repr(shape)}")
        nbytes *= length
    if type(begin) is not int or type(end) is not int or not 0 <= begin <= end < 1 << 64:
        raise _bad_entry(label, name, f"has out-of-range offsets {reprlib.repr([begin, end])}")
    if end - begin != nbytes:
        raise _bad_entry(
            label,
            name,
            f"has offsets {[begin, end]}, which are out of range for the {nbytes:,} bytes of "
            f"{dtype} {shape}",
        )
    return begin, end, name, dtype, tuple(shape)


def _bad_entry(label: str, name: str, fault: str) -> WeightmillError:
    return WeightmillError(f"{label} is damaged: its entry {name} {fault}. {_REMEDY}")
