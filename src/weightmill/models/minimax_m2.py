"""MiniMax-M2: Mixtral with norms across all heads, half-rotated heads, and sigmoid routing."""

from dataclasses import replace

from weightmill.models import llama, mixtral
from weightmill.models.decoder.model import Rope
from weightmill.models.gguf.fields import SIGMOID, decoder
from weightmill.models.parts.attention import rope
from weightmill.models.parts.experts import choice_bias, read_experts
from weightmill.models.reading.config import Config, scaling
from weightmill.models.reading.family import Graph, Port, Rows, Values

PART = "partial_rotary_factor"
BIAS = ("block_sparse_moe.e_score_correction_bias", "mlp.e_score_correction_bias")


def rotary(c: Config) -> Rope:
    """Published configs have rotary_dim, which counts only where no fraction is given."""
    found, width = rope(partial=PART)(c), c.fields.size("rotary_dim", c.head_dim)
    is_given = c.fields.given(PART) or scaling(c).given(PART)
    return found if is_given else replace(found, fraction=width / c.head_dim)


def attends(c: Config) -> tuple[bool, ...]:
    """Earlier MiniMax models mark their layers of linear attention with 0."""
    if not all(c.fields.whole_numbers("attn_type_list", most=1)):
        c.fields.unsupported("attn_type_list has linear attention, which this family lacks.")
    return ()


def layer(c: Config, number: int) -> Rows:
    yield from mixtral.layer(c, number)
    yield choice_bias(c, BIAS)


def mlx_config(c: Config) -> Values:
    return {"rotary_dim": c.rope.width(c.head_dim)}


FAMILY = llama.BASE.but(
    "MiniMax-M2",
    defaults={
        "vocab_size": 200064,
        "hidden_size": 3072,
        "intermediate_size": 1536,
        "num_hidden_layers": 62,
        "num_attention_heads": 48,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 196608,
        "rope_theta": 5e6,
        "num_local_experts": 256,
        "num_experts_per_tok": 8,
    },
    config={
        "rope": rotary,
        "attends": attends,
        "qk_norm": True,
        "qk_norm_across_heads": True,
        "experts": lambda c: read_experts(c, c.d_ff),
    },
    # Published configs spell out what transformers builds in.
    fixed={
        "scoring_func": "sigmoid",
        "use_routing_bias": True,
        "use_qk_norm": True,
        "qk_norm_type": "per_layer",
        "shared_intermediate_size": 0,
        "layernorm_full_attention_beta": 1.0,
        "layernorm_mlp_beta": 1.0,
    },
    # Of layers that the published weights lack.
    harmless=(
        *("use_mtp", "num_mtp_modules", "mtp_transformer_layers"),
        *("mlp_intermediate_size", "shared_moe_mode", "layernorm_linear_attention_beta"),
    ),
    layer=layer,
    gguf=Graph("minimax-m2", lambda c: decoder(c) | {"expert_gating_func": SIGMOID}, head="always"),
    mlx=Port(
        eight_bits=r"block_sparse_moe\.gate$",
        uncast="e_score_correction_bias",
        scalings=(),
        config=mlx_config,
        needs={"shared_intermediate_size": 0},
    ),
)
