"""Qwen3-VL with its vision tower."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from weightmill.models.reading.wrapper import nested
from weightmill.sources.checkpoints.checkpoint import Checkpoint

_NESTED = nested("Qwen3-VL model", "qwen3_vl_text", ("visual",), tied=False)


def _config(checkpoint: Checkpoint) -> Mapping[str, Any]:
    """The text model takes features from these layers of the tower, so its file counts them."""
    vision, key = checkpoint.config.get("vision_config"), "deepstack_visual_indexes"
    layers = {key: vision[key]} if isinstance(vision, dict) and key in vision else {}
    return {**_NESTED.config(checkpoint), **layers}


FAMILY = replace(_NESTED, config=_config)
