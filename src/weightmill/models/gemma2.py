"""Gemma 2: Gemma with norms on the layers' outputs, caps, and a window in every other layer."""

import math
from dataclasses import replace
from typing import Any

from weightmill.models import gemma, llama
from weightmill.models.decoder.model import DecoderConfig
from weightmill.models.gguf.config import mixes_windows
from weightmill.models.gguf.draft import Draft
from weightmill.models.reading.family import ACTIVATIONS, Family, Names
from weightmill.models.reading.fields import Fields

DEFAULTS = {
    **gemma.DEFAULTS,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "hidden_activation": "gelu_pytorch_tanh",
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "final_logit_softcapping": 30.0,
    "attn_logit_softcapping": 50.0,
}

NAMES: Names = {
    **gemma.NAMES,
    "norm1_post": gemma.norm("post_attention_layernorm"),
    "norm2": gemma.norm("pre_feedforward_layernorm"),
    "norm2_post": gemma.norm("post_feedforward_layernorm"),
}


def cap(fields: Fields, key: str) -> float:
    return fields.number(key) if fields.given(key) else 0.0


def read_base(fields: Fields, period: int, **rope: Any) -> DecoderConfig:
    """`period` is that of the layers without a window, unless the config lists them."""
    config = gemma.read_base(fields, **rope)
    return replace(
        config,
        activation=fields.choice("hidden_activation", ACTIVATIONS),
        post_norms=True,
        attention_scale=1 / math.sqrt(fields.number("query_pre_attn_scalar")),
        logits_cap=cap(fields, "final_logit_softcapping"),
        sliding_windows=llama.periodic_windows(fields, config.n_layer, period),
    )


def read_config(fields: Fields) -> DecoderConfig:
    return replace(read_base(fields, 2), attention_cap=cap(fields, "attn_logit_softcapping"))


def built_in_scale(config: DecoderConfig, layers_of_27b: int) -> float:
    """llama.cpp knows the 27B model, whose attention scale is its own, by its number of layers."""
    is_27b = config.n_layer == layers_of_27b
    width = config.d_model // config.n_head if is_27b else config.head_dim
    return 1 / math.sqrt(max(width, 1))


def place(config: DecoderConfig, file: Draft) -> None:
    if not (config.attention_cap and config.logits_cap):
        file.refuse("attention scores or logits without a cap")
    if config.n_layer == 1:
        file.refuse("a single layer")
    if not mixes_windows(config):  # The graph would assume a window of 4096.
        file.writer.add_sliding_window(config.max_seq_len)


ARCHITECTURE = replace(
    gemma.ARCHITECTURE,
    name="gemma2",
    windows=True,
    carries=("post_norms", "attention_cap", "logits_cap"),
    attention_scale=lambda config: built_in_scale(config, 46),
)
FAMILY = Family(
    "Gemma 2",
    read_config,
    DEFAULTS,
    NAMES,
    architecture=ARCHITECTURE,
    place=place,
    harmless=("sliding_window_size",),
)
