"""What Qwen3-Next and Qwen3.5 share: gated delta layers, with gated attention in every n-th."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from weightmill.dtypes import Array
from weightmill.models import llama
from weightmill.models.decoder.model import DecoderConfig
from weightmill.models.gguf.blocks import (
    add_header,
    place_attention,
    place_convolution,
    place_feed_forward,
    require_both_kinds,
)
from weightmill.models.gguf.config import period
from weightmill.models.gguf.draft import Draft
from weightmill.models.gguf.rope import add_rope
from weightmill.models.gguf.routing import add_experts
from weightmill.models.reading.fields import MOST_LAYERS, Fields
from weightmill.tensors.recipes.arithmetic import add_one, negated_exp
from weightmill.tensors.recipes.views import reshape, take, take_cols

DEFAULTS = {
    **llama.DEFAULTS,
    **{"num_attention_heads": 16, "head_dim": 256, "partial_rotary_factor": 0.25},
    **{"max_position_embeddings": 32768, "full_attention_interval": 4},
    **{"linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_conv_kernel_dim": 4},
    **{"linear_num_key_heads": 16, "linear_num_value_heads": 32},
}
KINDS = ("full_attention", "linear_attention")


@dataclass(frozen=True, kw_only=True)
class Config(DecoderConfig):
    linear: tuple[bool, ...]  # per layer: whether it is a delta layer
    key_heads: int
    value_heads: int
    d_state: int  # the size of each of those heads
    d_conv: int
    sections: tuple[int, ...] = ()  # Qwen3.5's rotary pairs for time, height and width

    def channels(self, heads: Array) -> Array:
        """The rows of these heads."""
        rows: Array = (heads[:, None] * self.d_state + np.arange(self.d_state)).reshape(-1)
        return rows

    def mixed_order(self, heads: Array) -> Array:
        """The rows of all queries, all keys, and the values of these heads."""
        both = 2 * self.key_heads
        return self.channels(np.concatenate([np.arange(both), both + heads]))


def read_config(fields: Fields) -> Config:
    base = llama.read_base(fields, partial="partial_rotary_factor")
    every = fields.size("full_attention_interval", most=MOST_LAYERS)
    usual = [KINDS[(layer + 1) % every > 0] for layer in range(base.n_layer)]
    config = Config(
        **vars(replace(base, head_dim=fields.size("head_dim"))),
        linear=tuple(kind == KINDS[1] for kind in fields.choices("layer_types", KINDS, usual)),
        key_heads=fields.size("linear_num_key_heads", most=MOST_LAYERS),
        value_heads=fields.size("linear_num_value_heads", most=MOST_LAYERS),
        d_state=fields.size("linear_key_head_dim", most=MOST_LAYERS),
        d_conv=fields.size("linear_conv_kernel_dim"),
    )
    fields.require(
        config.value_heads % config.key_heads == 0,
        "linear_num_value_heads must be a multiple of linear_num_key_heads",
    )
    if fields.size("linear_value_head_dim") != config.d_state:
        fields.unsupported("llama.cpp needs linear_value_head_dim to equal linear_key_head_dim.")
    if fields.flag("attention_bias"):
        fields.unsupported("attention_bias is set, and llama.cpp has no biases in this family.")
    return config


def add_config(file: Draft, config: Config, mtp_layers: int = 0) -> None:
    writer, experts, every = file.writer, config.experts, period(config.linear)
    if every is None:
        file.refuse("these layer_types (it has full attention in every n-th layer)")
    require_both_kinds(file, [not is_linear for is_linear in config.linear])
    add_header(file, config, mtp_layers=mtp_layers)
    assert config.rope
    add_rope(file, config.rope, config.head_dim)
    writer.add_full_attention_interval(every)
    writer.add_ssm_conv_kernel(config.d_conv)
    writer.add_ssm_state_size(config.d_state)
    writer.add_ssm_group_count(config.key_heads)
    writer.add_ssm_time_step_rank(config.value_heads)
    writer.add_ssm_inner_size(config.value_heads * config.d_state)
    if experts:
        add_experts(file, experts)
        writer.add_expert_shared_feed_forward_length(experts.d_shared)


def place_recurrence(block: Draft, config: Config, heads: Array) -> None:
    """All of linear_attn but its input projections, with the value heads in this order."""
    count, values, mixed = config.value_heads, config.channels(heads), config.mixed_order(heads)
    reorder = partial(take, order=mixed)
    place_convolution(block, "ssm_conv1d", "conv1d", len(mixed), config.d_conv, reorder)
    block.put("ssm_dt", take(block.take("dt_bias", count), heads), ending=".bias")
    block.put("ssm_a", negated_exp(take(block.take("A_log", count), heads)), ending="")
    block.copy("ssm_norm", "norm", config.d_state)  # the one norm that does not add 1
    by_columns = partial(take_cols, order=values)
    block.copy("ssm_out", "out_proj", config.d_model, len(values), step=by_columns)


def place_stack(file: Draft, config: Config, place_linear: Callable[[Draft, Config], None]) -> None:
    """The two ends and every layer. The families save a delta layer's projections differently."""
    file.ends("embed_tokens", "lm_head", config.vocab_size, config.d_model, tied=config.tied)
    for number, is_linear in enumerate(config.linear):
        layer = file.within(f"blk.{number}.", f"layers.{number}.")
        if is_linear:
            place_linear(layer.within("", "linear_attn."), config)
        place_layer(layer, config, attends=not is_linear)


def place_layer(layer: Draft, config: Config, *, attends: bool) -> None:
    """All of a layer but linear_attn."""
    d, experts = config.d_model, config.experts
    layer.copy("attn_norm", "input_layernorm", d, step=add_one)
    if attends:
        place_attention(layer, config, gated=True)
        layer.copy("attn_q_norm", "self_attn.q_norm", config.head_dim, step=add_one)
        layer.copy("attn_k_norm", "self_attn.k_norm", config.head_dim, step=add_one)
    layer.copy("post_attention_norm", "post_attention_layernorm", d, step=add_one)
    if experts is None:
        place_feed_forward(layer, "mlp", config.d_ff, d)
        return
    layer.copy("ffn_gate_inp", "mlp.gate", experts.count, d, f32=True)
    layer.experts("mlp", experts.count, experts.d_expert, d)
    as_vector = partial(reshape, shape=(d,))
    layer.copy("ffn_gate_inp_shexp", "mlp.shared_expert_gate", 1, d, step=as_vector)
    place_feed_forward(layer, "mlp.shared_expert", experts.d_shared, d, ending="_shexp")
