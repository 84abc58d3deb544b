"""Gemma: Llama with GELU, a scaled embedding, and norms that multiply by 1 + w."""

import math

from weightmill.models import llama
from weightmill.models.parts.attention import attention_biases
from weightmill.models.reading.config import Config, activation
from weightmill.models.reading.family import GELU, Graph, Port


def causal(c: Config) -> bool:
    looks_ahead = c.fields.flag("use_bidirectional_attention")
    return c.fields.flag("is_causal", True) and not looks_ahead


def tanh_gelu(c: Config) -> str:
    """The first releases say gelu and mean its tanh form, as transformers knows."""
    name = activation("hidden_act")(c)
    return "gelu_tanh" if name == "gelu" else name


GRAPH = Graph("gemma", activations=("gelu_tanh",), head="never")
PORT = Port(
    head="never", activations=GELU, scalings=(), biases=(False,), assumes={"rope_theta": 1e4}
)
FAMILY = llama.BASE.but(
    "Gemma",
    defaults={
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
    },
    config={
        "activation": tanh_gelu,
        "plus_one": True,
        "embedding_multiplier": lambda c: math.sqrt(c.d_model),
        "biases": attention_biases,
        "causal": causal,
    },
    harmless=("hidden_activation",),
    gguf=GRAPH,
    mlx=PORT,
    view=True,
)
