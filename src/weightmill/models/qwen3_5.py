"""Qwen3.5 as it is published: the text model beside a vision tower."""

from weightmill.models.reading.wrapper import nested

FAMILY = nested("Qwen3.5", "qwen3_5_text", ("visual",), tied=False)
