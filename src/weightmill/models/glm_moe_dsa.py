"""GLM-5: DeepSeek-V3.2, where a layer may attend to the tokens that an earlier one chose."""

from dataclasses import replace

from weightmill.models import deepseek_v3, deepseek_v32
from weightmill.models.parts import indexer, latent
from weightmill.models.parts.attention import mlx_scaling
from weightmill.models.reading.config import Config
from weightmill.models.reading.family import Limits, Rows, Values


def indexed(c: Config) -> tuple[bool, ...]:
    deepseek_v32.indexed(c)  # which refuses other kinds of layer
    return indexer.schedule(c)


def layer(c: Config, number: int) -> Rows:
    yield from deepseek_v3.layer(c, number)
    is_saved = c.saved.has(f"layers.{number}.self_attn.indexer.wk.weight")
    yield from indexer.indexer(c, when=c.indexed[number] if number < c.n_layer else is_saved)


def fields(c: Config) -> Values:
    """Without the list, llama.cpp guesses by the context's length."""
    return {**deepseek_v32.fields(c), "attention.indexer.types": list(c.indexed)}


def limits(c: Config) -> Limits:
    words = f"this {c.rope.scaling} rotary scaling (it would scale attention's scores otherwise)"
    return {**deepseek_v32.limits(c), words: latent.log_multiplier(c)}


def mlx_limits(c: Config) -> Limits:
    return {**deepseek_v3.mlx_limits(c), "layers that share an indexer": not all(c.indexed)}


def mlx_config(c: Config) -> Values:
    return {
        **deepseek_v3.listed_config(c),
        "num_key_value_heads": c.n_head,
        "rope_parameters": mlx_scaling(c) | {"rope_theta": c.rope.theta},
    }


FAMILY = deepseek_v32.FAMILY.but(
    "GLM-5",
    defaults={
        "vocab_size": 154880,
        "hidden_size": 6144,
        "intermediate_size": 12288,
        "num_hidden_layers": 78,
        "num_attention_heads": 64,
        "max_position_embeddings": 202752,
        "rms_norm_eps": 1e-5,
        "q_lora_rank": 2048,
        "qk_nope_head_dim": 192,
        "v_head_dim": 256,
        "n_group": 1,
        "topk_group": 1,
        "index_n_heads": 32,
    },
    config={"indexed": indexed},
    fixed={"indexer_rope_interleave": True},
    harmless=("moe_router_dtype", "index_share_for_mtp_iteration"),
    layer=layer,
    # Build 9222 has a graph of this name, which runs no indexer and attends to every token.
    gguf=replace(deepseek_v32.GRAPH, name="glm-dsa", fields=fields, limits=limits),
    mlx=replace(
        deepseek_v32.PORT,
        limits=mlx_limits,
        rope_keys="own",
        config=mlx_config,
        needs={**deepseek_v3.ROUTED, "attention_bias": False},
    ),
)
