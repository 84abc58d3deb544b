"""Importance matrices, as llama-imatrix writes them: GGUF, or the older .dat."""

import math
import re
import struct
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path, PureWindowsPath
from typing import BinaryIO

import numpy as np
from blake3 import blake3
from gguf import GGUFValue, GGUFValueType, Keys

from weightmill.errors import Problems, WeightmillError, warn
from weightmill.formats.gguf.architectures import is_quantisable, trimmed
from weightmill.formats.gguf.header import (
    MOST_ENTRIES,
    TensorInfo,
    pack_fields,
    pack_preamble,
    pack_tensor,
    padding,
    read_header,
)
from weightmill.formats.gguf.mixes import EMBEDDINGS, layer_of, stated_count
from weightmill.formats.gguf.model import GgufModel
from weightmill.sources.checkpoints.checkpoint import Checkpoint
from weightmill.sources.checkpoints.files import reading
from weightmill.tensors.recipes.importance import NEGLIGIBLE, Averaged, Telling
from weightmill.tensors.recipes.tensor import Stored, Tensor, constant
from weightmill.tensors.recipes.views import reshape

FILE_NAME = "imatrix.gguf"  # what outputs call the matrix, wherever it lies
SUMS, COUNTS = ".in_sum2", ".counts"
DATASETS, CHUNK_COUNT, CHUNK_SIZE = "imatrix.datasets", "imatrix.chunk_count", "imatrix.chunk_size"
USUAL_CHUNK_TOKENS = 512
LONGEST_NAME = 4096
_NAMES_SHOWN = 4
# The program also records products with views of weights, under names that no tensor has.
_LAYER_WEIGHT = re.compile(r"blk\.[0-9]+\.[\w.]+\.weight")


@dataclass(frozen=True)
class Matrix:
    path: Path
    entries: Mapping[str, Averaged]  # by the name of the model's tensor
    dataset: str  # the last part of the calibration text's path
    chunks: int
    chunk_tokens: int = USUAL_CHUNK_TOKENS

    @property
    def checkpoint(self) -> Checkpoint:
        """The file, in the form in which inputs are watched and recorded."""
        halves = (half for entry in self.entries.values() for half in (entry.sums, entry.counts))
        tensors = {half.name: half for half in halves if isinstance(half, Stored)}
        path = self.path
        shards, sizes = {path.name: tuple(tensors)}, {path.name: path.stat().st_size}
        rest = b"".join(piece for piece in matrix_layout(self) if isinstance(piece, bytes))
        opened = Checkpoint(str(path), path.parent, {}, tensors, shards, {}, (path,))
        return replace(opened, shard_sizes=sizes, header_digest=blake3(rest).hexdigest())

    @property
    def fields(self) -> dict[str, GGUFValue]:
        """What a file says of the matrix that it was quantised with."""
        said = {
            "file": GGUFValue(FILE_NAME, GGUFValueType.STRING),
            "dataset": GGUFValue(self.dataset, GGUFValueType.STRING),
            "entries_count": GGUFValue(len(self.entries), GGUFValueType.UINT32),
            "chunks_count": GGUFValue(self.chunks, GGUFValueType.UINT32),
        }
        return {f"quantize.imatrix.{key}": field for key, field in said.items() if field.value}


def read_matrix(path: Path) -> Matrix:
    """Its values are checked now, and read again by the recipes that use them."""
    with reading(path) as (file, size):
        matrix = _read_gguf(path) if file.read(4) == b"GGUF" else _read_dat(path, file, size)
    problems = Problems()
    for name, entry in matrix.entries.items():
        chunks = (chunk for half in (entry, entry.counts) for chunk in half.chunks())
        if not all(chunk.min() >= 0 and chunk.max() < np.inf for chunk in chunks):
            problems.add(
                f"The importance matrix {path} holds NaN, infinity or a negative value for {name}. "
                "Compute it again, from a model in bf16 or f32."
            )
    problems.raise_if_any()
    return matrix


def matrix_layout(matrix: Matrix) -> Iterator[bytes | Stored]:
    """The matrix as llama-imatrix writes it in GGUF, with no folder in the name of its text."""
    fields = {
        Keys.General.TYPE: GGUFValue("imatrix", GGUFValueType.STRING),
        DATASETS: GGUFValue([matrix.dataset], GGUFValueType.ARRAY),
        CHUNK_COUNT: GGUFValue(matrix.chunks, GGUFValueType.UINT32),
        CHUNK_SIZE: GGUFValue(matrix.chunk_tokens, GGUFValueType.UINT32),
    }
    tensors = [half for entry in matrix.entries.values() for half in (entry.sums, entry.counts)]
    header, offset = [pack_preamble(len(tensors), len(fields)), pack_fields(fields)], 0
    for tensor in tensors:
        header.append(pack_tensor(TensorInfo(tensor.name, "f32", trimmed(tensor.shape), offset)))
        offset += tensor.nbytes + len(padding(tensor.nbytes))
    yield b"".join(header) + padding(sum(map(len, header)))
    for tensor in tensors:
        yield tensor if isinstance(tensor, Stored) else tensor.load().tobytes()
        if gap := padding(tensor.nbytes):
            yield gap


def importance_of(matrix: Matrix, model: GgufModel) -> dict[str, Averaged]:
    """The entries of the model's tensors, but for those of zeros. Refuses another model's."""
    shapes = {tensor.name: tensor.shape for tensor in model.tensors}
    found, faults = {}, []
    for name, entry in matrix.entries.items():
        if name not in shapes:
            if _LAYER_WEIGHT.fullmatch(name):
                faults.append(f"it has an entry for {name}, which this model lacks")
        elif is_quantisable(model.architecture, name, shapes[name]):
            wanted = math.prod(_entry_shape(shapes[name]))
            if entry.size == wanted:
                found[name] = entry
            elif name not in EMBEDDINGS:
                faults.append(f"its entry for {name} has {entry.size} values, not {wanted}")
    if not faults and not found:
        faults.append(f"none of its entries, such as {next(iter(matrix.entries))}, fits a tensor")
    if faults:
        more = f", and {len(faults) - 1} more entries do not fit" if faults[1:] else ""
        raise WeightmillError(
            f"The importance matrix {matrix.path} is that of another model: {faults[0]}{more}. "
            "Use this model's own, or set calibration=TEXT to compute it."
        )
    telling = {n: e for n, e in found.items() if any(c.max() >= NEGLIGIBLE for c in e.chunks())}
    if not telling:
        raise WeightmillError(
            f"The importance matrix {matrix.path} holds only zeros. Compute it again, or set "
            "calibration=TEXT."
        )
    return telling


def unreachable(model: GgufModel) -> set[str]:
    """The tensors that llama-imatrix does not measure, whatever the text."""
    names = {tensor.name for tensor in model.tensors}
    layers = stated_count(model, Keys.LLM.BLOCK_COUNT)
    run = layers - stated_count(model, Keys.LLM.NEXTN_PREDICT_LAYERS)
    with_own_keys = run - stated_count(model, Keys.Attention.SHARED_KV_LAYERS)

    def is_reached(name: str) -> bool:
        is_key_or_value = name.endswith((".attn_k.weight", ".attn_v.weight"))
        is_replaced = ".attn_kv_b." in name and name.replace("_kv_b.", "_k_b.") in names
        is_run = 0 <= layer_of(name) < (with_own_keys if is_key_or_value else run)
        return is_run and not is_replaced and ".indexer" not in name

    return {name for name in names if not is_reached(name)}


def rows_of(entry: Averaged, shape: tuple[int, ...]) -> Tensor:
    """The entry with one row for each matrix of a tensor of this shape."""
    rows = reshape(entry, _entry_shape(shape))
    return Telling(entry.name, rows.dtype, rows.shape, rows)


def report_gaps(entries: Mapping[str, Averaged], wanted: Collection[str]) -> None:
    """Warn of those among the `wanted` tensors that the matrix says little or nothing of."""
    if missing := [name for name in wanted if name not in entries]:
        warn(
            f"The importance matrix has no entry for {listed(missing)}, or one of zeros. "
            "Such a tensor is quantised as it would be without a matrix."
        )
    if partial := [n for n in wanted if n in entries and not entries[n].counts.load().all()]:
        warn(
            f"No token of the calibration text reached some experts of {listed(partial)}, so all "
            "their inputs weigh alike. A longer and more varied text would reach them."
        )


def listed(names: Iterable[str]) -> str:
    names = list(names)
    more = f" and {len(names) - _NAMES_SHOWN} more" if names[_NAMES_SHOWN:] else ""
    return ", ".join(names[:_NAMES_SHOWN]) + more


def _entry_shape(shape: tuple[int, ...]) -> tuple[int, int]:
    return (shape[-3] if len(shape) > 2 else 1, shape[-1])


def _unsound(path: Path, fault: str) -> WeightmillError:
    return WeightmillError(
        f"{path} is not an importance matrix from llama-imatrix: {fault}. For a text from which to "
        "compute one, set calibration instead."
    )


def dataset_name(dataset: str) -> str:
    """The text's name without its folder, on any system. llama-quantize keeps 127 bytes."""
    return PureWindowsPath(dataset).name.encode(errors="replace")[:127].decode(errors="ignore")


def _read_gguf(path: Path) -> Matrix:
    header = read_header(path)
    infos = {info.name: info for info in header.tensors}
    entries = {}
    for name in sorted({n.rpartition(".")[0] for n in infos if n.endswith((SUMS, COUNTS))}):
        sums, counts = infos.get(name + SUMS), infos.get(name + COUNTS)
        if sums is None or counts is None or {sums.encoding, counts.encoding} != {"f32"}:
            raise _unsound(path, f"{name} lacks its sums or its counts in f32")
        shape = (math.prod(sums.shape[:-1]), sums.shape[-1])
        if math.prod(counts.shape) != shape[0]:
            raise _unsound(path, f"{name} does not have one count for each row of sums")
        entries[name] = Averaged(
            name,
            "F32",
            shape,
            Stored(sums.name, "F32", shape, str(path), sums.offset),
            Stored(counts.name, "F32", (shape[0], 1), str(path), counts.offset),
        )
    if not entries:
        raise _unsound(path, f"it holds no tensor whose name ends in {SUMS}")
    datasets = header.fields.get(DATASETS)
    numbers = map(header.fields.get, (CHUNK_COUNT, CHUNK_SIZE))
    chunks, tokens = (n if type(n) is int and 0 < n < 1 << 32 else 0 for n in numbers)
    return Matrix(
        path,
        entries,
        dataset_name(datasets[0]) if isinstance(datasets, list) and datasets else "",
        chunks,
        tokens or USUAL_CHUNK_TOKENS,
    )


def _read_dat(path: Path, file: BinaryIO, size: int) -> Matrix:
    def number(least: int, most: int) -> int:
        data = file.read(4)
        if len(data) < 4 or not least <= (value := int(struct.unpack("<i", data)[0])) <= most:
            raise _unsound(path, "it is neither a GGUF file nor a whole .dat file")
        return value

    def text() -> str:
        return file.read(number(0, LONGEST_NAME)).decode(errors="replace")

    file.seek(0)
    entries = {}
    for _ in range(number(1, MOST_ENTRIES)):
        name, calls = text(), number(0, 1 << 31)
        shape = (1, number(1, (size - file.tell()) // 4 - 1))
        sums = Stored(name + SUMS, "F32", shape, str(path), file.tell())
        counts = constant(name + COUNTS, np.full((1, 1), calls or 1, np.float32))
        entries[name] = Averaged(name, "F32", shape, sums, counts)
        file.seek(file.tell() + sums.nbytes)
    if file.tell() == size:  # The oldest files end here.
        return Matrix(path, entries, "", 0)
    chunks = number(0, 1 << 31)
    return Matrix(path, entries, dataset_name(text()), chunks)
