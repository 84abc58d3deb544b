"""OLMo 2: Llama with its norms on the layers' outputs, and on all queries and keys together."""

from dataclasses import replace
from typing import Any

from weightmill.models import llama
from weightmill.models.decoder.model import DecoderConfig
from weightmill.models.gguf.names import Architecture
from weightmill.models.reading.family import Family, Names
from weightmill.models.reading.fields import Fields

DEFAULTS = {**llama.DEFAULTS, "vocab_size": 50304, "rms_norm_eps": 1e-5}

NAMES: Names = {
    **llama.NAMES,
    "attn.q_norm": "layers.{layer}.self_attn.q_norm",
    "attn.k_norm": "layers.{layer}.self_attn.k_norm",
    "norm1_post": "layers.{layer}.post_attention_layernorm",
    "norm2_post": "layers.{layer}.post_feedforward_layernorm",
}


def read_config(fields: Fields, **rope: Any) -> DecoderConfig:
    return replace(
        llama.read_base(fields, **rope),
        pre_norms=False,
        post_norms=True,
        qk_norm=True,
        qk_norm_across_heads=True,
        biases=llama.attention_biases(fields),
    )


ARCHITECTURE = Architecture(
    "olmo2",
    any_head_size=False,
    head="always",
    carries=("pre_norms", "post_norms", "qk_norm_across_heads"),
)
FAMILY = Family("OLMo 2", read_config, DEFAULTS, NAMES, architecture=ARCHITECTURE)
