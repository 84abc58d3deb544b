"""SmolVLM 2: a Llama text model beside a SigLIP vision tower."""

from weightmill.models.reading.wrapper import Nested

FAMILY = Nested("SmolVLM model", "llama", towers=("vision_model", "connector"))
