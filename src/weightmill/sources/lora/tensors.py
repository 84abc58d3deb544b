"""What each tensor of a PEFT adapter is, and which tensor of the base it belongs to."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from weightmill.dtypes import FLOATS
from weightmill.errors import Problems
from weightmill.sources.checkpoints.checkpoint import Checkpoint
from weightmill.sources.lora.config import MERGE_WITH_PEFT
from weightmill.tensors.recipes.tensor import Tensor

_FACTOR = re.compile(
    r"(?P<module>.+)\.lora_(?P<embedding>embedding_)?(?P<factor>[AB])(\.default)?"
    r"(\.weight|(?P<bias>\.bias))?"
)
_PEFT_LAYERS = re.compile(r"\.(base_layer|modules_to_save(\.default)?)(?=\.)|\.base_layer$")
_MODEL_PREFIX = re.compile(r"^(model\.|transformer\.)+")
# transformers 5 renames some modules when it loads them: its name -> the checkpoint's.
_RENAMED = ((".mlp.", ".block_sparse_moe."), (".router.weight", ".router.layer.weight"))


@dataclass(frozen=True)
class Factors:
    module: str  # as PEFT saw it, which is what its patterns match
    a: Tensor
    b: Tensor
    bias: Tensor | None
    is_embedding: bool


@dataclass(frozen=True)
class AdapterTensors:
    factors: tuple[Factors, ...]
    saved: dict[str, Tensor]  # whole tensors that replace the base's


def sort_tensors(adapter: Checkpoint) -> AdapterTensors:
    problems, saved = Problems(), {}
    groups: dict[tuple[str, bool], dict[str, Tensor]] = {}
    for full_name, tensor in adapter.tensors.items():
        name = full_name.removeprefix("base_model.model.")
        match = _FACTOR.fullmatch(name)
        if match and not tensor.size:
            problems.add(
                f"{adapter.label} holds empty factors, as a save under DeepSpeed ZeRO-3 or FSDP "
                "leaves them. Gather the parameters, and save it again."
            )
        elif match and tensor.dtype in FLOATS and not (match["bias"] and match["factor"] == "A"):
            group = groups.setdefault((match["module"], bool(match["embedding"])), {})
            group["bias" if match["bias"] else match["factor"]] = tensor
        elif ".lora_" in name:
            problems.add(
                f"{full_name} ({tensor.dtype}) in {adapter.label} is no part of plain LoRA. "
                f"{MERGE_WITH_PEFT}"
            )
        elif ".original_module." not in name:  # the frozen twin of a module that was saved whole
            saved[_PEFT_LAYERS.sub("", name)] = tensor

    factors = []
    for (module, is_embedding), group in groups.items():
        if "A" in group and "B" in group:
            plain = _PEFT_LAYERS.sub("", module)
            factors.append(Factors(plain, group["A"], group["B"], group.get("bias"), is_embedding))
        else:
            lacking = "lora_B" if "A" in group else "lora_A"
            problems.add(f"{adapter.label} lacks the {lacking} of {module}. Save it again.")
    if not groups and not problems.found:
        problems.add(
            f"{adapter.label} holds no lora_A and lora_B tensors, so there is nothing to merge. "
            "Save it again with PEFT's save_pretrained()."
        )
    problems.raise_if_any()
    return AdapterTensors(tuple(factors), saved)


def bare(name: str) -> str:
    """Without the prefix that depends on which class saved the model."""
    return _MODEL_PREFIX.sub("", name)


class BaseNames:
    """Finds the base's name for a tensor that the adapter names."""

    def __init__(self, names: Iterable[str]) -> None:
        self._names = {bare(name): name for name in names}

    def find(self, name: str) -> str | None:
        spellings = (bare(name), *(bare(name).replace(new, old) for new, old in _RENAMED))
        return next((self._names[each] for each in spellings if each in self._names), None)
