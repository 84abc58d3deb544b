"""SmolVLM 2: a Llama text model beside a SigLIP vision tower."""

from weightmill.models.reading.wrapper import nested

TOWERS = ("vision_model", "connector")
FAMILY = nested("SmolVLM model", "llama", TOWERS, tied=False, projector=True)
