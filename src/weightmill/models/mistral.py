"""Mistral: Llama with a sliding window."""

from dataclasses import replace

from weightmill.models import llama
from weightmill.models.decoder.model import DecoderConfig
from weightmill.models.reading.family import Family
from weightmill.models.reading.fields import Fields

DEFAULTS = {
    **llama.DEFAULTS,
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
}


def read_config(fields: Fields) -> DecoderConfig:
    config, window = llama.read_base(fields), llama.sliding_window(fields)
    # transformers loads a Mistral config that lists layer_types as Ministral, which honours them.
    sliding = llama.sliding_layers(fields, [True] * config.n_layer)
    return replace(config, sliding_windows=tuple(window * slides for slides in sliding))


FAMILY = Family("Mistral", read_config, DEFAULTS, llama.NAMES, architecture=llama.ARCHITECTURE)
