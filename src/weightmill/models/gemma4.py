"""The text model of a multimodal Gemma 4."""

from weightmill.models.reading.wrapper import Nested

FAMILY = Nested(
    "Gemma 4",
    "gemma4_text",
    towers=("vision_tower", "audio_tower", "embed_vision", "embed_audio"),
    tied=True,
    mlx=("gemma4_text",),
    mlx_vocab_size=262144,
)
