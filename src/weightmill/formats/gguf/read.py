"""Reading any GGUF file. Those of the architectures that we write get canonical names."""

import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from gguf import TENSOR_NAMES, Keys

from weightmill.formats.contents import Contents, Entry, Weight
from weightmill.formats.gguf.header import Header, TensorInfo, damaged, read_header
from weightmill.formats.gguf.names import (
    AFTER_LAYERS,
    BEFORE_LAYERS,
    BY_NAME,
    EXPERTS,
    IN_LAYER,
    QKV,
    QKV_PARTS,
    ROPE_FACTORS,
    Architecture,
    adjacent_pair_order,
)
from weightmill.sources.tokenizers.spelling import spell
from weightmill.sources.tokenizers.vocabulary import TokenType
from weightmill.tensors.recipes.ggml import decode_blocks
from weightmill.tensors.recipes.tensor import Tensor
from weightmill.tensors.recipes.views import reshape, slice_cols, slice_rows, take

MOST_EXPERT_MATRICES = 1 << 18
_LONGEST_ARRAY_SHOWN = 16
_ROLES = {
    TENSOR_NAMES[key]: role for role, key in (BEFORE_LAYERS | IN_LAYER | AFTER_LAYERS).items()
}
_NAME = re.compile(r"(?:blk\.([0-9]{1,6})\.)?(\w+)\.(weight|bias)")
_HEAD_COUNTS = {"attn.wq": Keys.Attention.HEAD_COUNT, "attn.wk": Keys.Attention.HEAD_COUNT_KV}


def read(path: Path) -> Contents:
    """The header is read now, and values only on demand."""
    header = read_header(path)
    stacked = sum(info.shape[0] for info in header.tensors if "_exps." in info.name)
    if stacked > MOST_EXPERT_MATRICES:
        raise damaged(path, f"it has more expert matrices than the limit of {MOST_EXPERT_MATRICES}")
    architecture = BY_NAME.get(str(header.fields.get(Keys.General.ARCHITECTURE)))
    return Contents(
        format="gguf",
        metadata={
            "version": header.version,
            **{key: _summary(value) for key, value in header.fields.items()},
        },
        entries=tuple(Entry(i.name, i.encoding, i.shape, i.nbytes) for i in header.tensors),
        weights={
            name: Weight(values, info.encoding)
            for info in header.tensors
            if info.name != ROPE_FACTORS  # A table computed from the configuration.
            for name, values in _canonical(path, info, header, architecture)
        },
        tokens=_tokens(path, header.fields),
    )


def _summary(value: Any) -> Any:
    if isinstance(value, list | np.ndarray):
        if len(value) > _LONGEST_ARRAY_SHOWN:
            return f"[{len(value)} values]"
        return list(map(_summary, value if isinstance(value, list) else value.tolist()))
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _canonical(
    path: Path, info: TensorInfo, header: Header, architecture: Architecture | None
) -> Iterator[tuple[str, Tensor]]:
    values = decode_blocks(info.name, str(path), info.offset, info.shape, info.encoding)
    match = _NAME.fullmatch(info.name)
    layer, stem, kind = match.groups() if match else (None, "", "")
    role = _ROLES.get(stem if layer is None else "blk.{bid}." + stem)
    if architecture is None or role is None:
        yield info.name, values
        return
    name = ("" if layer is None else f"l{int(layer)}.") + "{}" + (".bias" if kind == "bias" else "")
    misshapen = damaged(path, f"the shape {info.shape} of {info.name} does not fit the model")
    length, axes = info.shape[0], len(info.shape)
    if role.startswith(EXPERTS):
        if axes != 3:
            raise misshapen
        rows = info.shape[1]
        for expert in range(length):
            matrix = slice_rows(values, expert * rows, (expert + 1) * rows)
            yield name.format(role.format(expert)), matrix
    elif role == QKV and not architecture.adjacent_pairs:
        heads, kv_heads = (_heads(header, architecture, part) for part in QKV_PARTS[:2])
        if axes > 2 or not heads or not kv_heads or length % (heads + 2 * kv_heads):
            raise misshapen
        head_dim, start = length // (heads + 2 * kv_heads), 0
        for part, count in zip(QKV_PARTS, (heads, kv_heads, kv_heads), strict=True):
            cut = slice_rows if axes == 2 else slice_cols
            yield name.format(part), cut(values, start, start + count * head_dim)
            start += count * head_dim
    elif role in _HEAD_COUNTS and architecture.adjacent_pairs:
        heads = _heads(header, architecture, role)
        if axes > 2 or not heads or length % (2 * heads):
            raise misshapen
        order = np.argsort(adjacent_pair_order(heads, length // heads))
        yield name.format(role), take(values, order)
    elif role == "moe.shared.router":
        yield name.format(role), reshape(values, (1, values.size))
    else:
        yield name.format(role), values


def _heads(header: Header, architecture: Architecture, role: str) -> int:
    """The number of heads of Q or K, or 0 if the header has none that makes sense."""
    heads = header.fields.get(Keys.Attention.HEAD_COUNT.format(arch=architecture.name))
    count = header.fields.get(_HEAD_COUNTS[role].format(arch=architecture.name), heads)
    return count if type(count) is int and count > 0 else 0


def _tokens(path: Path, fields: Mapping[str, Any]) -> tuple[bytes, ...]:
    tokens = fields.get(Keys.Tokenizer.LIST, [])
    if not isinstance(tokens, list):
        raise damaged(path, "its tokens are no list of strings")
    types = fields.get(Keys.Tokenizer.TOKEN_TYPE, np.full(len(tokens), TokenType.NORMAL))
    if not isinstance(types, np.ndarray) or len(types) != len(tokens):
        raise damaged(path, "it does not have one token type for each token")
    byte_level = str(fields.get(Keys.Tokenizer.MODEL)) == "gpt2"
    return spell(tokens, types.tolist(), byte_level=byte_level)
