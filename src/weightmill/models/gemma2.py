"""Gemma 2: Gemma with norms on the layers' outputs, caps, and a window in every other layer."""

import math
from collections.abc import Callable
from dataclasses import replace

from weightmill.models import gemma
from weightmill.models.gguf.fields import decoder, mixes_windows
from weightmill.models.parts.attention import attention, windows
from weightmill.models.parts.stack import feed_forward, norm
from weightmill.models.reading.config import Config, activation
from weightmill.models.reading.family import Limits, Rows, Values


def cap(key: str) -> Callable[[Config], float]:
    return lambda c: c.fields.number(key) if c.fields.given(key) else 0.0


def layer(c: Config, number: int) -> Rows:
    yield norm(c, "input_layernorm")
    yield from attention(c)
    yield norm(c, "post_attention_layernorm")
    yield norm(c, "pre_feedforward_layernorm")
    yield from feed_forward(c)
    yield norm(c, "post_feedforward_layernorm")


def built_in_scale(c: Config, layers_of_27b: int = 46) -> float:
    """llama.cpp knows the 27B model, whose attention scale is its own, by its number of layers."""
    width = c.d_model // c.n_head if c.n_layer == layers_of_27b else c.head_dim
    return 1 / math.sqrt(max(width, 1))


def fields(c: Config) -> Values:
    """Without a window in the file, the graph would assume one of 4096."""
    return decoder(c) | ({} if mixes_windows(c) else {"attention.sliding_window": c.longest})


def uncapped(c: Config) -> Limits:
    return {"attention scores or logits without a cap": not (c.attention_cap and c.logits_cap)}


FAMILY = gemma.FAMILY.but(
    "Gemma 2",
    defaults={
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
    },
    config={
        "activation": activation("hidden_activation"),
        "post_norms": True,
        "attention_scale": lambda c: 1 / math.sqrt(c.fields.number("query_pre_attn_scalar")),
        "attention_cap": cap("attn_logit_softcapping"),
        "logits_cap": cap("final_logit_softcapping"),
        "sliding_windows": lambda c: windows(c, lambda layer: layer % 2 == 0),
    },
    harmless=("sliding_window_size",),
    layer=layer,
    gguf=replace(
        gemma.GRAPH,
        name="gemma2",
        fields=fields,
        attention_scale=built_in_scale,
        windows="periodic",
        limits=lambda c: {**uncapped(c), "a single layer": c.n_layer == 1},
    ),
    mlx=replace(gemma.PORT, limits=uncapped),
    view=True,
)
