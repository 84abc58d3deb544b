"""Gemma 3 with its vision tower."""

from weightmill.models.reading.wrapper import nested

TOWERS = ("vision_tower", "multi_modal_projector")
FAMILY = nested("Gemma 3 model", "gemma3_text", TOWERS, tied=True, projector=True)
