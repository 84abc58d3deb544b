"""The text model of Gemma 4 Unified: Gemma 4 without experts or embeddings by layer."""

from dataclasses import replace

from weightmill.models import gemma4_text
from weightmill.models.reading.config import Config
from weightmill.models.reading.family import Values
from weightmill.sources.checkpoints.files import read_json


def fields(c: Config) -> Values:
    """The head can give the tokens that close a picture or a sound, which a sampler must not."""
    path = c.saved.checkpoint.companions.get("generation_config.json")
    listed = read_json(path).get("suppress_tokens") if path else None
    ids = [each for each in listed if type(each) is int] if isinstance(listed, list) else []
    ids = [each for each in ids if 0 <= each < c.vocab_size]
    return {**gemma4_text.fields(c), "tokenizer.ggml.suppress_tokens": ids or None}


def mlx_config(c: Config) -> Values:
    return {**gemma4_text.mlx_config(c), "hidden_size_per_layer_input": 0}


FAMILY = gemma4_text.FAMILY.but(
    "Gemma 4 Unified",
    defaults={"max_position_embeddings": 262144, "sliding_window": 1024},
    config={"d_per_layer": 0, "experts": None},
    fixed={"enable_moe_block": False},
    harmless=("num_experts|top_k_experts|moe_intermediate_size",),
    gguf=replace(gemma4_text.GRAPH, fields=fields),
    mlx=replace(gemma4_text.PORT, known_as="gemma4_text", config=mlx_config),
)
