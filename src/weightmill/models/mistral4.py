"""Mistral 4: DeepSeek-V3 with experts chosen by a softmax, and Ministral 3's growing queries."""

from dataclasses import replace

from weightmill.models import deepseek_v3, ministral3
from weightmill.models.decoder.model import Rope
from weightmill.models.parts import latent
from weightmill.models.parts.attention import ORIGINAL, rope
from weightmill.models.parts.experts import read_routing, with_groups
from weightmill.models.reading.config import Config
from weightmill.models.reading.family import Port, Values


def rotary(c: Config) -> Rope:
    """transformers saves qk_rope_head_dim again, as a fraction of a whole query."""
    found, whole = rope(partial="partial_rotary_factor")(c), c.d_plain + c.head_dim
    c.fields.require(
        found.fraction == 1 or found.width(whole) == c.head_dim,
        f"partial_rotary_factor is {found.fraction}, and {c.head_dim} of {whole} values rotate",
    )
    return replace(found, fraction=1.0)


def fields(c: Config) -> Values:
    growth = {"attention.temperature_scale": c.growth, "attention.temperature_length": c.span}
    return {**latent.fields(c), **(growth if c.growth else {})}


def mlx_config(c: Config) -> Values:
    return {
        **deepseek_v3.PORT.config(c),
        "num_key_value_heads": c.n_head,
        "rope_interleave": c.interleaved,
        "rope_parameters": ministral3.mlx_rope(c),
    }


FAMILY = deepseek_v3.BASE.but(
    "Mistral 4",
    defaults={
        "vocab_size": 131072,
        "intermediate_size": 12288,
        "num_hidden_layers": 36,
        "max_position_embeddings": 1048576,
        "q_lora_rank": 1024,
        "kv_lora_rank": 256,
        "qk_nope_head_dim": 64,
        "n_routed_experts": 128,
        "n_shared_experts": 1,
        "moe_intermediate_size": 2048,
        "num_experts_per_tok": 4,
        "n_group": 1,
        "topk_group": 1,
        "first_k_dense_replace": 0,
        "routed_scaling_factor": 1.0,
        "norm_topk_prob": True,
        "rope_interleave": True,
        "rope_parameters": {
            "rope_type": "yarn",
            "factor": 128.0,
            ORIGINAL: 8192,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
            ministral3.GROWTH: 0.1,
        },
    },
    config={
        **ministral3.GROWING,
        "rope": rotary,
        "interleaved": lambda c: c.fields.flag("rope_interleave", False),
        "experts": lambda c: with_groups(c, read_routing(c, sigmoid=False)),
    },
    harmless=ministral3.FAMILY.harmless,
    gguf=replace(deepseek_v3.GRAPH, name="mistral4", fields=fields),
    mlx=Port(
        like_gguf=deepseek_v3.PORT.like_gguf,
        limits=lambda c: {**deepseek_v3.unshared(c), **ministral3.limits(c)},
        rope_keys="own",
        config=mlx_config,
    ),
)
