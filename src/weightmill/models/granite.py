"""Granite: Llama with four multipliers."""

from dataclasses import replace

from weightmill.models import llama
from weightmill.models.reading.config import number
from weightmill.models.reading.family import Port

MULTIPLIERS = {
    "attention_scale": "attention_multiplier",
    "embedding_multiplier": "embedding_multiplier",
    "residual_multiplier": "residual_multiplier",
    "logits_divisor": "logits_scaling",
}
NEEDS = {**dict.fromkeys(MULTIPLIERS.values(), 1.0), "attention_bias": False}
GRAPH = replace(llama.GRAPH, name="granite", multipliers=True)
PORT = Port(
    eight_bits=r"self_attn\.o_proj$|mlp\.down_proj$|router\.layer$|^lm_head$",
    any_head_size=False,
    needs={**NEEDS, "mlp_bias": False},
)
FAMILY = llama.FAMILY.but(
    "Granite",
    config={entry: number(key, 1.0) for entry, key in MULTIPLIERS.items()},
    gguf=GRAPH,
    mlx=PORT,
    view=True,
)
