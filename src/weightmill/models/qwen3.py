"""Qwen3: Qwen2 with normed queries and keys in place of their biases, which may also rerank."""

from dataclasses import replace

from weightmill.models import llama, qwen2
from weightmill.models.decoder.model import DecoderConfig
from weightmill.models.gguf.draft import Draft
from weightmill.models.gguf.names import Architecture
from weightmill.models.heads.ranking import add_choice
from weightmill.models.reading.family import Family, Names
from weightmill.models.reading.fields import Fields

DEFAULTS = {**qwen2.DEFAULTS, "head_dim": 128}

NAMES: Names = {
    **llama.NAMES,
    "attn.q_norm": "layers.{layer}.self_attn.q_norm",
    "attn.k_norm": "layers.{layer}.self_attn.k_norm",
}


def read_config(fields: Fields) -> DecoderConfig:
    config = llama.read_base(fields)
    return replace(
        config,
        qk_norm=True,
        biases=llama.attention_biases(fields),
        sliding_windows=qwen2.sliding_windows(fields, config.n_layer),
    )


def place(config: DecoderConfig, file: Draft) -> None:
    if file.task == "rerank":
        add_choice(file, config.d_model)
    elif file.task == "embed":
        file.saved.ignore("score.")


ARCHITECTURE = Architecture("qwen3")
FAMILY = Family(
    "Qwen3",
    read_config,
    DEFAULTS,
    NAMES,
    architecture=ARCHITECTURE,
    place=place,
    harmless=("sentence_transformers",),
    tasks=("generate", "embed", "rerank"),
)
