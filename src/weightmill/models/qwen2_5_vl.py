"""Qwen2.5-VL with its vision tower."""

from weightmill.models.reading.wrapper import Nested

FAMILY = Nested("Qwen2.5-VL model", "qwen2_5_vl_text", towers=("visual",), mlx=("qwen2_5_vl_text",))
