"""Ministral 8B, as which transformers saves a Mistral that lists its layer_types."""

from dataclasses import replace

from weightmill.models import llama, mistral

FAMILY = mistral.FAMILY.but(
    "Ministral",
    gguf=llama.GRAPH,
    mlx=replace(mistral.PORT, known_as="mistral"),
    view=True,
)
