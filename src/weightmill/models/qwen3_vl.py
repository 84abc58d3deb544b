"""Qwen3-VL with its vision tower."""

from weightmill.models.reading.wrapper import Nested

FAMILY = Nested(
    "Qwen3-VL model",
    "qwen3_vl_text",
    towers=("visual",),
    lifted=("deepstack_visual_indexes",),  # The text model takes features from these layers.
    mlx=("qwen3_vl_text",),
)
