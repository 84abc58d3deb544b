"""Reading any GGUF file. Those of the decoder view's architectures get canonical names."""

import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from gguf import Keys

from weightmill.formats.contents import Contents, Entry, Weight
from weightmill.formats.gguf.header import damaged, read_header
from weightmill.models.decoder.names import (
    AFTER_LAYERS,
    BEFORE_LAYERS,
    EXPERTS,
    FUSED,
    GATE_UP,
    IN_LAYER,
    QKV,
    TABLES,
    adjacent_pair_order,
)
from weightmill.models.gguf.draft import Draft, Placed
from weightmill.models.reading.family import Graph
from weightmill.models.reading.registry import view_graphs
from weightmill.sources.tokenizers.spelling import spell
from weightmill.sources.tokenizers.vocabulary import TokenType
from weightmill.tensors.recipes.ggml import Decoded, decode_blocks
from weightmill.tensors.recipes.tensor import Tensor
from weightmill.tensors.recipes.views import concatenate, reshape, split, take, unstack

MOST_EXPERT_MATRICES = 1 << 18
_LONGEST_ARRAY_SHOWN = 16
_NAME = re.compile(r"(?:blk\.([0-9]{1,6})\.)?(\w+)\.(weight|bias)")


def read(path: Path) -> Contents:
    """The header is read now, and values only on demand."""
    header = read_header(path)
    stacked = sum(info.shape[0] for info in header.tensors if "_exps." in info.name)
    if stacked > MOST_EXPERT_MATRICES:
        raise damaged(path, f"it has more expert matrices than the limit of {MOST_EXPERT_MATRICES}")
    architecture = str(header.fields.get(Keys.General.ARCHITECTURE))
    encodings = {info.name: info.encoding for info in header.tensors}
    tensors = {
        info.name: decode_blocks(info.name, str(path), info.offset, info.shape, info.encoding)
        for info in header.tensors
    }
    return Contents(
        format="gguf",
        metadata={
            "version": header.version,
            **{key: _summary(value) for key, value in header.fields.items()},
        },
        entries=tuple(Entry(i.name, i.encoding, i.shape, i.nbytes) for i in header.tensors),
        weights={
            name: Weight(values, encodings[own])
            for own, name, values in canonical_weights(architecture, header.fields, tensors, path)
        },
        tokens=_tokens(path, header.fields),
    )


def _summary(value: Any) -> Any:
    if isinstance(value, list | np.ndarray):
        if len(value) > _LONGEST_ARRAY_SHOWN:
            return f"[{len(value)} values]"
        return list(map(_summary, value if isinstance(value, list) else value.tolist()))
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def canonical_weights(
    architecture_name: str, fields: Mapping[str, Any], tensors: Mapping[str, Tensor], path: Path
) -> Iterator[tuple[str, str, Tensor]]:
    """Each weight's name in the file, its name for comparing, and its values.

    Only the architectures of the decoder view have canonical names. Others keep the file's.
    """
    architecture = view_graphs().get(architecture_name)
    heads = fields.get(Keys.Attention.HEAD_COUNT.format(arch=architecture_name))
    kv_heads = fields.get(Keys.Attention.HEAD_COUNT_KV.format(arch=architecture_name), heads)
    counts = [count if type(count) is int and count > 0 else 0 for count in (heads, kv_heads)]
    for name, values in tensors.items():
        if name in TABLES:
            continue
        found = _canonical(name, values, architecture, *counts) if architecture else {name: values}
        if not found:
            raise damaged(path, f"the shape {values.shape} of {name} does not fit the model")
        yield from ((name, *item) for item in found.items())


def weights_of(file: Draft) -> dict[str, Tensor]:
    """What `read` finds in a file that holds this draft without loss, under the same names."""
    fields = {key: field.value for key, field in file.writer.kv_data[0].items()}
    tensors = {name: _joined(placed) for name, placed in file.tensors.items()}
    found = canonical_weights(file.writer.arch, fields, tensors, file.saved.checkpoint.folder)
    return {name: values for _, name, values in found}


def _joined(placed: Placed) -> Tensor:
    parts = placed.parts
    if len(placed.shape) == 1 and len(parts) > 1:
        parts = tuple(reshape(part, (part.size, 1)) for part in parts)
    whole = parts[0] if len(parts) == 1 else concatenate(parts)
    if placed.packed is None or whole.dtype != "U8":
        return reshape(whole, placed.shape)
    rows = math.prod(placed.shape[:-1])
    blocks: Any = reshape(whole, (rows, whole.size // rows))
    return Decoded(whole.name, "F32", placed.shape, blocks, placed.packed)


def _canonical(
    name: str, values: Tensor, architecture: Graph, heads: int, kv_heads: int
) -> dict[str, Tensor]:
    """Empty if the shape does not fit the tensor's role."""
    match = _NAME.fullmatch(name)
    layer, stem, kind = match.groups() if match else (None, "", "")
    table = BEFORE_LAYERS | AFTER_LAYERS if layer is None else IN_LAYER
    roles = (role for role in table if role not in FUSED or role in architecture.fused)
    role = next((role for role in roles if table[role] == stem), QKV if stem == "attn_qkv" else "")
    if not role or (role == QKV and (layer is None or architecture.adjacent_pairs)):
        return {name: values}
    length, axes = values.shape[0], len(values.shape)
    found = {role: values}
    if role.startswith(EXPERTS):
        found = {role.format(n): m for n, m in enumerate(unstack(values))} if axes == 3 else {}
    elif role in FUSED:
        shares = (1, 1) if role == GATE_UP else (heads, kv_heads, kv_heads)
        if axes > 2 or not all(shares) or length % sum(shares):
            return {}
        parts = split(values, *(length // sum(shares) * share for share in shares))
        found = dict(zip(FUSED[role], parts, strict=True))
    elif role in ("attn.wq", "attn.wk") and architecture.adjacent_pairs:
        count = heads if role == "attn.wq" else kv_heads
        if axes > 2 or not count or length % (2 * count):
            return {}
        found = {role: take(values, np.argsort(adjacent_pair_order(count, length // count)))}
    elif role == "moe.shared.router":
        found = {role: reshape(values, (1, values.size))}
    before, after = "" if layer is None else f"l{int(layer)}.", ".bias" * (kind == "bias")
    return {before + role + after: tensor for role, tensor in found.items()}


def _tokens(path: Path, fields: Mapping[str, Any]) -> tuple[bytes, ...]:
    tokens = fields.get(Keys.Tokenizer.LIST, [])
    if not isinstance(tokens, list):
        raise damaged(path, "its tokens are no list of strings")
    types = fields.get(Keys.Tokenizer.TOKEN_TYPE, np.full(len(tokens), TokenType.NORMAL))
    if not isinstance(types, np.ndarray) or len(types) != len(tokens):
        raise damaged(path, "it does not have one token type for each token")
    byte_level = str(fields.get(Keys.Tokenizer.MODEL)) == "gpt2"
    return spell(tokens, types.tolist(), byte_level=byte_level)
