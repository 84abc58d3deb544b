"""Mistral 3: a Mistral, Ministral 3 or Mistral 4 text model beside Pixtral's vision tower."""

from weightmill.models.reading.wrapper import Nested

FAMILY = Nested(
    "Mistral 3 model",
    "mistral",
    towers=("vision_tower", "multi_modal_projector"),
    tied=True,
    mlx=("mistral", "llama", "ministral", "ministral3", "mistral4"),
)
