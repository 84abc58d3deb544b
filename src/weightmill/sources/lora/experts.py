"""LoRA on stacked experts, which transformers 5 holds as two parameters a layer.

PEFT stacks the factors too: expert e has rows e * rank to (e + 1) * rank of A, and every column of
B that is e more than a multiple of the number of experts. A checkpoint may hold the experts apart.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from weightmill.dtypes import FLOATS, NUMPY
from weightmill.errors import WeightmillError
from weightmill.sources.checkpoints.layouts import LISTED
from weightmill.sources.lora.config import LoraConfig
from weightmill.sources.lora.names import BaseNames
from weightmill.sources.lora.tensors import Factors
from weightmill.tensors.recipes.lora import every_nth_column, low_rank
from weightmill.tensors.recipes.tensor import Tensor, constant
from weightmill.tensors.recipes.views import concatenate, slice_rows, stack, transpose

# Parameter -> Granite's name for it, and the spellings of the matrices whose rows it joins.
_PARAMETERS = {
    "gate_up_proj": ("input_linear", (("gate_proj", "up_proj"), ("w1", "w3"))),
    "up_proj": ("", (("up_proj",),)),  # of experts without a gate
    "down_proj": ("output_linear", (("down_proj",), ("w2",))),
}
# Older releases saved the factors the other way round, which a square shape would hide.
_CHECKED_PEFT = (0, 22)


@dataclass(frozen=True)
class _Experts:
    """One parameter of a layer's experts, as the base stores it."""

    stacked: str | None  # the name of the stack, if the checkpoint holds one
    matrices: list[list[Tensor]]  # each expert's, whose rows follow each other
    shape: tuple[int, int]  # of those together

    def plus(self, products: Sequence[tuple[Tensor, Tensor]], scale: float) -> dict[str, Tensor]:
        merged = []
        for matrices, (left, right) in zip(self.matrices, products, strict=True):
            first = 0
            for matrix in matrices:
                rows = slice_rows(left, first, first + matrix.rows)
                merged.append(low_rank(matrix, rows, right, scale))
                first += matrix.rows
        if self.stacked:
            return {self.stacked: replace(stack(merged), name=self.stacked)}
        return {tensor.name: tensor for tensor in merged}


def is_stacked(factors: Factors) -> bool:
    return factors.module.endswith(".experts")


def is_listed(factors: Factors) -> bool:
    return LISTED.fullmatch(factors.module) is not None


def is_switched(factors: Factors) -> bool:
    """MLX's factors for one projection of all experts."""
    return len(factors.b.shape) == 3 and factors.a.name.endswith(".lora_a")


def merge_stacked(
    tensors: Mapping[str, Tensor],
    names: BaseNames,
    factors: Factors,
    others: Sequence[Factors],
    lora: LoraConfig,
) -> dict[str, Tensor]:
    """The merged tensors. The adapter doesn't name the parameter, so its shapes must tell."""
    module = factors.module
    layer = _layer(tensors, names, module)
    for parameter, experts in layer.items():
        rank, count = lora.rank_of(f"{module}.{parameter}"), len(experts.matrices)
        a, b = factors.a, factors.b
        if (a.shape, b.shape) != ((count * rank, a.cols), (b.rows, count * rank)):
            continue
        flipped = _is_flipped(factors, experts)
        if "up_proj" in layer and (flipped is not False or lora.peft_version < _CHECKED_PEFT):
            continue  # Each of these two has the other's shape, turned.
        if flipped is None and (b.rows, a.cols) == experts.shape:
            has_biases = names.find(f"{module}.down_proj_bias") is not None
            flipped = _square_is_flipped(layer, factors, others, lora, has_biases)
        if flipped is None:
            continue
        products = [
            (every_nth_column(b, e, count), slice_rows(a, e * rank, (e + 1) * rank))
            for e in range(count)
        ]
        if flipped:
            products = [(transpose(right), transpose(left)) for left, right in products]
        return experts.plus(products, lora.scale_of(f"{module}.{parameter}"))
    raise _misfit(factors, lora)


def merge_switched(
    tensors: Mapping[str, Tensor], names: BaseNames, factors: Factors, lora: LoraConfig
) -> dict[str, Tensor]:
    block, _, projection = factors.module.rpartition(".switch_mlp.")
    parameter = "down_proj" if projection == "down_proj" else "gate_up_proj"
    experts = _layer(tensors, names, f"{block}.experts").get(parameter)
    is_half = parameter == "gate_up_proj"
    a, b, rank = factors.a, factors.b, lora.rank
    count, height = b.shape[:2]
    if (
        experts is None
        or projection not in ("gate_proj", "up_proj", "down_proj")
        or (count, b.cols, a.rows) != (len(experts.matrices), rank, count * rank)
        or experts.shape != (height * (2 if is_half else 1), a.cols)
    ):
        raise _misfit(factors, lora)
    nothing = constant(b.name, np.zeros((height, rank), NUMPY[b.dtype]))
    products = []
    for e in range(count):
        left = slice_rows(b, e * height, (e + 1) * height)
        if is_half:
            left = concatenate([left, nothing] if projection == "gate_proj" else [nothing, left])
        products.append((left, slice_rows(a, e * rank, (e + 1) * rank)))
    return experts.plus(products, lora.scale_of(factors.module))


def merge_listed(
    tensors: Mapping[str, Tensor], names: BaseNames, listed: Sequence[Factors], lora: LoraConfig
) -> dict[str, Tensor]:
    """Factors of one Linear for each expert, into stacks that are stored (in, out)."""
    stacks: dict[str, list[Tensor]] = {}
    for factors in listed:
        module, _, number = factors.module.rpartition("s.")
        name, expert = names.find(module), int(number)
        if name is not None and name not in stacks:
            stacks[name] = [each[0] for each in _unstacked(tensors[name])]
        experts, rank = stacks.get(name or "", []), lora.rank_of(factors.module)
        a, b = factors.a, factors.b
        if expert >= len(experts) or factors.bias is not None:
            raise _misfit(factors, lora)
        if (a.shape, b.shape) != ((rank, experts[expert].rows), (experts[expert].cols, rank)):
            raise _misfit(factors, lora)
        scale = lora.scale_of(factors.module)
        experts[expert] = low_rank(experts[expert], transpose(a), transpose(b), scale)
    return {name: replace(stack(experts), name=name) for name, experts in stacks.items()}


def _is_flipped(factors: Factors, experts: _Experts) -> bool | None:
    """Whether `B @ A` is the transpose of the stored matrix. None if both or neither fit."""
    product = (factors.b.rows, factors.a.cols)
    straight, flipped = product == experts.shape, product[::-1] == experts.shape
    return None if straight == flipped else flipped


def _square_is_flipped(
    layer: Mapping[str, _Experts],
    factors: Factors,
    others: Sequence[Factors],
    lora: LoraConfig,
    has_biases: bool,
) -> bool | None:
    """The layer's other parameter is never square too, so any factors of its show the way."""
    is_checked = lora.peft_version >= _CHECKED_PEFT
    # Of the experts that are stored (in, out), only those with biases say so to PEFT.
    if is_checked and not has_biases:
        return False
    for other in others:
        for experts in layer.values() if other.module == factors.module else ():
            if (flipped := _is_flipped(other, experts)) is not None:
                return flipped
    if not is_checked or len(layer) < 2:
        return None
    inner, hidden = layer["down_proj"].shape
    return layer["gate_up_proj"].shape == (hidden, 2 * inner)


def _misfit(factors: Factors, lora: LoraConfig) -> WeightmillError:
    return WeightmillError(
        f"The adapter's factors for the stacked experts {factors.module}, {list(factors.a.shape)} "
        f"and {list(factors.b.shape)}, fit neither gate_up_proj nor down_proj of the source, or "
        "are square and of a PEFT before 0.22. Check that the source is the adapter's base. "
        f"{lora.remedy}"
    )


def _layer(tensors: Mapping[str, Tensor], names: BaseNames, module: str) -> dict[str, _Experts]:
    layer = {name: _alike(*_stored(tensors, names, module, name)) for name in _PARAMETERS}
    if layer["gate_up_proj"]:
        del layer["up_proj"]
    return {name: experts for name, experts in layer.items() if experts}


def _alike(stacked: str | None, matrices: list[list[Tensor]]) -> _Experts | None:
    """None unless there are experts, all of floats and of one shape."""
    shapes = {(sum(m.rows for m in expert), m.cols) for expert in matrices for m in expert}
    sound = all(m.dtype in FLOATS and len(m.shape) == 2 for each in matrices for m in each)
    return _Experts(stacked, matrices, shapes.pop()) if sound and len(shapes) == 1 else None


def _unstacked(tensor: Tensor) -> list[list[Tensor]]:
    count, rows = tensor.shape[:2] if len(tensor.shape) == 3 else (0, 0)
    return [[slice_rows(tensor, e * rows, (e + 1) * rows)] for e in range(count)]


def _stored(
    tensors: Mapping[str, Tensor], names: BaseNames, module: str, parameter: str
) -> tuple[str | None, list[list[Tensor]]]:
    granite, spellings = _PARAMETERS[parameter]
    block = module.removesuffix(".experts")
    fused = names.find(f"{module}.{parameter}") or names.find(f"{block}.{granite}.weight")
    if fused and len(tensors[fused].shape) == 3:
        return fused, _unstacked(tensors[fused])
    experts: list[list[Tensor]] = []
    for spelling in spellings:
        while True:
            found = [names.find(f"{module}.{len(experts)}.{each}.weight") for each in spelling]
            if None in found:
                break
            experts.append([replace(tensors[name], name=name) for name in found if name])
    return None, experts
