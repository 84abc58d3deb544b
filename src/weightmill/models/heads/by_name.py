"""Qwen3-Reranker is saved as a plain language model, so only its name or its card tells."""

import re
from dataclasses import replace

from weightmill.sources.checkpoints.checkpoint import Checkpoint
from weightmill.sources.checkpoints.files import reading
from weightmill.sources.checkpoints.names import CARD
from weightmill.sources.checkpoints.open import with_file

CARD_BYTES = 1 << 16  # the front matter and the title come first
_NAME = r"qwen3-(vl-)?reranker"
# A card's title or its base model. The cards of the embedding models mention the rerankers too.
_IN_CARD = re.compile(rf"(?im)^[^ -~\n]*(# +|base_model:\s*(- +)?(\S*/)?)[\"']?{_NAME}".encode())


def with_deciding_card(checkpoint: Checkpoint) -> Checkpoint:
    """A card that makes a reranker of the model is recorded and copied, as its config is."""
    if not is_qwen3(checkpoint) or CARD not in checkpoint.listing:
        return checkpoint
    carded = with_file(checkpoint, CARD)
    # Any other card is only watched, in case an edit makes it such a one.
    companions = carded.companions if has_reranker_card(carded) else checkpoint.companions
    return replace(carded, companions=companions)


def is_qwen3(checkpoint: Checkpoint) -> bool:
    return checkpoint.config.get("model_type") in ("qwen3", "qwen3_vl")


def has_reranker_card(checkpoint: Checkpoint) -> bool:
    if CARD not in checkpoint.companions:
        return False
    with reading(checkpoint.companions[CARD]) as (file, _):
        return _IN_CARD.search(file.read(CARD_BYTES)) is not None


def is_qwen3_reranker(checkpoint: Checkpoint) -> bool:
    names = (checkpoint.hub.repo if checkpoint.hub else "", checkpoint.config.get("_name_or_path"))
    is_named = any(re.search(_NAME, str(name), re.IGNORECASE) for name in names)
    return is_qwen3(checkpoint) and (is_named or has_reranker_card(checkpoint))
