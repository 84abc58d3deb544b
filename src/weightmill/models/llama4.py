"""Llama 4 with its vision tower."""

from weightmill.models.reading.wrapper import Nested

FAMILY = Nested(
    "Llama 4 model",
    "llama4_text",
    towers=("vision_model", "multi_modal_projector"),
    mlx=("llama4_text",),
)
