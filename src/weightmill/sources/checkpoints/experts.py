"""Finds the routed experts among a checkpoint's tensors, whatever its architecture."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from weightmill.dtypes import FLOATS, FP8, NUMPY
from weightmill.errors import Problems, WeightmillError, WrongTarget
from weightmill.sources.checkpoints.packed import packed
from weightmill.tensors.recipes.tensor import Stored, Tensor
from weightmill.tensors.recipes.views import slice_rows, transpose

PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
PARTS = ("weight", "scales", "biases")
CANONICAL = {"gate_proj": "wg", "up_proj": "w1", "down_proj": "w2"}
FUSED = "gate_up_proj"
MAX_EXPERTS = 1 << 16

# Each projection's matrices, by expert. One that is already quantised is a `Packed`.
Layer = dict[str, list[Tensor]]
_Parts = dict[str, Tensor]

_SPELLINGS = {
    **{name: name for name in (*PROJECTIONS, FUSED)},
    **{"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"},
    **{"input_linear": FUSED, "output_linear": "down_proj"},
}
_NAME = re.compile(
    r"(?P<block>(?:[^.]+\.)*?(?:layers|blocks|h)\.(?P<layer>\d{1,6})\.(?!shared)[^.]+)\."
    r"(?:experts\.(?:(?P<expert>\d{1,6})\.)?|switch_mlp\.|(?=(?:in|out)put_linear\.))"
    r"(?P<rest>.+)"
)


def canonical_name(layer: int, expert: int, projection: str) -> str:
    return f"l{layer}.moe.exp{expert}.{CANONICAL[projection]}"


def names_by_layer(names: Iterable[str]) -> dict[int, list[str]]:
    """The names that belong to routed experts, with their scales of any kind."""
    layers: dict[int, list[str]] = {}
    blocks: dict[int, str] = {}
    for name in names:
        if match := _NAME.match(name):
            layer = int(match["layer"])
            if blocks.setdefault(layer, match["block"]) != match["block"]:
                raise WrongTarget(
                    f"{blocks[layer]} and {match['block']} both hold experts, and output/experts "
                    f"has one layer {layer}."
                )
            layers.setdefault(layer, []).append(name)
    return dict(sorted(layers.items()))


def read_layer(
    tensors: Mapping[str, Tensor], saved: Mapping[str, Tensor], config: Mapping[str, Any]
) -> Layer:
    """One layer's experts. `saved` has the tensors before FP8 widening and adapters."""
    modules = _modules(tensors)
    problems = Problems()
    matrices: dict[str, dict[int, _Parts]] = {}
    transposed = _is_transposed(modules)
    for (projection, expert), parts in modules.items():
        if expert is None:
            found = list(_unstacked(projection, parts, transposed))
        elif projection == FUSED:
            found = [(name, expert, half) for name, half in _halves(parts)]
        else:
            found = [(projection, expert, parts)]
        for name, number, matrix in found:
            if matrices.setdefault(name, {}).setdefault(number, matrix) is not matrix:
                problems.add(
                    f"{parts['weight'].name} and {matrices[name][number]['weight'].name} are the "
                    "same projection of the same expert. Remove one from the checkpoint."
                )
    count = 1 + max(number for experts in matrices.values() for number in experts)
    for projection, experts in matrices.items():
        with problems.gathering():
            _require_alike(projection, experts, count, saved)
    problems.raise_if_any()

    rows = {name: experts[0]["weight"].rows for name, experts in matrices.items()}
    layer: Layer = {}
    for name, experts in matrices.items():
        # Packing hides a matrix's width, which is the height of the projection that feeds it.
        feeding = PROJECTIONS[:2] if name == "down_proj" else PROJECTIONS[2:]
        width = next((rows[other] for other in feeding if other in rows), None)
        layer[name] = [_matrix(experts[number], width, config) for number in range(count)]
    return layer


def _modules(tensors: Mapping[str, Tensor]) -> dict[tuple[str, int | None], _Parts]:
    """The tensors by projection and expert. A stack of experts has None for its number."""
    modules: dict[tuple[str, int | None], _Parts] = {}
    for name, tensor in tensors.items():
        match = _NAME.match(name)
        assert match is not None
        spelling, _, part = match["rest"].partition(".")
        if spelling not in _SPELLINGS or (part or "weight") not in PARTS:
            raise WrongTarget(
                f"{name} has no place in output/experts, which holds the weights of gate, up and "
                "down projections, without bias terms."
            )
        expert = None if match["expert"] is None else int(match["expert"])
        if len(tensor.shape) != (3 if expert is None else 2) or tensor.size == 0:
            kind = "[experts, out, in]" if expert is None else "[out, in]"
            raise WeightmillError(f"{name} has shape {list(tensor.shape)}, and must be {kind}.")
        if (tensor.shape[0] if expert is None else expert + 1) > MAX_EXPERTS:
            raise WeightmillError(f"{name} passes the limit of {MAX_EXPERTS} experts in a layer.")
        parts = modules.setdefault((_SPELLINGS[spelling], expert), {})
        if parts.setdefault(part or "weight", tensor) is not tensor:
            raise WeightmillError(
                f"{name} and {parts[part or 'weight'].name} are the same projection of the same "
                "expert. Remove one from the checkpoint."
            )
    for parts in modules.values():
        _require_complete(parts)
    return modules


def _require_complete(parts: _Parts) -> None:
    weight = parts.get("weight")
    if weight is not None and weight.dtype in FLOATS and len(parts) == 1:
        return
    first = next(iter(parts.values()))
    if weight is None or weight.dtype != "U32" or len(parts) != len(PARTS):
        held = ", ".join(f"{part} ({tensor.dtype})" for part, tensor in parts.items())
        raise WeightmillError(
            f"The module of {first.name} has {held}. An expert needs a float or FP8 weight, or "
            "MLX's affine quantisation: a U32 weight, scales and biases."
        )
    if any(tensor.shape[:-1] != weight.shape[:-1] for tensor in parts.values()):
        raise WeightmillError(
            f"The scales and biases of {weight.name} do not have its rows, "
            f"{list(weight.shape[:-1])}. Quantise the checkpoint again."
        )


def _is_transposed(modules: Mapping[tuple[str, int | None], _Parts]) -> bool:
    """Llama 4 and Qwen3-VL stack [experts, in, out]. No pair of shapes fits both orders."""
    fused, down = modules.get((FUSED, None)), modules.get(("down_proj", None))
    if fused is None or down is None or len(fused) > 1:
        return False
    _, inner, hidden = down["weight"].shape
    return fused["weight"].shape[1:] == (hidden, 2 * inner)


def _unstacked(
    projection: str, stacks: _Parts, transposed: bool
) -> Iterator[tuple[str, int, _Parts]]:
    count, height, _ = stacks["weight"].shape
    for expert in range(count):
        parts = {part: _rows(stack, expert * height, height) for part, stack in stacks.items()}
        if transposed:
            parts = {"weight": transpose(parts["weight"])}
        for name, matrix in _halves(parts) if projection == FUSED else [(projection, parts)]:
            yield name, expert, matrix


def _halves(fused: _Parts) -> list[tuple[str, _Parts]]:
    weight = fused["weight"]
    height, odd = divmod(weight.rows, 2)
    if odd:
        raise WeightmillError(
            f"{weight.name} has {weight.rows} rows an expert, which is not a gate and an up "
            "projection of one size."
        )
    return [
        (name, {part: _rows(tensor, start, height) for part, tensor in fused.items()})
        for name, start in (("gate_proj", 0), ("up_proj", height))
    ]


def _rows(tensor: Tensor, start: int, count: int) -> Tensor:
    if isinstance(tensor, Stored):
        # With no step between, bytes that pass through need no copy in the cache.
        offset = tensor.offset + start * tensor.cols * NUMPY[tensor.dtype].itemsize
        return replace(tensor, shape=(count, tensor.cols), offset=offset)
    return slice_rows(tensor, start, start + count)


def _require_alike(
    projection: str, experts: Mapping[int, _Parts], count: int, saved: Mapping[str, Tensor]
) -> None:
    some = next(iter(experts.values()))["weight"].name
    if missing := [str(number) for number in range(count) if number not in experts]:
        name, numbered = re.subn(r"(?<=\.experts\.)\d+(?=\.)", missing[0], some)
        lead = f"There is no {name}: its layer" if numbered else f"The layer of {some}"
        raise WeightmillError(
            f"{lead} has {count} experts, and {projection} is missing from expert "
            f"{', '.join(missing[:8])}. Get a complete copy of the checkpoint."
        )

    def form(tensor: Tensor) -> tuple[str, tuple[int, ...]]:
        # An adapter turns the experts that it touches into float32, and them alone.
        dtype = saved.get(tensor.name, tensor).dtype
        return "BF16" if dtype in FP8 else dtype, tensor.shape

    first = {part: form(tensor) for part, tensor in experts[0].items()}
    for parts in experts.values():
        for part in PARTS[: len(parts)]:
            if (found := form(parts[part])) != first[part]:
                raise WeightmillError(
                    f"{parts[part].name} is {found[0]} {list(found[1])}, and "
                    f"{experts[0][part].name} is {first[part][0]} {list(first[part][1])}. The "
                    "experts of a layer must have one shape and one dtype."
                )


def _matrix(parts: _Parts, width: int | None, config: Mapping[str, Any]) -> Tensor:
    if len(parts) == 1:
        return parts["weight"]
    return packed(parts["weight"], parts["scales"], parts["biases"], width, config)
