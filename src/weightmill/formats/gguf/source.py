"""A GGUF file, whole or in pieces, as the source of another."""

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from blake3 import blake3
from gguf import GGUFValue, Keys

from weightmill.errors import WeightmillError
from weightmill.formats.gguf.agreement import disagreement
from weightmill.formats.gguf.architectures import ARCHITECTURES, is_quantisable
from weightmill.formats.gguf.header import (
    Header,
    TensorInfo,
    copied_fields,
    damaged,
    pack_fields,
    pack_tensor,
    read_header,
)
from weightmill.formats.gguf.model import GgufModel, Placed
from weightmill.formats.gguf.tokenizer import model_with_chat
from weightmill.formats.inputs import Sources
from weightmill.gguf_types import FLOATS
from weightmill.sources.checkpoints.checkpoint import Checkpoint
from weightmill.tensors.recipes.ggml import Decoded, decode_blocks
from weightmill.tensors.recipes.tensor import Tensor

SPLIT_NUMBER = Keys.Split.LLM_KV_SPLIT_NO
SPLIT_COUNT = Keys.Split.LLM_KV_SPLIT_COUNT
SPLIT_TENSORS = Keys.Split.LLM_KV_SPLIT_TENSORS_COUNT
LARGEST_ALIGNMENT = 1 << 16

_PIECE = re.compile(r"(.*)-[0-9]{5}-of-([0-9]{5})\.gguf", re.DOTALL)
_UNQUANTISED = (*FLOATS, "f64", "i8", "i16", "i32", "i64")


def is_gguf(source: str) -> bool:
    """By the name, or by the first bytes: Ollama names its files by their hashes."""
    if not os.path.isabs(source) or not os.path.isfile(source):
        return False
    if source.lower().endswith(".gguf") or not os.access(source, os.R_OK):
        return source.lower().endswith(".gguf")
    with open(source, "rb") as file:
        return file.read(4) == b"GGUF"


def piece_name(stem: str, number: int, count: int) -> str:
    """The name of the piece whose `split.no` is `number`."""
    return f"{stem}-{number + 1:05}-of-{count:05}.gguf"


def gguf_files(path: Path) -> list[Path]:
    """The file, or all the pieces of which its name says that it is one."""
    piece = _PIECE.fullmatch(path.name)
    if piece is None or int(piece[2]) < 2:
        return [path]
    count = int(piece[2])
    return [path.with_name(piece_name(piece[1], number, count)) for number in range(count)]


def read_pieces(path: Path) -> dict[Path, Header]:
    """The header of each piece, once they are known to make one model. The first has the fields."""
    headers = {file: read_header(file) for file in gguf_files(path)}
    names = [info.name for header in headers.values() for info in header.tensors]
    for number, (file, header) in enumerate(headers.items()):
        # llama-gguf-split leaves a count of 0 in a file that it has merged.
        count = str(header.fields.get(SPLIT_COUNT, 0))
        if len(headers) == 1 and count in ("0", "1"):
            continue
        if (str(header.fields.get(SPLIT_NUMBER)), count) != (str(number), str(len(headers))):
            raise WeightmillError(
                f"{file} is not the piece of a split model that its name says. The pieces must "
                "stand in one folder under their own names, such as NAME-00001-of-00003.gguf."
            )
        if str(header.fields.get(SPLIT_TENSORS)) != str(len(names)) or len(set(names)) < len(names):
            raise damaged(file, "it and the pieces beside it do not hold one model's tensors")
    return headers


def open_gguf(sources: Sources) -> GgufModel:
    """The source, which is then watched and recorded as a checkpoint is."""
    settings, path = sources.settings, Path(sources.settings.source)
    if settings.adapter is not None:
        raise WeightmillError(
            f"An adapter names the modules of a checkpoint, and {path} is a GGUF file. Use the "
            "checkpoint that it was made from as the source."
        )
    for setting in ("context_length", "gguf_pre_tokenizer", "task"):
        if getattr(settings, setting) is not None:
            raise WeightmillError(
                f"{path} is a GGUF file, whose metadata is carried over as it is, so {setting} "
                "cannot apply. Leave it out, or use the checkpoint as the source."
            )
    headers = read_pieces(path)
    architecture = _architecture(path, headers)
    tensors = [
        _placed(file, info, architecture) for file, read in headers.items() for info in read.tensors
    ]
    shapes = {tensor.name: tensor.shape for tensor in tensors}
    if fault := disagreement(architecture, next(iter(headers.values())).fields, shapes):
        raise damaged(path, fault)
    model = _model(architecture, headers, tensors)
    sources.opened["source"] = _checkpoint(path, headers, model)
    return model_with_chat(model, settings)


def _model(architecture: str, headers: Mapping[Path, Header], tensors: list[Placed]) -> GgufModel:
    fields: dict[str, GGUFValue] = copied_fields(*next(iter(headers.items())))
    for key in (SPLIT_NUMBER, SPLIT_COUNT, SPLIT_TENSORS):
        fields.pop(key, None)
    tokenizer = {key: field for key, field in fields.items() if key.startswith("tokenizer.")}
    return GgufModel(architecture, fields, tokenizer, tensors)


def _architecture(path: Path, headers: Mapping[Path, Header]) -> str:
    fields = next(iter(headers.values())).fields
    kind = str(fields.get(Keys.General.TYPE, "model"))
    architecture = str(fields.get(Keys.General.ARCHITECTURE, "not stated"))
    if kind != "model" or architecture == "clip":
        what = "projector" if architecture == "clip" else f"{kind:.40}"
        raise WeightmillError(f"{path} is a GGUF {what}. Only a model can be the source.")
    if architecture not in ARCHITECTURES:
        raise WeightmillError(
            f"The architecture of {path} is {architecture:.80}. weightmill does not know it, nor "
            "which of its tensors must stay unquantised. Use the llama-quantize of a llama.cpp "
            "that runs it."
        )
    if not any(header.tensors for header in headers.values()):
        raise WeightmillError(f"{path} holds no tensors, so there is nothing to quantise.")
    if type(fields.get(Keys.LLM.BLOCK_COUNT.format(arch=architecture))) is not int:
        raise damaged(path, f"it does not give {architecture}.block_count")
    if fields.get(Keys.General.ALIGNMENT, 0) > LARGEST_ALIGNMENT:
        raise damaged(path, f"its alignment is over the limit of {LARGEST_ALIGNMENT}")
    return architecture


def _values(path: Path, info: TensorInfo) -> Tensor:
    return decode_blocks(info.name, str(path), info.offset, info.shape, info.encoding)


def _stored(values: Tensor) -> Tensor:
    return values.blocks if isinstance(values, Decoded) else values


def _placed(path: Path, info: TensorInfo, architecture: str) -> Placed:
    values, encoding = _values(path, info), info.encoding
    is_original = encoding == "mxfp4" and ARCHITECTURES[architecture].has_mxfp4_experts
    if encoding not in (*_UNQUANTISED, "q8_0") and not is_original:
        raise WeightmillError(
            f"{path} is already quantised below 8 bits: {info.name} is {encoding}. Quantising it "
            "again would add the two errors. Use an f32, f16, bf16 or q8_0 file, or the checkpoint."
        )
    if encoding in (*FLOATS, "q8_0") and is_quantisable(architecture, info.name, info.shape):
        return Placed(info.name, info.shape, (values,))
    if encoding == "f32":
        return Placed(info.name, info.shape, (values,), always_f32=True)
    return Placed(info.name, info.shape, (_stored(values),), packed=encoding)


def _checkpoint(path: Path, headers: Mapping[Path, Header], model: GgufModel) -> Checkpoint:
    tensors = {tensor.name: _stored(tensor.parts[0]) for tensor in model.tensors}
    shards = {file.name: tuple(i.name for i in read.tensors) for file, read in headers.items()}
    sizes = {file.name: file.stat().st_size for file in headers}
    # Without what splitting changes, so that the pieces are the same source as the whole.
    listed = (replace(info, offset=0) for read in headers.values() for info in read.tensors)
    digest = blake3(pack_fields(model.fields) + b"".join(map(pack_tensor, listed))).hexdigest()
    opened = Checkpoint(str(path), path.parent, {}, tensors, shards, {}, tuple(headers))
    return replace(opened, shard_sizes=sizes, header_digest=digest)
