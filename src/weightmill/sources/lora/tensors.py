"""What each tensor of an adapter is."""

import re
from dataclasses import dataclass

from weightmill.dtypes import FLOATS
from weightmill.errors import Problems
from weightmill.sources.checkpoints.checkpoint import Checkpoint
from weightmill.sources.checkpoints.ungathered import GATHER
from weightmill.sources.lora.config import LoraConfig
from weightmill.sources.lora.mlx import as_peft_factors
from weightmill.sources.lora.names import EMBEDDINGS, bare
from weightmill.tensors.recipes.tensor import Tensor

_FACTOR = re.compile(
    r"(?P<module>.+)\.lora_(?P<embedding>embedding_)?(?P<factor>[ABab])"
    r"(\.weight|(?P<bias>\.bias))?"
)
_TOKENS = re.compile(r"(?P<module>.+)\.token_adapter\.trainable_tokens_delta")
# What PEFT keeps of a module as it was before training.
_FROZEN = (".original_module.", ".trainable_tokens_original")
_PEFT_LAYERS = re.compile(r"\.(base_layer|token_adapter|modules_to_save)(?=\.)|\.base_layer$")
# PEFT's own wrapper, perhaps twice, and whatever module held it.
_PEFT_MODEL = re.compile(r"^(.*\.)?base_model\.model\.")
_PACKED = re.compile(r"(.+\.)(weight\.absmax|SCB|qweight)")


@dataclass(frozen=True)
class Factors:
    module: str  # as PEFT saw it, which is what its patterns match
    a: Tensor
    b: Tensor
    bias: Tensor | None
    is_embedding: bool  # the update is the transpose of B @ A


@dataclass(frozen=True)
class Tokens:
    """Rows of an embedding or a head that were trained, and replace the base's."""

    indices: tuple[int, ...]
    rows: Tensor


@dataclass(frozen=True)
class AdapterTensors:
    factors: tuple[Factors, ...]
    saved: dict[str, Tensor]  # whole tensors that replace the base's
    tokens: dict[str, Tokens]  # by the name of the weight


def sort_tensors(adapter: Checkpoint, lora: LoraConfig) -> AdapterTensors:
    problems, saved, tokens = Problems(), {}, {}
    groups: dict[tuple[str, bool], dict[str, Tensor]] = {}
    # A whole state dict has the quantised modules too, which training cannot have changed.
    packed = tuple(found[1] for found in map(_PACKED.fullmatch, adapter.tensors) if found)
    for full_name, tensor in adapter.tensors.items():
        if full_name.startswith(packed) and ".lora_" not in full_name:
            continue
        name = _PEFT_MODEL.sub("", full_name)
        match = _FACTOR.fullmatch(name)
        if match and match["factor"].islower() != lora.from_mlx:
            match = None
        if match and not tensor.size:
            problems.add(
                f"{adapter.label} holds empty factors, as a save under DeepSpeed ZeRO-3 or FSDP "
                f"leaves them. {GATHER}"
            )
        elif match and tensor.dtype in FLOATS and not (match["bias"] and match["factor"] == "A"):
            group = groups.setdefault((match["module"], bool(match["embedding"])), {})
            group["bias" if match["bias"] else match["factor"].upper()] = tensor
        elif ".lora_" in name or lora.from_mlx:
            problems.add(
                f"{full_name} ({tensor.dtype}) in {adapter.label} is no part of plain LoRA. "
                f"{lora.remedy}"
            )
        elif trained := _TOKENS.fullmatch(name):
            module = _PEFT_LAYERS.sub("", trained["module"])
            # A tied head that the config doesn't name repeats the embedding's rows.
            if indices := lora.tokens_of(module):
                tokens[f"{module}.weight"] = Tokens(indices, tensor)
            elif not lora.trainable_tokens or bare(f"{module}.weight") != "lm_head.weight":
                problems.add(f"{adapter.label} has no trainable_token_indices for {full_name}.")
        elif not any(part in name for part in _FROZEN):
            saved[_PEFT_LAYERS.sub("", name)] = tensor

    factors = []
    for (module, is_embedding), group in groups.items():
        if "A" in group and "B" in group:
            a, b = group["A"], group["B"]
            if lora.from_mlx:
                a, b = as_peft_factors(a, b, bare(module) in EMBEDDINGS)
            plain = _PEFT_LAYERS.sub("", module)
            factors.append(Factors(plain, a, b, group.get("bias"), is_embedding))
        else:
            lacking = "lora_B" if "A" in group else "lora_A"
            problems.add(f"{adapter.label} lacks the {lacking} of {module}. Save it again.")
    if lora.trainable_tokens and not tokens:
        problems.add(
            f"{adapter.label} sets trainable_token_indices, and lacks their rows. Save it again."
        )
    if not groups and not problems.found:
        problems.add(
            f"{adapter.label} holds no lora_A and lora_B tensors, so there is nothing to merge. "
            "Save it again with PEFT's save_pretrained()."
        )
    problems.raise_if_any()
    return AdapterTensors(tuple(factors), saved, tokens)
