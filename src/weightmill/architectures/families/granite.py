"""Granite: Llama with four multipliers."""

from dataclasses import replace

from weightmill.architectures.families import llama
from weightmill.architectures.family import Family
from weightmill.architectures.fields import Fields
from weightmill.architectures.model import DecoderConfig


def read_config(fields: Fields) -> DecoderConfig:
    return replace(
        llama.read_config(fields),
        attention_scale=fields.number("attention_multiplier", 1.0),
        embedding_multiplier=fields.number("embedding_multiplier", 1.0),
        residual_multiplier=fields.number("residual_multiplier", 1.0),
        logits_divisor=fields.number("logits_scaling", 1.0),
    )


FAMILY = Family("Granite", read_config, llama.DEFAULTS, llama.NAMES)
