"""A canonical model's tensors as llama.cpp wants them: named, ordered, permuted and stacked."""

from collections.abc import Iterator

from gguf import MODEL_ARCH, MODEL_TENSOR, TENSOR_NAMES

from weightmill.errors import WrongTarget
from weightmill.formats.gguf.model import Placed
from weightmill.formats.gguf.names import (
    AFTER_LAYERS,
    BEFORE_LAYERS,
    EXPERTS,
    IN_LAYER,
    QKV,
    QKV_PARTS,
    Architecture,
    adjacent_pair_order,
)
from weightmill.models.decoder.model import Decoder
from weightmill.tensors.recipes.tensor import Tensor
from weightmill.tensors.recipes.views import take

_ALWAYS_F32 = frozenset({"wpe", "moe.router", "moe.shared.router"})


def placed_tensors(model: Decoder, architecture: Architecture) -> list[Placed]:
    config, left = model.config, dict(model.tensors)
    if not architecture.ties:
        left.setdefault("lm_head", left["wte"])
    rotated_heads = {"attn.wq": config.n_head, "attn.wk": config.n_kv_head}
    orders = {
        role: adjacent_pair_order(heads, config.head_dim)
        for role, heads in rotated_heads.items()
        if architecture.adjacent_pairs
    }
    placed = []
    for role, prefix, stem in _places(config.n_layer):
        members = [prefix + member for member in _members(role, model, architecture)]
        biased = role in architecture.biases or role == QKV
        for ours, theirs in (("", ".weight"), (".bias", ".bias"))[: 1 + biased]:
            if not members or members[0] + ours not in left:
                continue
            parts = [left.pop(member + ours) for member in members]
            if role in orders:
                parts = [take(parts[0], orders[role])]
            placed.append(
                Placed(stem + theirs, _shape(role, parts), tuple(parts), role in _ALWAYS_F32)
            )
    if left:
        name, tensor = next(iter(left.items()))
        raise WrongTarget(
            f"llama.cpp's {architecture.name} graph has no place for {tensor.name} ({name}), and "
            "would compute without it."
        )
    return placed


def _places(layers: int) -> Iterator[tuple[str, str, str]]:
    """Each role, with the prefix of its canonical name and the stem of its name in the file."""
    groups: list[tuple[dict[str, MODEL_TENSOR], int | None]] = [
        (BEFORE_LAYERS, None),
        *((IN_LAYER, layer) for layer in range(layers)),
        (AFTER_LAYERS, None),
    ]
    for roles, layer in groups:
        for role, key in roles.items():
            yield role, "" if layer is None else f"l{layer}.", TENSOR_NAMES[key].format(bid=layer)


def _members(role: str, model: Decoder, architecture: Architecture) -> tuple[str, ...]:
    if role == QKV:
        return QKV_PARTS if architecture.id == MODEL_ARCH.GPT2 else ()
    if role.startswith(EXPERTS):
        experts = model.config.experts
        return tuple(map(role.format, range(experts.count if experts else 0)))
    return (role,)


def _shape(role: str, parts: list[Tensor]) -> tuple[int, ...]:
    shape = parts[0].shape
    if role == QKV:
        return (sum(part.shape[0] for part in parts), *shape[1:])
    return (len(parts), *shape) if role.startswith(EXPERTS) else shape
