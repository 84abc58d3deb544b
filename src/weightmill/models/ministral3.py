"""Ministral 3: Mistral whose queries grow with each original context that a text spans."""

from dataclasses import replace

from weightmill.models import llama, mistral
from weightmill.models.gguf.fields import decoder
from weightmill.models.parts.attention import ORIGINAL, mlx_scaling
from weightmill.models.reading.config import Config, scaling
from weightmill.models.reading.family import Limits, Port, Values
from weightmill.models.reading.fields import MOST_POSITIONS

GROWTH = "llama_4_scaling_beta"
# Queries are multiplied by 1 + growth * log(1 + position // span).
GROWING = {
    "growth": lambda c: scaling(c).number(GROWTH, 0, zero=True),
    "span": lambda c: scaling(c).size(ORIGINAL, c.max_seq_len, most=MOST_POSITIONS),
}


def growth_fields(c: Config) -> Values:
    both = {"attention.temperature_scale": c.growth, "rope.scaling.original_context_length": c.span}
    return both if c.growth else {}


def limits(c: Config) -> Limits:
    """llama.cpp has one field for the span and for YaRN's original context."""
    differs = c.rope.scaling in ("yarn", "longrope") and c.rope.original_max_seq_len != c.span
    return {"two different original contexts": c.growth and differs}


def mlx_rope(c: Config) -> Values:
    section = mlx_scaling(c)
    span = c.span if c.growth else section.get(ORIGINAL, c.max_seq_len)
    return section | {"rope_theta": c.rope.theta, GROWTH: c.growth, ORIGINAL: span}


def mlx_config(c: Config) -> Values:
    return {**mistral.mlx_config(c), "rope_parameters": mlx_rope(c)}


FAMILY = mistral.FAMILY.but(
    "Ministral 3",
    defaults={
        "vocab_size": 131072,
        "num_hidden_layers": 34,
        "head_dim": 128,
        "max_position_embeddings": 262144,
        "rms_norm_eps": 1e-5,
        "sliding_window": None,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1e6,
            "factor": 16.0,
            ORIGINAL: 16384,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
            GROWTH: 0.1,
        },
    },
    config=GROWING,
    harmless=(r"rope_\w+\.max_position_embeddings",),
    gguf=replace(
        llama.GRAPH,
        name="mistral3",
        fields=lambda c: {**decoder(c), **growth_fields(c)},
        limits=limits,
    ),
    mlx=Port(has_windows=True, rope_keys="own", config=mlx_config),
    view=lambda c: not c.growth,
)
