"""Reads output/experts back, from any of its layouts."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from weightmill.dtypes import NUMPY
from weightmill.errors import WeightmillError
from weightmill.formats.contents import Contents, Entry, Weight
from weightmill.formats.experts.folder import (
    BLOB_SUMMARY,
    Dims,
    blob_file,
    buffer_file,
    buffer_index,
)
from weightmill.sources.checkpoints.experts import PARTS, PROJECTIONS, canonical_name
from weightmill.sources.checkpoints.files import read_json, reading
from weightmill.sources.checkpoints.names import SPLIT_META
from weightmill.sources.checkpoints.packed import expert_file, packed, read_split_meta
from weightmill.sources.checkpoints.safetensors import read_header
from weightmill.tensors.kernels.affine import BITS, GROUP_SIZES
from weightmill.tensors.recipes.tensor import Stored

# An expert's tensors, by `<projection>.<part>`.
Expert = Mapping[str, Stored]


def layouts(path: Path) -> tuple[str, ...]:
    """Those of files, buffers and blobs that the folder holds."""
    present = {
        "files": any(path.glob("layer*_expert*.safetensors")),
        "buffers": (path / "compute_buffers").is_dir(),
        "blobs": (path / "blobs").is_dir(),
    }
    return tuple(kind for kind, found in present.items() if found)


def read(path: Path, layout: str | None = None) -> Contents:
    """The experts in one layout: by default, the first that the folder holds."""
    layers, dims = _meta(path)
    held = layouts(path)
    if not held or (layout or held[0]) not in held:
        raise WeightmillError(f"{path} holds no expert {layout or 'data'}. Build it again.")
    reader = {"files": _files, "buffers": _buffers, "blobs": _blob}[layout or held[0]]
    encoding = f"affine{dims.bits}"
    entries, weights = [], {}
    for layer in layers:
        for number, expert in enumerate(reader(path, layer, dims)):
            stem = expert_file(layer, number).removesuffix(".safetensors")
            entries += [
                Entry(f"{stem}.{name}", tensor.dtype.lower(), tensor.shape, tensor.nbytes)
                for name, tensor in expert.items()
            ]
            for projection in PROJECTIONS:
                if any(f"{projection}.{part}" in expert for part in PARTS):
                    weight, scales, biases = _parts(expert, projection, dims)
                    values = packed(weight, scales, biases, dims.matrix(projection)[1], {})
                    weights[canonical_name(layer, number, projection)] = Weight(values, encoding)
    metadata = {"moe_layers": layers, **dims._asdict(), "layouts": list(held)}
    return Contents("experts", metadata, tuple(entries), weights)


def _meta(path: Path) -> tuple[list[int], Dims]:
    layers, sizes = read_split_meta(path)
    dims = Dims(*(sizes.get(field, 0) for field in Dims._fields))
    if min(dims) <= 0 or dims.bits not in BITS or dims.group_size not in GROUP_SIZES:
        raise _damaged(path / SPLIT_META, f"its dims must give {', '.join(Dims._fields)}")
    return layers, dims


def _parts(expert: Expert, projection: str, dims: Dims) -> Iterator[Stored]:
    for part in PARTS:
        tensor, shape = expert.get(f"{projection}.{part}"), dims.stored(projection, part)
        if tensor is None or tensor.shape != shape or (part == "weight") != (tensor.dtype == "U32"):
            where = Path((tensor or next(iter(expert.values()))).path)
            raise _damaged(where, f"it needs {projection}.{part} of shape {list(shape)}")
        yield tensor


def _files(path: Path, layer: int, dims: Dims) -> Iterator[Expert]:
    for expert in range(dims.num_experts):
        yield read_header(path / expert_file(layer, expert))


def _buffers(path: Path, layer: int, dims: Dims) -> list[Expert]:
    experts: list[dict[str, Stored]] = [{} for _ in range(dims.num_experts)]
    for projection in PROJECTIONS:
        index = path / buffer_index(layer, projection)
        if not index.exists():
            continue
        tensors = read_json(index).get("tensors")
        for part in PARTS:
            name, shape = f"{projection}.{part}", dims.stored(projection, part)
            entry = tensors.get(part) if isinstance(tensors, dict) else None
            if not isinstance(entry, dict) or str(entry.get("dtype")) not in NUMPY:
                raise _damaged(index, f"it gives no dtype for {part}")
            size = math.prod(shape) * NUMPY[entry["dtype"]].itemsize
            _require(index, entry, {"shape_per_expert": list(shape), "nbytes_per_expert": size})
            file = _of_size(path / buffer_file(layer, projection, part), size * len(experts))
            for number, expert in enumerate(experts):
                expert[name] = Stored(name, entry["dtype"], shape, file, number * size)
    if not experts[0]:
        raise _damaged(path, f"it has no compute buffers for layer {layer}")
    return list(experts)


def _blob(path: Path, layer: int, dims: Dims) -> Iterator[Expert]:
    index_path = path / (blob_file(layer) + ".index.json")
    index = read_json(index_path)
    listed = index.get("segments")
    segments, stride = {}, 0
    for segment in listed if isinstance(listed, list) and listed else [{}]:
        match segment:
            case {"proj": str(projection), "tensor": str(part), "nbytes": int(size)} if (
                projection in PROJECTIONS and part in PARTS
            ):
                shape = dims.stored(projection, part)
            case _:
                raise _damaged(index_path, "its segments are not those of an expert")
        # A blob names no dtypes. The runtime takes every two-byte scale to be BF16, as we do.
        wide = size == 4 * math.prod(shape)
        dtype = "U32" if part == "weight" else "F32" if wide else "BF16"
        _require(index_path, segment, {"nbytes": math.prod(shape) * NUMPY[dtype].itemsize})
        segments[f"{projection}.{part}"] = dtype, shape, stride
        stride += size
    expected = {"stride": stride, "num_experts": dims.num_experts}
    _require(index_path, index, expected)
    _require(path / BLOB_SUMMARY, read_json(path / BLOB_SUMMARY), expected)
    file = _of_size(path / blob_file(layer), stride * dims.num_experts)
    for expert in range(dims.num_experts):
        yield {
            name: Stored(name, dtype, shape, file, expert * stride + offset)
            for name, (dtype, shape, offset) in segments.items()
        }


def _require(path: Path, document: Mapping[str, Any], expected: Mapping[str, Any]) -> None:
    for key, value in expected.items():
        if document.get(key) != value:
            raise _damaged(path, f"{key} must be {value}")


def _of_size(path: Path, expected: int) -> str:
    with reading(path) as (_, size):
        if size != expected:
            raise _damaged(path, f"it has {size:,} bytes, not {expected:,}")
    return str(path)


def _damaged(path: Path, fault: str) -> WeightmillError:
    return WeightmillError(f"{path} is damaged: {fault}. Build it again.")
