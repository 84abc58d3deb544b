"""The text model of a multimodal Gemma 4."""

from weightmill.models.reading.wrapper import nested

TOWERS = ("vision_tower", "audio_tower", "embed_vision", "embed_audio")
FAMILY = nested("Gemma 4", "gemma4_text", TOWERS, tied=True)
