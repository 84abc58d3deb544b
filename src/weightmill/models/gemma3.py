"""Gemma 3 with its vision tower."""

from weightmill.models.reading.wrapper import Nested

FAMILY = Nested(
    "Gemma 3 model",
    "gemma3_text",
    towers=("vision_tower", "multi_modal_projector"),
    tied=True,
    mlx=("gemma3_text",),
    mlx_vocab_size=262208,
)
