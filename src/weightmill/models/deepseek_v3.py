"""DeepSeek-V3 and R1: latent attention, leading dense layers, and experts chosen by groups."""

import math
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from weightmill.dtypes import Array
from weightmill.models import llama
from weightmill.models.decoder.model import DecoderConfig, Rope
from weightmill.models.gguf.blocks import add_header
from weightmill.models.gguf.draft import Draft
from weightmill.models.gguf.names import adjacent_pair_order
from weightmill.models.gguf.rope import add_rope
from weightmill.models.gguf.routing import Routing, add_routing, place_mlp, read_sigmoid_routing
from weightmill.models.reading.family import Family
from weightmill.models.reading.fields import Fields
from weightmill.tensors.recipes.views import split, take, transpose

LATENT = {
    **{"q_lora_rank": 1536, "kv_lora_rank": 512},
    **{"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128},
}
DEFAULTS = {
    **llama.DEFAULTS,
    **LATENT,
    **{"vocab_size": 129280, "hidden_size": 7168, "intermediate_size": 18432},
    **{"num_hidden_layers": 61, "num_attention_heads": 128, "max_position_embeddings": 4096},
    **{"n_routed_experts": 256, "n_shared_experts": 1, "moe_intermediate_size": 2048},
    **{"num_experts_per_tok": 8, "n_group": 8, "topk_group": 4, "first_k_dense_replace": 3},
    **{"routed_scaling_factor": 2.5, "norm_topk_prob": True, "rope_interleave": True},
}


@dataclass(frozen=True, kw_only=True)
class Config(DecoderConfig):
    """`head_dim` is the part of a query or key that rotates. It follows `d_plain` values."""

    routing: Routing
    q_rank: int  # 0 if the query is not compressed
    kv_rank: int
    d_plain: int
    d_value: int
    interleaved: bool  # rotary pairs are (2i, 2i + 1), as in llama.cpp
    mscale_all_dim: float


def read_latent(fields: Fields, base: DecoderConfig, routing: Routing, interleaved: bool) -> Config:
    if fields.flag("attention_bias"):
        fields.unsupported("attention_bias is set, and llama.cpp's latent attention has no biases.")
    scaling = fields.section("rope_scaling" if fields.get("rope_scaling") else "rope_parameters")
    base = replace(base, n_kv_head=1, head_dim=fields.size("qk_rope_head_dim"), experts=routing)
    return Config(
        **vars(base),
        routing=routing,
        q_rank=fields.size("q_lora_rank", 0, least=0),
        kv_rank=fields.size("kv_lora_rank"),
        d_plain=fields.size("qk_nope_head_dim"),
        d_value=fields.size("v_head_dim"),
        interleaved=interleaved,
        mscale_all_dim=scaling.number("mscale_all_dim", 0, zero=True),
    )


def read_config(fields: Fields) -> Config:
    base = llama.read_base(fields)
    routing = read_sigmoid_routing(fields, base.n_layer)
    return read_latent(fields, base, routing, fields.flag("rope_interleave", False))


def place(config: Config, file: Draft) -> None:
    writer, d, rank = file.writer, config.d_model, config.kv_rank
    is_lite = config.n_layer in (26, 27) or (config.n_layer, config.vocab_size) == (48, 128256)
    if config.q_rank and is_lite:
        file.refuse(f"q_lora_rank with {config.n_layer} layers (it takes that for a Lite model)")
    # llama.cpp attends to the latent vector itself, as one key-value head.
    add_header(file, replace(config, head_dim=rank + config.head_dim), value_length=rank)
    writer.add_key_length_mla(config.d_plain + config.head_dim)
    writer.add_value_length_mla(config.d_value)
    writer.add_q_lora_rank(config.q_rank)
    writer.add_kv_lora_rank(rank)
    add_routing(file, config.routing)
    assert config.rope
    _add_rope(file, config, config.rope)

    file.ends("embed_tokens", "lm_head", config.vocab_size, d, tied=config.tied)
    for number, sparse in enumerate(config.routing.mask):
        layer = file.within(f"blk.{number}.", f"layers.{number}.")
        layer.copy("attn_norm", "input_layernorm", d)
        _place_attention(layer.within("attn_", "self_attn."), config)
        layer.copy("ffn_norm", "post_attention_layernorm", d)
        place_mlp(layer, config, config.routing, sparse=sparse)
    file.copy("output_norm", "norm", d)


def _add_rope(file: Draft, config: Config, rope: Rope) -> None:
    """transformers multiplies every score by (1 + 0.1 * mscale_all_dim * ln factor) squared.

    llama.cpp multiplies it by (given * (1 + multiplier * ln factor)) squared, so we solve for the
    multiplier. With a multiplier, YaRN's usual factor on cos and sin is no longer implied.
    """
    if rope.scaling in ("yarn", "linear") and (log := math.log(rope.factor)):
        usual, wanted = 1 + 0.1 * log, 1 + 0.1 * config.mscale_all_dim * max(log, 0)
        given = rope.attention_factor if rope.scaling == "yarn" else usual
        if not math.isclose(wanted, given):
            file.writer.add_rope_scaling_yarn_log_mul((wanted / given - 1) / log)
            rope = replace(rope, attention_factor=given * usual) if rope.scaling == "yarn" else rope
    add_rope(file, rope, config.head_dim)


def _place_attention(block: Draft, config: Config) -> None:
    d, heads, rank, plain = config.d_model, config.n_head, config.kv_rank, config.d_plain
    queries = partial(take, order=_rotary_order(config, heads, plain))
    d_query = heads * (plain + config.head_dim)
    if config.q_rank:
        block.copy("q_a", "q_a_proj", config.q_rank, d)
        block.copy("q_a_norm", "q_a_layernorm", config.q_rank)
        block.copy("q_b", "q_b_proj", d_query, config.q_rank, step=queries)
    else:
        block.copy("q", "q_proj", d_query, d, step=queries)
    latent = partial(take, order=_rotary_order(config, 1, rank))
    block.copy("kv_a_mqa", "kv_a_proj_with_mqa", rank + config.head_dim, d, step=latent)
    block.copy("kv_a_norm", "kv_a_layernorm", rank)
    # A head's keys are never expanded: its query is taken into the latent space instead.
    both = block.take("kv_b_proj.weight", heads * (plain + config.d_value), rank)
    pieces = split(both, *(plain, config.d_value) * heads)
    block.stack("k_b", [transpose(keys) for keys in pieces[::2]])
    block.stack("v_b", pieces[1::2])
    block.copy("output", "o_proj", d, heads * config.d_value)


def _rotary_order(config: Config, heads: int, plain: int) -> Array:
    rows = np.arange(heads * (plain + config.head_dim)).reshape(heads, -1)
    if not config.interleaved:
        rows[:, plain:] = rows[:, plain + adjacent_pair_order(1, config.head_dim)]
    return rows.reshape(-1)


FAMILY = Family(
    "DeepSeek-V3",
    read_config,
    DEFAULTS,
    architecture="deepseek2",
    place=place,
    harmless=("qk_head_dim",),
)
