"""GPT-NeoX and Pythia: layer norms, partly rotating heads, and a parallel residual."""

from weightmill.models import llama
from weightmill.models.gguf.fields import header, rotary
from weightmill.models.parts.attention import regrouped, rope
from weightmill.models.parts.stack import head_first, norm
from weightmill.models.reading.config import Config, number
from weightmill.models.reading.family import GELU, Graph, Limits, Port, Rows, Values
from weightmill.models.reading.rows import Weight


def layer(c: Config, number: int) -> Rows:
    d = c.d_model
    # The checkpoint has each head's query, key and value together. llama.cpp has all queries first.
    by_kind = regrouped((c.n_head, 3, c.head_dim), (1, 0, 2))
    yield norm(c, "input_layernorm")
    yield Weight("attention.query_key_value", (3 * d, d), bias=True, step=by_kind)
    yield Weight("attention.dense", (d, d), bias=True)
    yield norm(c, "post_attention_layernorm")
    yield Weight("mlp.dense_h_to_4h", (c.d_ff, d), bias=True)
    yield Weight("mlp.dense_4h_to_h", (d, c.d_ff), bias=True)


def fields(c: Config) -> Values:
    parallel = {"use_parallel_residual": c.use_parallel_residual}
    return header(c) | {"vocab_size": None} | rotary(c) | parallel


def mlx_limits(c: Config) -> Limits:
    return {"an intermediate_size other than 4 times hidden_size": c.d_ff != 4 * c.d_model}


FAMILY = llama.BASE.but(
    "GPT-NeoX",
    defaults={
        "vocab_size": 50432,
        "hidden_size": 6144,
        "intermediate_size": 24576,
        "num_hidden_layers": 44,
        "num_attention_heads": 64,
        "hidden_act": "gelu",
        "layer_norm_eps": 1e-5,
        "rotary_emb_base": 10000,
        "rotary_pct": 0.25,
        "use_parallel_residual": True,
    },
    config={
        **llama.PLAIN_HEADS,
        "norm": "layer",
        "norm_eps": number("layer_norm_eps", zero=True),
        "rope": rope(partial="rotary_pct", theta="rotary_emb_base"),
    },
    fixed={"attention_bias": True},
    harmless=("is_decoder", "partial_rotary_factor"),
    tensors=lambda c: head_first(c, "final_layer_norm"),
    layer=layer,
    prefix="gpt_neox.",
    embedding="embed_in",
    head=("embed_out", "lm_head"),
    ignored=("rotary_emb.inv_freq", "attention.bias", "attention.masked_bias"),
    gguf=Graph("gptneox", fields, activations=GELU, any_head_size=False, head="always"),
    mlx=Port(
        head="always",
        renames=((r"^layers\.", "h."),),
        activations=GELU,
        scalings=(),
        any_head_size=False,
        limits=mlx_limits,
        rope_keys="own",
        config=lambda c: {"rotary_emb_base": c.rope.theta, "rotary_pct": c.rope.fraction},
        unread=("num_key_value_heads", "rms_norm_eps"),
    ),
)
