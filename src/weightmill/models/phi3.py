"""Phi-3 and Phi-4: Llama with fused matrices, LongRoPE, and heads that may rotate in part."""

from weightmill.models import llama
from weightmill.models.decoder.model import Rope
from weightmill.models.decoder.names import GATE_UP, QKV
from weightmill.models.parts.attention import ORIGINAL, mlx_scaling, output, rope, window
from weightmill.models.parts.stack import norm
from weightmill.models.reading.config import Config
from weightmill.models.reading.family import Graph, Port, Rows, Values
from weightmill.models.reading.rows import Weight


def longrope(c: Config) -> Rope:
    found = rope(partial="partial_rotary_factor")(c)
    if found.scaling not in ("none", "longrope"):
        c.fields.unsupported(f"Phi-3 has LongRoPE scaling or none, and not {found.scaling}.")
    return found


def layer(c: Config, number: int) -> Rows:
    yield norm(c, "input_layernorm")
    yield Weight("self_attn.qkv_proj", ((c.n_head + 2 * c.n_kv_head) * c.head_dim, c.d_model))
    yield output(c)
    yield norm(c, "post_attention_layernorm")
    yield Weight("mlp.gate_up_proj", (2 * c.d_ff, c.d_model))
    yield Weight("mlp.down_proj", (c.d_model, c.d_ff))


def mlx_config(c: Config) -> Values:
    scaling = mlx_scaling(c) | {"type": "longrope"}
    scaled = {"rope_scaling": scaling, ORIGINAL: c.rope.original_max_seq_len}
    return {"partial_rotary_factor": c.rope.fraction, **(scaled if c.rope.long_factors else {})}


FAMILY = llama.BASE.but(
    "Phi-3",
    defaults={
        "vocab_size": 32064,
        "hidden_size": 3072,
        "intermediate_size": 8192,
        "max_position_embeddings": 4096,
        ORIGINAL: 4096,
        "rms_norm_eps": 1e-5,
    },
    config={"rope": longrope, "sliding_windows": lambda c: (window(c),) * c.n_layer},
    harmless=("full_attn_mod", "interpolate_factor"),
    layer=layer,
    gguf=Graph("phi3", fused=(QKV, GATE_UP), any_head_size=False, rope_factors=True),
    mlx=Port(
        scalings=("longrope",),
        any_head_size=False,
        config=mlx_config,
        assumes={"rope_theta": 1e4, "partial_rotary_factor": 1.0},
    ),
    view=True,
)
