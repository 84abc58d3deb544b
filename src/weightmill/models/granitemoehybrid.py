"""Granite 4: Mamba-2 or attention in each layer, then a shared expert and any routed ones."""

import math
from dataclasses import dataclass, replace

from weightmill.models import granite, granitemoe, mixtral
from weightmill.models.decoder.model import DecoderConfig
from weightmill.models.gguf import blocks
from weightmill.models.gguf.draft import Draft
from weightmill.models.gguf.rope import add_rope
from weightmill.models.gguf.routing import add_experts
from weightmill.models.reading.family import Family
from weightmill.models.reading.fields import Fields, shown
from weightmill.tensors.recipes.arithmetic import negated_exp
from weightmill.tensors.recipes.views import reshape, split

DEFAULTS = {
    **granitemoe.DEFAULTS,
    **{"shared_intermediate_size": 1024, "mamba_n_heads": 128, "mamba_n_groups": 1},
    **{"mamba_d_state": 256, "mamba_d_conv": 4, "mamba_expand": 2, "mamba_conv_bias": True},
    **{"mamba_proj_bias": False, "mamba_d_head": "auto", "time_step_limit": None},
}
ATTENTION, MAMBA = ("attention", "full_attention"), ("mamba", "linear_attention")
UNLIMITED = (None, [0, math.inf], [0, {"__float__": "Infinity"}])


@dataclass(frozen=True)
class Mamba:
    heads: int
    groups: int
    d_state: int
    d_conv: int
    conv_bias: bool


@dataclass(frozen=True, kw_only=True)
class Config(DecoderConfig):
    attends: tuple[bool, ...]
    rotates: bool
    mamba: Mamba | None  # None if all layers attend


def read_config(fields: Fields) -> Config:
    base = granite.read_config(fields)
    d_shared = fields.size("shared_intermediate_size", least=0)
    if fields.size("num_local_experts", 0, least=0):
        base = replace(base, experts=replace(mixtral.read_experts(fields, base), d_shared=d_shared))
    else:
        base = replace(base, d_ff=d_shared)
    key = fields.spelled("layers_block_type", "layer_types")
    kinds = fields.choices(key, ATTENTION + MAMBA, MAMBA[:1] * base.n_layer)
    attends = tuple(kind in ATTENTION for kind in kinds)
    return Config(
        **vars(base),
        attends=attends,
        rotates=fields.choice("position_embedding_type", {"rope": True, "nope": False}, "nope"),
        mamba=None if all(attends) else _read_mamba(fields, 2 * base.d_model),
    )


def _read_mamba(fields: Fields, inner: int) -> Mamba:
    sizes = [fields.size(f"mamba_{key}") for key in ("n_heads", "n_groups", "d_state", "d_conv")]
    mamba = Mamba(sizes[0], sizes[1], sizes[2], sizes[3], fields.flag("mamba_conv_bias"))
    for key, is_runnable in {
        "mamba_expand": fields.size("mamba_expand") == 2,
        "mamba_proj_bias": not fields.flag("mamba_proj_bias"),
        "mamba_d_state": inner % mamba.d_state == 0,
        "time_step_limit": fields.get("time_step_limit") in UNLIMITED,
    }.items():
        if not is_runnable:
            fields.unsupported(
                f"llama.cpp cannot run this model's {key}, {shown(fields.get(key))}."
            )
    fields.require(
        inner % mamba.heads == 0 and mamba.heads % mamba.groups == 0,
        "mamba_n_heads must divide twice hidden_size, and be a multiple of mamba_n_groups",
    )
    return mamba


def place(config: Config, file: Draft) -> None:
    writer, d, experts, mamba = file.writer, config.d_model, config.experts, config.mamba
    if mamba:
        blocks.require_both_kinds(file, config.attends)
    else:
        writer.arch = "granitemoe" if experts else "granite"
    blocks.add_header(file, config, attends=config.attends)
    if config.rotates and config.rope:
        add_rope(file, config.rope, config.head_dim, factors=config.rope.scaling != "longrope")
    writer.add_rope_scaling_finetuned(config.rotates)  # Granite's switch for rotary positions
    writer.add_attention_scale(config.attention_scale or 1.0)
    writer.add_embedding_scale(config.embedding_multiplier)
    writer.add_residual_scale(config.residual_multiplier)
    writer.add_logit_scale(config.logits_divisor)
    if experts:
        add_experts(file, experts)
        writer.add_expert_shared_feed_forward_length(experts.d_shared)
    if mamba:
        writer.add_ssm_conv_kernel(mamba.d_conv)
        writer.add_ssm_state_size(mamba.d_state)
        writer.add_ssm_group_count(mamba.groups)
        writer.add_ssm_time_step_rank(mamba.heads)
        writer.add_ssm_inner_size(2 * d)

    file.ends("embed_tokens", "lm_head", config.vocab_size, d, tied=config.tied)
    for number, attends in enumerate(config.attends):
        layer = file.within(f"blk.{number}.", f"layers.{number}.")
        layer.copy("attn_norm", "input_layernorm", d)
        if mamba and not attends:
            _place_mamba(layer.within("ssm_", "mamba."), mamba, d)
        else:
            # Without rotation either order does, and GGUF adapters for a hybrid have the saved one.
            blocks.place_attention(layer, config, adjacent_pairs=config.rotates or not mamba)
        layer.copy("ffn_norm", "post_attention_layernorm", d)
        _place_feed_forward(layer, config)
    file.copy("output_norm", "norm", d)


def _place_mamba(block: Draft, mamba: Mamba, d: int) -> None:
    inner, heads = 2 * d, mamba.heads
    channels = inner + 2 * mamba.groups * mamba.d_state
    block.copy("in", "in_proj", inner + channels + heads, d)
    blocks.place_convolution(block, "conv1d", "conv1d", channels, mamba.d_conv)
    if mamba.conv_bias:
        block.put("conv1d", block.take("conv1d.bias", channels), ending=".bias")
    else:
        blocks.place_zero_bias(block, "conv1d", channels)
    block.put("dt", block.take("dt_bias", heads), ending=".bias")
    for name, values in (
        ("a", negated_exp(block.take("A_log", heads))),
        ("d", block.take("D", heads)),
    ):
        block.put(name, reshape(values, (heads, 1)), ending="", f32=True)
    norm = block.take("norm.weight", inner)
    block.put("norm", reshape(norm, (mamba.groups, inner // mamba.groups)), f32=True)
    block.copy("out", "out_proj", d, inner)


def _place_feed_forward(layer: Draft, config: Config) -> None:
    d, experts = config.d_model, config.experts
    width, ending = (experts.d_shared, "_shexp") if experts else (config.d_ff, "")
    if experts:
        routers = ("block_sparse_moe.router.layer", "block_sparse_moe.router")
        layer.copy("ffn_gate_inp", routers, experts.count, d, f32=True)
        layer.experts("block_sparse_moe", experts.count, experts.d_expert, d)
    if not width:
        layer.saved.ignore(f"{layer.saved_prefix}shared_mlp.")  # transformers saves it, empty
        return
    gate, up = split(layer.take("shared_mlp.input_linear.weight", 2 * width, d), width, width)
    layer.put(f"ffn_gate{ending}", gate)
    layer.put(f"ffn_up{ending}", up)
    layer.copy(f"ffn_down{ending}", "shared_mlp.output_linear", d, width)


FAMILY = Family(
    "Granite 4",
    read_config,
    DEFAULTS,
    architecture="granitehybrid",
    place=place,
    harmless=(
        *("mamba_chunk_size", "time_step_min", "time_step_max"),
        *("init_method", "normalization_function"),
    ),
)
