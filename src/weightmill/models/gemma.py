"""Gemma: Llama with GELU, a scaled embedding, and norms that multiply by 1 + w."""

import math
from dataclasses import replace
from typing import Any

from weightmill.models import llama
from weightmill.models.decoder.model import DecoderConfig
from weightmill.models.gguf.names import Architecture
from weightmill.models.reading.family import Family, Names, Saved
from weightmill.models.reading.fields import Fields

DEFAULTS = {
    **llama.DEFAULTS,
    "vocab_size": 256000,
    "hidden_size": 3072,
    "intermediate_size": 24576,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "head_dim": 256,
    "hidden_act": "gelu_pytorch_tanh",
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
}


def norm(module: str) -> Saved:
    return Saved(f"layers.{{layer}}.{module}", less_one=True)


NAMES: Names = {
    **llama.NAMES,
    "norm1": norm("input_layernorm"),
    "norm2": norm("post_attention_layernorm"),
    "norm_final": Saved("norm", less_one=True),
}


def read_base(fields: Fields, **rope: Any) -> DecoderConfig:
    config = llama.read_base(fields, **rope)
    return replace(
        config,
        embedding_multiplier=math.sqrt(config.d_model),
        biases=llama.attention_biases(fields),
        causal=not fields.flag("use_bidirectional_attention"),
    )


def read_config(fields: Fields) -> DecoderConfig:
    config = read_base(fields)
    # The first releases say gelu and mean its tanh form, as transformers knows.
    return replace(config, activation="gelu_tanh") if config.activation == "gelu" else config


ARCHITECTURE = Architecture(
    "gemma",
    activation="gelu_tanh",
    head="never",
    fixed=lambda config: {"embedding_multiplier": math.sqrt(config.d_model)},
)
FAMILY = Family(
    "Gemma",
    read_config,
    DEFAULTS,
    NAMES,
    architecture=ARCHITECTURE,
    harmless=("hidden_activation",),
)
