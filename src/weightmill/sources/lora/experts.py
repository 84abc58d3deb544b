"""LoRA on stacked experts, which transformers 5 holds as two parameters a layer.

PEFT stacks the factors too: expert e has rows e * rank to (e + 1) * rank of A, and every column of
B that is e more than a multiple of the number of experts. A checkpoint may hold the experts apart.
"""

from collections.abc import Mapping
from dataclasses import replace

from weightmill.dtypes import FLOATS
from weightmill.errors import WeightmillError
from weightmill.sources.lora.config import MERGE_WITH_PEFT, LoraConfig
from weightmill.sources.lora.tensors import BaseNames, Factors
from weightmill.tensors.recipes.lora import every_nth_column, low_rank
from weightmill.tensors.recipes.tensor import Tensor
from weightmill.tensors.recipes.views import slice_rows, stack

# Parameter -> Granite's name for it, and the spellings of the matrices whose rows it joins.
_PARAMETERS = {
    "gate_up_proj": ("input_linear", (("gate_proj", "up_proj"), ("w1", "w3"))),
    "down_proj": ("output_linear", (("down_proj",), ("w2",))),
}
# Older releases may have saved the factors the other way round, which a square shape would hide.
_CHECKED_PEFT = (0, 22)


def is_stacked(factors: Factors) -> bool:
    return factors.module.endswith(".experts")


def merge_stacked(
    tensors: Mapping[str, Tensor], names: BaseNames, factors: Factors, lora: LoraConfig
) -> dict[str, Tensor]:
    """The merged tensors. The adapter doesn't name the parameter, so its shapes must tell."""
    a, b = factors.a, factors.b
    for parameter in _PARAMETERS:
        path = f"{factors.module}.{parameter}"
        rank, scale = lora.rank_of(path), lora.scale_of(path)
        fused, experts = _experts(tensors, names, factors.module, parameter)
        count = len(experts)
        if not experts or (a.shape, b.shape) != ((count * rank, a.cols), (b.rows, count * rank)):
            continue
        if not all(_fits(matrices, b.rows, a.cols) for matrices in experts):
            continue
        if b.rows == a.cols and lora.peft_version < _CHECKED_PEFT:
            break
        merged = []
        for number, matrices in enumerate(experts):
            right = slice_rows(a, number * rank, (number + 1) * rank)
            left, first = every_nth_column(b, number, count), 0
            for matrix in matrices:
                rows = slice_rows(left, first, first + matrix.rows)
                merged.append(low_rank(matrix, rows, right, scale))
                first += matrix.rows
        if fused:
            return {fused: replace(stack(merged), name=fused)}
        return {tensor.name: tensor for tensor in merged}
    raise WeightmillError(
        f"The adapter's factors for the stacked experts {factors.module}, {list(a.shape)} and "
        f"{list(b.shape)}, fit neither gate_up_proj nor down_proj of the source as PEFT 0.22 "
        f"lays them out. Check that the source is the adapter's base. {MERGE_WITH_PEFT}"
    )


def _fits(matrices: list[Tensor], rows: int, cols: int) -> bool:
    sound = all(m.dtype in FLOATS and m.shape[1:] == (cols,) for m in matrices)
    return sound and sum(matrix.rows for matrix in matrices) == rows


def _experts(
    tensors: Mapping[str, Tensor], names: BaseNames, module: str, parameter: str
) -> tuple[str | None, list[list[Tensor]]]:
    """The name of the stack if the checkpoint holds one, and each expert's matrices."""
    granite, spellings = _PARAMETERS[parameter]
    block = module.removesuffix(".experts")
    fused = names.find(f"{module}.{parameter}") or names.find(f"{block}.{granite}.weight")
    if fused and len(tensors[fused].shape) == 3:
        count, rows, _ = tensors[fused].shape
        return fused, [[slice_rows(tensors[fused], e * rows, (e + 1) * rows)] for e in range(count)]
    experts: list[list[Tensor]] = []
    for spelling in spellings:
        while True:
            found = [names.find(f"{module}.{len(experts)}.{each}.weight") for each in spelling]
            if None in found:
                break
            experts.append([replace(tensors[name], name=name) for name in found if name])
    return None, experts
