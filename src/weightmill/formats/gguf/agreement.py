"""Whether a GGUF file's fields describe its tensors. llama.cpp loads no file where they do not."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from gguf import Keys

from weightmill.formats.gguf.architectures import rules_of

Shapes = Mapping[str, tuple[int, ...]]
_IN_LAYER = re.compile(r"((?:enc\.)?blk)\.([0-9]{1,9})\.(.+)")
_HEAD_LENGTHS = [f"attention.{kind}_length" for kind in ("key", "value")]


@dataclass(frozen=True)
class _Fields:
    architecture: str
    values: Mapping[str, Any]

    def count(self, key: str, layer: int = 0) -> int:
        """Zero if it is not stated. A list has one for each layer."""
        value = self.values.get(f"{self.architecture}.{key}")
        if isinstance(value, np.ndarray) and value.dtype.kind in "iu" and layer < len(value):
            return int(value[layer])
        return value if type(value) is int else 0


class _Claim(NamedTuple):
    """What a field says of one axis of a tensor."""

    key: str
    number: int
    name: str
    axis: int
    factors: tuple[int, ...] = (1,)  # The axis is the number times any of these.


def disagreement(architecture: str, values: Mapping[str, Any], shapes: Shapes) -> str | None:
    """The first that there is, in words."""
    fields, irregular = _Fields(architecture, values), rules_of(architecture).irregular
    layers: dict[int, list[str]] = {}
    for found in filter(None, map(_IN_LAYER.fullmatch, shapes)):
        layers.setdefault(int(found[2]), []).append(found[3])
    if "block_count" not in irregular and (fault := _layer_fault(fields, set(layers))):
        return fault
    for key, count, name, axis, factors in _claims(fields, layers):
        if name not in shapes or key.removesuffix("_kv") in irregular:
            continue
        shape = (1, 1, *shapes[name])
        if shape[axis] not in [count * factor for factor in factors]:
            said = (
                f"it has {count} tokens" if key == "tokens" else f"{architecture}.{key} is {count}"
            )
            return f"{said}, which does not fit the shape {list(shapes[name])} of {name}"
    return None


def _layer_fault(fields: _Fields, layers: set[int]) -> str | None:
    count = fields.count("block_count")
    said = f"{fields.architecture}.block_count is {count}"
    if max(layers, default=-1) >= count:
        return f"{said}, and it has tensors of blk.{max(layers)}"
    # A file may have only the MTP layers, or all but those.
    ordinary = count - fields.count("nextn_predict_layers")
    absent = next((layer for layer in range(ordinary) if layer not in layers), None)
    if absent is not None and min(layers, default=0) < ordinary:
        return f"{said}, and it has no tensor of blk.{absent}"
    return None


def _claims(fields: _Fields, layers: Mapping[int, list[str]]) -> Iterator[_Claim]:
    width, tokens = fields.count("embedding_length"), fields.values.get(Keys.Tokenizer.LIST)
    yield _Claim("embedding_length", width, "token_embd.weight", -1)
    if isinstance(tokens, list):
        yield _Claim("tokens", len(tokens), "token_embd.weight", -2)
    for layer, names in layers.items():
        start = f"blk.{layer}."
        yield _Claim("embedding_length", width, start + "attn_norm.weight", -1)
        experts = fields.count("expert_count", layer)
        yield _Claim("expert_count", experts, start + "ffn_down_exps.weight", -3)
        if rules_of(fields.architecture).is_later:  # These have too many ways to give the rest.
            continue
        if inner := fields.count("feed_forward_length", layer):
            yield _Claim("feed_forward_length", inner, start + "ffn_down.weight", -1)
        if not any(name.startswith("ssm_") for name in names):
            yield from _head_claims(fields, layer, width)


def _head_claims(fields: _Fields, layer: int, width: int) -> Iterator[_Claim]:
    heads = fields.count("attention.head_count", layer)
    has_own = f"{fields.architecture}.attention.head_count_kv" in fields.values
    key_heads = fields.count("attention.head_count_kv", layer) if has_own else heads
    if not heads or not key_heads:
        return
    lengths = [fields.count(key + end) for key in _HEAD_LENGTHS for end in ("", "_swa", "_mla")]
    if not all(map(fields.count, _HEAD_LENGTHS)):
        lengths += [width // heads, fields.count("rope.dimension_count")]
    factors, start = tuple(lengths), f"blk.{layer}."
    yield _Claim("attention.head_count", heads, start + "attn_output.weight", -1, factors)
    yield _Claim("attention.head_count_kv", key_heads, start + "attn_k.weight", -2, factors)
