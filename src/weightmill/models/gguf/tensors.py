"""The decoder view as llama.cpp wants it: its tensors named, ordered, permuted and stacked."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from weightmill.errors import WrongTarget
from weightmill.models.decoder.model import DecoderConfig
from weightmill.models.gguf.config import add_config, attention_scale, differences, mixes_windows
from weightmill.models.gguf.draft import Draft
from weightmill.models.gguf.names import (
    AFTER_LAYERS,
    BEFORE_LAYERS,
    EXPERTS,
    FUSED,
    IN_LAYER,
    Architecture,
    adjacent_pair_order,
)
from weightmill.tensors.recipes.arithmetic import scale
from weightmill.tensors.recipes.tensor import Tensor
from weightmill.tensors.recipes.views import take

_ALWAYS_F32 = frozenset({"wpe", "moe.router", "moe.shared.router"})


def place_decoder(
    file: Draft, config: DecoderConfig, tensors: Mapping[str, Tensor], architecture: Architecture
) -> None:
    if not mixes_windows(config):
        architecture = replace(architecture, windows=False)
        if config.window_rope:
            config = replace(config, rope=config.window_rope, window_rope=None)
    left = dict(tensors)
    if architecture.attention_scale:
        ratio = attention_scale(config) / architecture.attention_scale(config)
        queries = "attn.q_norm" if config.qk_norm else "attn.wq"
        left |= {name: scale(t, ratio) for name, t in tensors.items() if name.endswith(queries)}
        config = replace(config, attention_scale=None)
    if found := list(differences(config, architecture)):
        file.refuse(*found)
    add_config(file, config, architecture)
    if architecture.head == "always":
        left.setdefault("lm_head", left["wte"])
    rotated_heads = {"attn.wq": config.n_head, "attn.wk": config.n_kv_head}
    orders = {
        role: adjacent_pair_order(heads, config.head_dim)
        for role, heads in rotated_heads.items()
        if architecture.adjacent_pairs
    }
    for role, prefix, stem in _places(config.n_layer):
        members = _members(role, config, architecture)
        biased = role in architecture.biases or architecture.biases.issuperset(members)
        for ours, ending in (("", ".weight"), (".bias", ".bias"))[: 1 + biased]:
            if not members or prefix + members[0] + ours not in left:
                continue
            parts = [left.pop(prefix + member + ours) for member in members]
            if role in orders:
                parts = [take(parts[0], orders[role])]
            if role.startswith(EXPERTS):
                file.stack(stem, parts, ending=ending)
            else:
                file.put(stem, *parts, ending=ending, f32=role in _ALWAYS_F32)
    if left:
        name, tensor = next(iter(left.items()))
        raise WrongTarget(
            f"llama.cpp's {architecture.name} graph has no place for {tensor.name} ({name}), and "
            "would compute without it."
        )


def _places(layers: int) -> Iterator[tuple[str, str, str]]:
    """Each role, with the prefix of its canonical name and the stem of its name in the file."""
    yield from ((role, "", stem) for role, stem in BEFORE_LAYERS.items())
    for layer in range(layers):
        yield from ((role, f"l{layer}.", f"blk.{layer}.{stem}") for role, stem in IN_LAYER.items())
    yield from ((role, "", stem) for role, stem in AFTER_LAYERS.items())


def _members(role: str, config: DecoderConfig, architecture: Architecture) -> tuple[str, ...]:
    if role in FUSED:
        return FUSED[role] if role in architecture.fused else ()
    if role.startswith(EXPERTS):
        return tuple(map(role.format, range(config.experts.count if config.experts else 0)))
    return (role,)
