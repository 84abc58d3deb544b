"""What an adapter does to a model's two ends: the embedding and the head, which may be tied."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from weightmill.sources.lora.config import LoraConfig
from weightmill.sources.lora.tensors import AdapterTensors, BaseNames, bare
from weightmill.tensors.recipes.tensor import Tensor

_EMBEDDINGS = ("embed_tokens", "wte", "decoder.embed_tokens")
_TIED_BY_DEFAULT = ("gpt2", "whisper")


@dataclass(frozen=True)
class Ends:
    embedding: str  # the base's names; a tied head need not be in the base
    head: str
    was_tied: bool
    stays_tied: bool
    has_factors: bool
    shared: str | None  # an end that was saved alone while it was still one tensor with the other
    new_rows: int | None  # of an embedding that the adapter saved whole


def find_ends(
    tensors: Mapping[str, Tensor],
    config: Mapping[str, Any],
    lora: LoraConfig,
    parts: AdapterTensors,
) -> Ends | None:
    """None if the tensors hold no token embedding that we know."""
    names = BaseNames(tensors)
    embedding = next(filter(None, (names.find(f"{name}.weight") for name in _EMBEDDINGS)), None)
    if embedding is None:
        return None
    head = "proj_out.weight" if config.get("model_type") == "whisper" else "lm_head.weight"
    head = names.find(head) or head
    declared = config.get("tie_word_embeddings", config.get("tie_weights"))
    if declared is None:
        declared = head not in tensors or config.get("model_type") in _TIED_BY_DEFAULT

    ends = {bare(embedding), bare(head)}
    factored = ends.intersection(bare(f"{factors.module}.weight") for factors in parts.factors)
    saved = {bare(name): tensor for name, tensor in parts.saved.items() if bare(name) in ends}
    # PEFT trains a copy of each module to save, which parts it from its twin.
    copied = any(
        name.endswith(f"{module}.weight")
        for name in parts.saved
        if bare(name) in ends
        for module in lora.modules_to_save
    )
    if lora.keeps_tie:
        parted = len(factored) == 1 or (copied and len(saved) == 1)
    else:
        parted = bool(factored) or copied
    rows = next((tensor.rows for tensor in saved.values()), None)
    tied = bool(declared)
    alone = [name for name in (embedding, head) if [bare(name)] == list(saved)]
    shared = alone[0] if alone and tied and not copied else None
    return Ends(embedding, head, tied, tied and not parted, bool(factored), shared, rows)
