"""Qwen3.8-Flash-Next as it is published: the text model beside a vision tower."""

from weightmill.models.reading.wrapper import Nested

FAMILY = Nested("Qwen4-Exp", "qwen4_exp_text", towers=("visual",))
