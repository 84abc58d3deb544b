"""A table's rows as llama.cpp wants them: named, permuted, joined and stacked."""

from collections.abc import Iterable, Iterator

import numpy as np

from weightmill.models.decoder.model import Rope
from weightmill.models.decoder.names import (
    LONG_FACTORS,
    ROPE_FACTORS,
    SHORT_FACTORS,
    adjacent_pair_order,
)
from weightmill.models.decoder.rope import frequencies
from weightmill.models.gguf.draft import Placed
from weightmill.models.gguf.fields import attention_scale, needs_factors, told_rope
from weightmill.models.reading.config import Config
from weightmill.models.reading.naming import gguf_name
from weightmill.models.reading.rows import Found
from weightmill.tensors.recipes.arithmetic import scale
from weightmill.tensors.recipes.indices import Indices
from weightmill.tensors.recipes.mxfp4 import Repacked
from weightmill.tensors.recipes.tensor import Tensor, constant
from weightmill.tensors.recipes.views import concatenate, take

# The steps that give a tensor's finished bytes, with ggml's type.
_PACKED: dict[type, str] = {Repacked: "mxfp4", Indices: "i32"}


def place(c: Config, found: Iterable[Found]) -> dict[str, Placed]:
    tensors = {each.name: each for each in _rotary_tables(c)}
    has_head = c.task != "rerank" and (c.graph.head == "always" or not c.tied)
    for each in (each for each in found if each.row.in_file):
        row = each.row
        stem = gguf_name(row, c.graph.name, c.table.prefix)
        if stem == "output" and row.ending == ".weight" and not has_head:
            continue
        name, (parts, is_stack) = stem + row.ending, stepped(each)
        parts = [_for_attention(c, name, part) for part in parts]
        if name in tensors and is_stack:
            parts = [concatenate(pair) for pair in zip(tensors[name].parts, parts, strict=True)]
        elif name in tensors:
            parts = [*tensors[name].parts, *parts]
        packed = _PACKED.get(type(parts[0]))
        shape = (sum(part.shape[0] for part in parts), *parts[0].shape[1:])
        if is_stack:
            shape = row.shape if packed else (len(parts), *parts[0].shape)
        tensors[name] = Placed(name, shape, tuple(parts), row.f32, packed)
    return tensors


def stepped(found: Found) -> tuple[list[Tensor], bool]:
    """The parts after the row's step, and whether they lie along a new first axis."""
    step = found.row.step
    results = [step(part) if step else part for part in found.values]
    if isinstance(results[0], list):
        return results[0], True
    return [part for part in results if isinstance(part, Tensor)], found.row.stacked


def _for_attention(c: Config, name: str, tensor: Tensor) -> Tensor:
    """Make up for the graph's own scale and rotary pairs."""
    graph, queries = c.graph, ".attn_q_norm.weight" if c.qk_norm else ".attn_q.weight"
    if graph.attention_scale and name.endswith(queries):
        tensor = scale(tensor, attention_scale(c) / graph.attention_scale(c))
    if graph.adjacent_pairs and (".attn_q." in name or ".attn_k." in name):
        order = np.arange(tensor.shape[0]).reshape(-1, c.head_dim)
        width = c.rope.width(c.head_dim)
        order[:, :width] = order[:, adjacent_pair_order(1, width)]
        tensor = take(tensor, order.reshape(-1))
    return tensor


def _rotary_tables(c: Config) -> Iterator[Placed]:
    """Each frequency's divisor, for a scaling that no field describes."""
    rope = told_rope(c)
    if rope is None or not needs_factors(rope):
        return
    tables = {LONG_FACTORS: rope.long_factors, SHORT_FACTORS: rope.short_factors}
    if rope.scaling != "longrope":
        plain = frequencies(Rope(rope.theta, fraction=rope.fraction), c.head_dim)
        tables = {ROPE_FACTORS: tuple(plain / frequencies(rope, c.head_dim))}
    for name, divisors in tables.items():
        yield Placed(name, (len(divisors),), (constant(name, np.array(divisors, np.float32)),))
