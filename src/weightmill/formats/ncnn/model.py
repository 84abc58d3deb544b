"""The one description that the ncnn graph and its weights both follow: which arrays, in what order.

It also refuses the models that the runtime's operations cannot compute.
"""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from weightmill.dtypes import Array
from weightmill.errors import WeightmillError, WrongTarget
from weightmill.models.decoder.model import Decoder, DecoderConfig, beyond
from weightmill.models.decoder.rope import frequencies
from weightmill.tensors.recipes.ncnn import RotaryTable
from weightmill.tensors.recipes.tensor import Tensor
from weightmill.tensors.recipes.views import take

HOST_THETA = 10000.0
# The runtime counts a tensor's elements in an int. Offsets into the file are longs.
MOST_ELEMENTS = (1 << 31) - 1
# The graph finds the position by a float32 sum of context * head_dim / 2, exact up to here.
MOST_TABLE_ELEMENTS = 1 << 24

# Canonical names in the order of the file, and their nodes. A bias follows its array.
FIRST = {"wte": "input_embed", "wpe": "position_embed"}
PER_LAYER = {
    "norm1": "attnorm",
    "attn.wq": "att_wq",
    "attn.q_norm": "att_qnorm",
    "attn.wk": "att_wk",
    "attn.k_norm": "att_knorm",
    "attn.wv": "att_wv",
    "attn.wo": "att_wo",
    "norm2": "ffnnorm",
    "ffn.wg": "ffn_w1",
    "ffn.w1": "ffn_w3",
    "ffn.w2": "ffn_w2",
}
LAST = {"norm_final": "outnorm", "lm_head": "output_embed"}
ROTATED = ("attn.wq", "attn.q_norm", "attn.wk", "attn.k_norm")
BY_HEAD = (*ROTATED, "attn.wv")


class Placed(NamedTuple):
    node: str  # the name of the node that loads it; `_x3` at its end says that each head is tripled
    tensor: Tensor
    offset: int  # in floats


def arrays(model: Decoder) -> Mapping[str, Placed]:
    """What model.ncnn.bin holds, in order, by canonical name."""
    check(model)
    placed, offset = {}, 0
    for name, node, tensor in (*_weights(model), *_tables(model.config)):
        if tensor.size > MOST_ELEMENTS:
            raise WrongTarget(
                f"{tensor.name} has {tensor.size:,} values, and the ncnn runtime holds at most "
                f"{MOST_ELEMENTS:,} in a tensor."
            )
        placed[name] = Placed(node, tensor, offset)
        offset += tensor.size
    return placed


def names(n_layer: int) -> Iterator[tuple[str, str, str]]:
    """Every array that a file can hold: its canonical name, its node, and its key above."""
    yield from ((name, node, name) for name, node in FIRST.items())
    stems = [
        (f"l{layer}.{key}", f"layer{layer}_{node}", key)
        for layer in range(n_layer)
        for key, node in PER_LAYER.items()
    ]
    for name, node, key in (*stems, *((name, node, name) for name, node in LAST.items())):
        yield name, f"{node}_weight", key
        yield f"{name}.bias", f"{node}_bias", key


def head_rows(heads: int, copies: int, head_dim: int, *, rotated: bool) -> Array:
    """The source row of each stored row, as (heads, copies, head_dim).

    The runtime has no grouped heads, so each is stored once per head that shares it. It rotates
    adjacent pairs, where the canonical model pairs row i with row i + head_dim / 2.
    """
    rows = np.arange(heads * head_dim).reshape(heads, 1, head_dim)
    if rotated:
        rows = rows.reshape(heads, 2, head_dim // 2).swapaxes(1, 2).reshape(rows.shape)
    return rows.repeat(copies, axis=1)


def _weights(model: Decoder) -> Iterator[tuple[str, str, Tensor]]:
    config = model.config
    tensors = {"lm_head": model.tensors["wte"], **model.tensors}
    for name, node, key in names(config.n_layer):
        if (tensor := tensors.get(name)) is None:
            continue
        if key in BY_HEAD:
            heads = tensor.shape[0] // config.head_dim
            copies = config.n_head // heads
            rotated = config.rope is not None and key in ROTATED
            rows = head_rows(heads, copies, config.head_dim, rotated=rotated)
            tensor = take(tensor, rows.reshape(-1))
            node += f"_x{copies}" if copies > 1 else ""
        yield name, node, tensor


def _tables(config: DecoderConfig) -> Iterator[tuple[str, str, Tensor]]:
    rope = config.rope
    if rope is None or (rope.theta == HOST_THETA and rope.scaling == "none"):
        return
    shape = (config.max_seq_len, config.head_dim // 2)
    steps, amplitude = tuple(frequencies(rope, config.head_dim).tolist()), rope.attention_factor
    yield "rope.cos", "rope_cos", RotaryTable("rope.cos", "F32", shape, "cos", steps, amplitude)
    yield "rope.sin", "rope_sin", RotaryTable("rope.sin", "F32", shape, "sin", steps, amplitude)


def check(model: Decoder) -> None:
    config = model.config
    if missing := list(_inexpressible(model)):
        raise WrongTarget(
            f"The ncnn runtime has no operations for what this {config.family} model uses: "
            f"{'; '.join(missing)}."
        )
    longest = MOST_TABLE_ELEMENTS // (config.head_dim // 2)
    if config.max_seq_len > longest:
        raise WeightmillError(
            f"A context of {config.max_seq_len:,} tokens is too long for the ncnn runtime's "
            f"rotary tables. Set context_length={longest} or less."
        )


def _inexpressible(model: Decoder) -> Iterator[str]:
    config = model.config
    yield from beyond(config)
    if config.experts is not None and any(config.experts.mask):
        yield "a mixture of experts"
    elif not _layers_are_alike(model):
        yield "layers that differ in their biases or norms"
    if config.activation not in ("silu", "gelu_tanh"):
        yield f"the {config.activation} activation"
    if config.head_dim % 2:
        yield f"an odd head size ({config.head_dim})"
    if windows := [size for size in config.sliding_windows if 0 < size < config.max_seq_len]:
        yield (
            f"sliding-window attention (with context_length={min(windows)} the window never "
            "slides, and the model converts)"
        )


def _layers_are_alike(model: Decoder) -> bool:
    """The host finds each layer's caches by counting nodes, the same number for each."""
    keys = [match[1] for name in model.tensors if (match := re.fullmatch(r"l\d+\.(.+)", name))]
    return len(keys) == len(set(keys)) * model.config.n_layer
