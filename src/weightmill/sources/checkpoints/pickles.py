"""Files written by `torch.save`, as lazy tensors that point into them.

The pickle goes through the unpickler behind `torch.load(weights_only=True)`, which runs no code,
with empty stand-ins for the storages. `torch.load` itself will not do: it gives no offsets for the
legacy format, and for a zip it predicts them, wrongly if another program has repacked the archive.
"""

import io
import re
import struct
import warnings
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pickle import UnpicklingError
from typing import Any, BinaryIO

from weightmill.errors import WeightmillError, needs_verify_extra
from weightmill.sources.checkpoints.files import is_unicode
from weightmill.tensors.recipes.strided import extent, view
from weightmill.tensors.recipes.tensor import Tensor

MAX_PICKLE_BYTES = 100_000_000  # names and shapes; the weights lie outside the pickle
MAX_WRAPPERS = 4

_WRAPPERS = ("state_dict", "model_state_dict", "model", "module")
_ZIP_SIGNATURE = b"PK\x03\x04"
_ZIP_LOCAL_HEADER = struct.Struct("<4s22xHH")  # signature, lengths of the name and the extra field
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_LEGACY_COUNT_BYTES = 8  # each storage opens with its number of elements
_DTYPES = {
    "float64": "F64",
    "float32": "F32",
    "float16": "F16",
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2": "F8_E5M2",
    "float8_e8m0fnu": "F8_E8M0",
    "bool": "BOOL",
    "complex64": "C64",
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
}
_SAVE_AGAIN = "Where you trust it, load it with torch and save its state dict as safetensors."


@dataclass
class _Storages:
    """Hands the unpickler an empty stand-in for each storage, and remembers which is which."""

    nbytes: dict[str, int] = field(default_factory=dict)
    keys: dict[Any, str] = field(default_factory=dict)  # stand-in -> its name in the file

    def stand_in(self, saved: tuple[Any, ...]) -> Any:
        import torch

        _, kind, key, _, count, *legacy_view = saved
        if any(legacy_view):
            raise UnpicklingError("it holds storage views from before torch 0.4")
        dtype = torch.uint8 if kind is torch.UntypedStorage else kind.dtype
        untyped: Any = torch.UntypedStorage
        storage = untyped(count * dtype.itemsize, device="meta")
        self.nbytes.setdefault(key, storage.nbytes())
        self.keys[storage] = key
        typed: Any = torch.storage.TypedStorage
        return typed(wrap_storage=storage, dtype=dtype, _internal=True)


def read_pickle(file: BinaryIO, size: int, label: str, path: str) -> dict[str, Tensor]:
    """The tensors of the file that is, or will be, at `path`."""
    try:
        import torch  # noqa: F401
    except ImportError:
        raise needs_verify_extra(f"Reading the torch pickle {label}") from None

    storages = _Storages()
    is_zip = file.read(len(_ZIP_SIGNATURE)) == _ZIP_SIGNATURE
    file.seek(0)
    try:
        saved, spans = (_read_zip if is_zip else _read_legacy)(file, storages, label)
    except WeightmillError:
        raise
    except Exception as error:  # a damaged pickle can make torch raise anything
        raise _unreadable(label, error) from None
    if any(not 0 <= span.start <= span.stop <= size for span in spans.values()):
        raise WeightmillError(f"{label} is truncated. Download or copy it again.")
    places = {storage: spans[key] for storage, key in storages.keys.items() if key in spans}
    return {
        name: _locate(name, tensor, places, label, path)
        for name, tensor in _state_dict(saved, label).items()
    }


def _unpickle(file: BinaryIO, storages: _Storages) -> Any:
    from torch import _weights_only_unpickler

    unpickler: Any = _weights_only_unpickler.Unpickler(file, encoding="utf-8")
    unpickler.persistent_load = storages.stand_in
    with warnings.catch_warnings(action="ignore"):
        return unpickler.load()


def _read_zip(file: BinaryIO, storages: _Storages, label: str) -> tuple[Any, dict[str, range]]:
    with zipfile.ZipFile(file) as archive:
        records = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}

        def small_record(name: str) -> bytes:
            if records[name].file_size > MAX_PICKLE_BYTES:
                raise WeightmillError(f"The {name} in {label} is over the limit of 100 MB.")
            return archive.read(records[name])

        if "constants.pkl" in records:
            raise WeightmillError(f"{label} is a TorchScript program. {_SAVE_AGAIN}")
        if "byteorder" in records and small_record("byteorder") != b"little":
            raise WeightmillError(f"{label} is big-endian. {_SAVE_AGAIN}")
        saved = _unpickle(io.BytesIO(small_record("data.pkl")), storages)

    spans = {}
    for key in storages.nbytes:
        entry = records[f"data/{key}"]
        if entry.compress_type != zipfile.ZIP_STORED:
            raise WeightmillError(f"{label} was compressed after torch saved it. {_SAVE_AGAIN}")
        file.seek(entry.header_offset)
        signature, *lengths = _ZIP_LOCAL_HEADER.unpack(file.read(_ZIP_LOCAL_HEADER.size))
        if signature != _ZIP_SIGNATURE:
            raise zipfile.BadZipFile(f"storage {key} is not where the archive lists it")
        start = entry.header_offset + _ZIP_LOCAL_HEADER.size + sum(lengths)
        spans[key] = range(start, start + entry.file_size)
    return saved, spans


def _read_legacy(file: BinaryIO, storages: _Storages, label: str) -> tuple[Any, dict[str, range]]:
    """Five pickles: magic, version, platform, the object, the storages' order. Then storages."""
    if _unpickle(file, storages) != _LEGACY_MAGIC:
        raise UnpicklingError("it lacks torch's signature")
    _unpickle(file, storages)
    _unpickle(file, storages)
    saved, order = _unpickle(file, storages), _unpickle(file, storages)
    spans, position = {}, file.tell()
    for key in order:
        start = position + _LEGACY_COUNT_BYTES
        position = start + storages.nbytes[key]
        spans[key] = range(start, position)
    return saved, spans


def _unreadable(label: str, error: Exception) -> WeightmillError:
    code = re.search(r"GLOBAL (\S+) (was not an allowed|whose module)", str(error))
    if code:
        return WeightmillError(
            f"{label} is a pickle that would run code ({code[1][:200]}), and a checkpoint's code "
            f"is never run. {_SAVE_AGAIN}"
        )
    return WeightmillError(
        f"{label} is truncated, damaged or not a torch checkpoint ({type(error).__name__}: "
        f"{' '.join(str(error).split())[:200]}). Download or copy it again."
    )


def _state_dict(saved: Any, label: str) -> dict[str, Any]:
    import torch

    for _ in range(MAX_WRAPPERS):
        if isinstance(saved, dict):
            saved = next((saved[k] for k in _WRAPPERS if isinstance(saved.get(k), dict)), saved)
    entries = saved if isinstance(saved, dict) else {}
    tensors = {name: value for name, value in entries.items() if isinstance(value, torch.Tensor)}
    if not tensors or not all(isinstance(name, str) and is_unicode(name) for name in tensors):
        keys = ", ".join([ascii(key[:40]) for key in entries if isinstance(key, str)][:8])
        raise WeightmillError(
            f"{label} holds no state dict, at its top or under {', '.join(_WRAPPERS)}. Its keys "
            f"are: {keys or 'none'}. Save the model with torch.save(model.state_dict(), ...)."
        )
    return tensors


def _locate(name: str, tensor: Any, places: Mapping[Any, range], label: str, path: str) -> Tensor:
    import torch

    dtype = _DTYPES.get(str(tensor.dtype).removeprefix("torch."))
    plain = tensor.layout == torch.strided and not (
        tensor.is_nested or tensor.is_neg() or tensor.is_conj()
    )
    if dtype is None or not plain or tensor.untyped_storage() not in places:
        raise WeightmillError(
            f"{name} in {label} is not a plain dense tensor with values in the file "
            f"({tensor.dtype}, {tensor.layout}). Save the model's floating-point weights."
        )
    shape, strides, span = tuple(tensor.shape), tensor.stride(), places[tensor.untyped_storage()]
    length = extent(shape, strides) * tensor.element_size()
    start = span.start + (tensor.storage_offset() * tensor.element_size() if length else 0)
    if min(strides, default=0) < 0 or not span.start <= start <= span.stop - length:
        raise WeightmillError(
            f"{label} is damaged: {name} is out of range of its storage. Download or copy it again."
        )
    return view(name, dtype, shape, strides, path, start)
