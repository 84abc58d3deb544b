"""Gemma 3n with its towers for pictures and sound."""

from weightmill.models.reading.wrapper import Nested

FAMILY = Nested(
    "Gemma 3n model",
    "gemma3n_text",
    towers=("vision_tower", "audio_tower", "embed_vision", "embed_audio"),
    tied=True,
    harmless=("audio_soft_tokens_per_image",),
    mlx=("gemma3n_text",),
)
