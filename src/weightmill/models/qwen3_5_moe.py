"""Qwen3.5-MoE as it is published: the text model beside a vision tower."""

from weightmill.models.reading.wrapper import nested

FAMILY = nested("Qwen3.5-MoE", "qwen3_5_moe_text", ("visual",), tied=False)
