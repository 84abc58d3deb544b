"""Mistral 3: a Mistral or Ministral 3 text model beside Pixtral's vision tower."""

from weightmill.models.reading.wrapper import nested

TOWERS = ("vision_tower", "multi_modal_projector")
FAMILY = nested("Mistral 3 model", "mistral", TOWERS, tied=True)
