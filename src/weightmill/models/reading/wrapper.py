"""A checkpoint that holds a model of another family: nested, or in a layout of its own."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from weightmill.errors import WeightmillError
from weightmill.sources.checkpoints.checkpoint import Checkpoint
from weightmill.tensors.recipes.tensor import Tensor

Tensors = Mapping[str, Tensor]
TIE = "tie_word_embeddings"

# Where the releases of transformers have kept the text model of a multimodal one.
TEXT_PREFIXES = (
    "language_model.model.",
    "language_model.",
    "model.language_model.model.",
    "model.language_model.",
    "model.text_model.",
    "text_model.",
)
# Of an outer config: what `Nested` reads, and what shapes only the towers and their projectors.
_OUTER_KEYS = (
    *("text_config", "tie_word_embeddings", "is_causal", "vocab_size"),
    *("vision_config", "audio_config", "perceiver_config", "vision_feature_layer"),
    *("mm_tokens_per_image", "vision_soft_tokens_per_image", "image_seq_len", "scale_factor"),
    *("projector_hidden_act", "multimodal_projector_bias", "spatial_merge_size"),
    "use_reentrant_checkpointing",
)


@dataclass(frozen=True)
class Layout:
    """Files and names of their own, which these functions turn into transformers'."""

    title: str
    config: Callable[[Checkpoint], Mapping[str, Any]]  # with the inner model's model_type
    tensors: Callable[[Checkpoint, Tensors], Tensors]
    with_adapter: Callable[[Checkpoint, Tensors, Checkpoint], dict[str, Tensor]]  # keeps its names
    towers: tuple[str, ...]  # the modules that serve other media


@dataclass(frozen=True)
class Nested:
    """A text model in text_config, beside modules that serve other media."""

    title: str
    text_type: str  # transformers' default for the text model's model_type
    towers: tuple[str, ...]
    tied: bool = False  # transformers' default
    lifted: tuple[str, ...] = ()  # keys of vision_config that the text model's table reads
    harmless: tuple[str, ...] = ()  # keys of the outer config
    renames: tuple[tuple[str, str], ...] = ()  # starts of names that transformers saves wrongly
    mlx: tuple[str, ...] = ()  # the text models that mlx-lm loads inside it
    mlx_vocab_size: int = 0  # if mlx-lm puts this in place of the text model's, unless told

    def config(self, checkpoint: Checkpoint) -> Mapping[str, Any]:
        outer, text = checkpoint.config, checkpoint.config.get("text_config")
        if text is None:  # Older configs have the text model's keys outside.
            text = {k: v for k, v in outer.items() if k not in (*_OUTER_KEYS, *self.harmless)}
            text |= {"model_type": self.text_type, "vocab_size": outer.get("vocab_size")}
        if not isinstance(text, Mapping):
            raise WeightmillError(f"config.json of {checkpoint.label}: text_config is no object.")
        # The head belongs to the outer model, so the outer config has the first word on it.
        # Mistral Small 3.1 says nothing, and has a head of its own although the default is tied.
        has_head = any(name.endswith("lm_head.weight") for name in checkpoint.tensors)
        tie = outer.get(TIE, self.tied and not has_head) or (text.get(TIE) and not has_head)
        vision = outer["vision_config"] if isinstance(outer.get("vision_config"), dict) else {}
        lifted = {key: vision[key] for key in self.lifted if key in vision}
        causal = {"is_causal": outer["is_causal"]} if "is_causal" in outer else {}
        kind = text.get("model_type", outer["model_type"])  # Some repeat the outer one.
        kind = self.text_type if kind == outer["model_type"] else kind
        return {**causal, **text, **lifted, "model_type": kind, TIE: tie or False}

    def tensors(self, checkpoint: Checkpoint, found: Tensors) -> Tensors:
        for wrong, right in self.renames:
            named = {n: right + n.removeprefix(wrong) for n in found if n.startswith(wrong)}
            if found.keys().isdisjoint(named.values()):  # or the copies are refused as spare
                found = {named.get(name, name): tensor for name, tensor in found.items()}
        return found

    def unread(self, checkpoint: Checkpoint) -> Iterator[tuple[str, Any]]:
        """The keys of the outer config, with their values, that neither model is known to take."""
        text = self.config(checkpoint)
        for key, value in checkpoint.config.items():
            # Some programs repeat the text model's fields outside it.
            if key not in (*_OUTER_KEYS, *self.harmless) and value not in (None, text.get(key)):
                yield key, value


Wrapper = Layout | Nested


def in_towers(wrapper: Wrapper, name: str) -> bool:
    return name.removeprefix("model.").startswith(tuple(f"{tower}." for tower in wrapper.towers))
