"""A checkpoint that holds a model of another family: nested, or in a layout of its own."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from weightmill.errors import WeightmillError, warn
from weightmill.sources.checkpoints.checkpoint import Checkpoint
from weightmill.tensors.recipes.tensor import Tensor

Tensors = Mapping[str, Tensor]

# Where the releases of transformers have kept the text model of a multimodal one.
TEXT_PREFIXES = (
    "language_model.model.",
    "language_model.",
    "model.language_model.model.",
    "model.language_model.",
    "model.text_model.",
    "text_model.",
)
# Of an outer config: what `nested` reads, and what shapes only the towers and their projectors.
_OUTER_KEYS = (
    *("text_config", "tie_word_embeddings", "is_causal", "vocab_size"),
    *("vision_config", "audio_config", "perceiver_config", "vision_feature_layer"),
    *("mm_tokens_per_image", "vision_soft_tokens_per_image", "image_seq_len", "scale_factor"),
    *("projector_hidden_act", "multimodal_projector_bias", "spatial_merge_size"),
    "use_reentrant_checkpointing",
)


@dataclass(frozen=True)
class Wrapper:
    title: str
    config: Callable[[Checkpoint], Mapping[str, Any]]  # the inner model's, with its model_type
    tensors: Callable[[Checkpoint, Tensors], Tensors]  # the inner model's, out of all
    prefixes: tuple[str, ...] = ()  # which its names may have, besides its family's
    # The keys of the outer config, with their values, that neither model is known to take.
    unread: Callable[[Checkpoint], Iterable[tuple[str, Any]]] = lambda _: ()


def nested(
    title: str, text_type: str, towers: tuple[str, ...], *, tied: bool, projector: bool = False
) -> Wrapper:
    """A text model in text_config, beside the modules in `towers`, which serve other media.

    `text_type` and `tied` are transformers' defaults. `projector` says that the towers can
    become mmproj.gguf.
    """
    starts = tuple(f"{outer}{tower}." for tower in towers for outer in ("", "model."))

    def config(checkpoint: Checkpoint) -> Mapping[str, Any]:
        outer, text = checkpoint.config, checkpoint.config.get("text_config") or {}
        if not isinstance(text, Mapping):
            raise WeightmillError(f"config.json of {checkpoint.label}: text_config is no object.")
        # The head belongs to the outer model, so the outer config has the first word on it.
        # Mistral Small 3.1 says nothing, and has a head of its own although the default is tied.
        usual = tied and not any(name.endswith("lm_head.weight") for name in checkpoint.tensors)
        tie = outer.get("tie_word_embeddings", text.get("tie_word_embeddings", usual))
        causal = {"is_causal": outer["is_causal"]} if "is_causal" in outer else {}
        return {"model_type": text_type, **causal, **text, "tie_word_embeddings": tie}

    def tensors(checkpoint: Checkpoint, found: Tensors) -> Tensors:
        kept = {name: tensor for name, tensor in found.items() if not name.startswith(starts)}
        if len(kept) < len(found):
            rest = "Build output/mmproj.gguf for the rest." if projector else "It reads only text."
            warn(f"The output is the text model of {checkpoint.label}, a {title}. {rest}")
        return kept

    def unread(checkpoint: Checkpoint) -> Iterator[tuple[str, Any]]:
        text = config(checkpoint)
        for key, value in checkpoint.config.items():
            # Some programs repeat the text model's fields outside it.
            if key not in _OUTER_KEYS and value not in (None, text.get(key)):
                yield key, value

    return Wrapper(title, config, tensors, TEXT_PREFIXES, unread)
