"""Qwen3.5 as it is published: the text model beside a vision tower."""

from weightmill.models.reading.wrapper import Nested

FAMILY = Nested("Qwen3.5", "qwen3_5_text", towers=("visual",), mlx=("qwen3_5_text",))
