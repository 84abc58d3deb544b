"""Granite: Llama with four multipliers."""

from dataclasses import replace

from weightmill.models import llama
from weightmill.models.decoder.model import DecoderConfig
from weightmill.models.reading.family import Family
from weightmill.models.reading.fields import Fields


def read_config(fields: Fields) -> DecoderConfig:
    return replace(
        llama.read_config(fields),
        attention_scale=fields.number("attention_multiplier", 1.0),
        embedding_multiplier=fields.number("embedding_multiplier", 1.0),
        residual_multiplier=fields.number("residual_multiplier", 1.0),
        logits_divisor=fields.number("logits_scaling", 1.0),
    )


ARCHITECTURE = replace(llama.ARCHITECTURE, name="granite", multipliers=True)
FAMILY = Family("Granite", read_config, llama.DEFAULTS, llama.NAMES, architecture=ARCHITECTURE)
