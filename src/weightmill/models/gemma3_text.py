"""Gemma 3: Gemma 2 with normed queries and keys, and other rotary positions in its windows.

EmbeddingGemma is one that attends in both directions.
"""

from weightmill.models import gemma2
from weightmill.models.gguf.fields import decoder, mixes_windows, period
from weightmill.models.heads.dense import dense_fields, dense_rows
from weightmill.models.parts import stack
from weightmill.models.parts.attention import rope, window_rope, windows
from weightmill.models.reading.config import Config
from weightmill.models.reading.family import GELU, Graph, Limits, Port, Values


def limits(c: Config) -> Limits:
    return {
        "YaRN in some layers only": mixes_windows(c) and c.rope.scaling == "yarn",
        "rotary scaling in the layers with a window": (
            mixes_windows(c) and c.window_rope.scaling != "none"
        ),
    }


def embedding_fields(c: Config) -> Values:
    """Half of the window lies on either side of a token, as in transformers."""
    return {
        **decoder(c),
        "attention.sliding_window": max(c.sliding_windows, default=c.context),
        "attention.sliding_window_pattern": period(c.sliding_windows),
        **dense_fields(c),
    }


def embedding_limits(c: Config) -> Limits:
    is_symmetric = c.fields.flag("use_bidirectional_attention") and c.task == "embed"
    return {
        **limits(c),
        "attention in both directions, but by use_bidirectional_attention and for task=embed": (
            not is_symmetric
        ),
        "these layer_types (it has the window in all layers but every n-th)": (
            not period(c.sliding_windows) or all(c.sliding_windows or [0])
        ),
    }


def mlx_limits(c: Config) -> Limits:
    is_regular = period(c.sliding_windows) and not all(c.sliding_windows or [0])
    return {"capped logits": c.logits_cap, "these layer_types": not is_regular}


def mlx_config(c: Config) -> Values:
    local = {"rope_local_base_freq": c.window_rope.theta} if c.window_rope else {}
    return {"sliding_window_pattern": period(c.sliding_windows), **local}


EMBEDDING = Graph(
    "gemma-embedding",
    embedding_fields,
    attention_scale=lambda c: c.head_dim**-0.5,
    activations=("gelu_tanh",),
    windows="any",
    limits=embedding_limits,
)
FAMILY = gemma2.FAMILY.but(
    "Gemma 3",
    defaults={
        "vocab_size": 262208,
        "max_position_embeddings": 131072,
        "final_logit_softcapping": None,
        "attn_logit_softcapping": None,
        "sliding_window_pattern": 6,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
    },
    config={
        "qk_norm": True,
        "attention_cap": 0.0,  # transformers does not apply it in this family
        "sliding_windows": lambda c: windows(c, lambda n: (n + 1) % c.sliding_window_pattern),
        "rope": rope(layer_type="full_attention"),
        "window_rope": window_rope("rope_local_base_freq"),
        "modules": lambda c: () if c.causal else ("Dense",),
    },
    tensors=lambda c: (*stack.decoder(c), *dense_rows(c)),
    gguf=Graph(
        "gemma3",
        both_ways=EMBEDDING,
        attention_scale=lambda c: gemma2.built_in_scale(c, 62),
        activations=("gelu_tanh",),
        windows="periodic",
        limits=limits,
    ),
    mlx=Port(
        head="saved",
        activations=GELU,
        biases=(False,),
        has_windows=True,
        limits=mlx_limits,
        config=mlx_config,
        assumes={
            "rope_theta": 1e6,
            "rope_local_base_freq": 1e4,
            "sliding_window_pattern": 6,
            "head_dim": 256,
            "query_pre_attn_scalar": 256,
            "rms_norm_eps": 1e-6,
        },
    ),
    view=True,
)
