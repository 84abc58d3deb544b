"""What an adapter does to a model's two ends: the embedding and the head, which may be tied."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from weightmill.errors import WeightmillError
from weightmill.sources.checkpoints.mtp import text_config
from weightmill.sources.lora.config import LoraConfig
from weightmill.sources.lora.names import EMBEDDINGS, ENCODER_EMBEDDINGS, BaseNames, bare
from weightmill.sources.lora.tensors import AdapterTensors
from weightmill.tensors.recipes.equality import same_values
from weightmill.tensors.recipes.tensor import Tensor

TIE_KEYS = ("tie_word_embeddings", "tie_weights", "tie_embedding")


@dataclass(frozen=True)
class Traits:
    """What a family's table says, for an adapter's sake. Modules are without any prefix."""

    embedding: str | None = None  # None if it must be sought among the usual names
    head: str | None = "lm_head"  # None in an encoder
    copies: tuple[str, ...] = ()  # other names of the embedding, if all its uses are one
    tied: bool = False  # unless the config says
    in_out: str | None = None  # "linears", if those are saved (in, out)


@dataclass(frozen=True)
class Ends:
    embedding: str  # the base's names; a tied head need not be in the base
    head: str
    was_tied: bool
    stays_tied: bool
    has_factors: bool
    shared: str | None  # an end that was saved alone while it was still one tensor with the other
    new_rows: int | None  # of an embedding that the adapter saved whole, or added tokens to
    copies: tuple[str, ...]  # other names of the embedding in the base
    uses: tuple[str, ...]  # and in an adapter

    def is_copy(self, name: str) -> bool:
        return bare(name) in self.uses


def find_ends(
    tensors: Mapping[str, Tensor],
    config: Mapping[str, Any],
    lora: LoraConfig,
    parts: AdapterTensors,
    traits: Traits | None = None,
) -> Ends | None:
    """None if the tensors hold no token embedding that we know."""
    names, traits = BaseNames(tensors), traits or Traits()
    if (found := _end_names(names, traits)) is None:
        return None
    embedding, head = found
    has_head = lora.task is None and bare(embedding).rpartition(".")[0] not in ENCODER_EMBEDDINGS
    tied = has_head and _is_tied(config, traits, head in tensors)
    if tied and (pair := doubtful_twins(tensors, config, parts, traits)):
        tied = pair[0].shape == pair[1].shape and same_values(*pair)

    ends = {bare(embedding), bare(head)}
    adapted = {bare(f"{factors.module}.weight") for factors in parts.factors}
    factored = ends & adapted
    saved = {bare(name): tensor for name, tensor in parts.saved.items() if bare(name) in ends}
    # PEFT trains a copy of each module to save, which parts it from its twin.
    copied = {
        bare(name)
        for name in parts.saved
        for module in lora.modules_to_save
        if name.endswith(f"{module}.weight")
    }
    if lora.from_mlx:  # where a tied head is the embedding's own module
        parted = False
    elif lora.keeps_tie:
        parted = len(factored) == 1 or (bool(copied & ends) and len(saved) == 1)
    else:
        parted = bool(factored | copied & ends)
    trained = {bare(name): tokens.indices for name, tokens in parts.tokens.items()}
    parted |= bare(head) in trained and trained[bare(head)] != trained.get(bare(embedding))

    uses = tuple(f"{copy}.weight" for copy in traits.copies)
    if uses and ((tied and parted) or (adapted | copied) & {bare(embedding), *uses}):
        raise WeightmillError(
            f"The adapter trains one use of {embedding} apart from the others, and this "
            "architecture has one embedding for them all. Train it without the embedding and the "
            "head in target_modules and modules_to_save."
        )
    rows = next((tensor.rows for tensor in saved.values()), None)
    if rows is None and (last := max(trained.get(bare(embedding), [0]))) >= tensors[embedding].rows:
        rows = last + 1
    alone = [name for name in (embedding, head) if [bare(name)] == list(saved)]
    shared = alone[0] if alone and tied and not copied & ends else None
    copies = tuple(filter(None, map(names.find, uses)))
    return Ends(
        embedding, head, tied, tied and not parted, bool(factored), shared, rows, copies, uses
    )


def doubtful_twins(
    tensors: Mapping[str, Tensor],
    config: Mapping[str, Any],
    parts: AdapterTensors,
    traits: Traits | None = None,
) -> tuple[Tensor, ...]:
    """The two ends, if the adapter changes one and only their values can tell if they are tied.

    Whatever the config says, transformers leaves a head untied that was saved with other values.
    """
    traits = traits or Traits()
    ends = _end_names(BaseNames(tensors), traits)
    if ends is None or ends[1] not in tensors or not _is_tied(config, traits, has_head=True):
        return ()
    changed = (*parts.saved, *parts.tokens, *(f"{each.module}.weight" for each in parts.factors))
    is_changed = not set(map(bare, ends)).isdisjoint(map(bare, changed))
    return tuple(tensors[name] for name in ends) if is_changed else ()


def _end_names(names: BaseNames, traits: Traits) -> tuple[str, str] | None:
    spellings = filter(None, (traits.embedding, *EMBEDDINGS, *ENCODER_EMBEDDINGS))
    found = (names.find(f"{name}.weight") for name in spellings)
    if (embedding := next(filter(None, found), None)) is None:
        return None
    outer = "language_model." * embedding.startswith("language_model.")
    head = f"{outer}{traits.head or 'lm_head'}.weight"
    return embedding, names.find(head) or head


def _is_tied(config: Mapping[str, Any], traits: Traits, has_head: bool) -> bool:
    flags = (holder.get(key) for holder in (config, text_config(config)) for key in TIE_KEYS)
    return next((bool(flag) for flag in flags if flag is not None), traits.tied or not has_head)
