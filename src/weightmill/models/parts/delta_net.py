"""What Qwen3-Next and Qwen3.5 share: gated delta layers, with gated attention in every n-th."""

from collections.abc import Callable
from functools import partial

import numpy as np

from weightmill.dtypes import Array
from weightmill.models import llama, qwen2_moe
from weightmill.models.gguf import fields as gguf
from weightmill.models.parts.attention import head_norms, output, projections, rope
from weightmill.models.parts.recurrent import both_kinds, convolution, state_fields
from weightmill.models.parts.stack import head_first, norm
from weightmill.models.reading.config import Config, size
from weightmill.models.reading.family import Limits, Rows, Values
from weightmill.models.reading.fields import MOST_LAYERS
from weightmill.models.reading.rows import Weight, within
from weightmill.tensors.recipes.arithmetic import negated_exp
from weightmill.tensors.recipes.views import reshape, take, take_cols

KINDS = ("linear_attention", "full_attention")


def attends(c: Config) -> tuple[bool, ...]:
    usual = [KINDS[(layer + 1) % c.full_attention_interval == 0] for layer in range(c.n_layer)]
    return tuple(kind == KINDS[1] for kind in c.fields.choices("layer_types", KINDS, usual))


def value_heads(c: Config) -> int:
    heads = c.fields.size("linear_num_value_heads", most=MOST_LAYERS)
    c.fields.require(
        heads % c.key_heads == 0,
        "linear_num_value_heads must be a multiple of linear_num_key_heads",
    )
    return heads


def d_state(c: Config) -> int:
    """The size of each of those heads."""
    found = c.fields.size("linear_key_head_dim", most=MOST_LAYERS)
    if c.linear_value_head_dim != found:
        c.fields.unsupported("linear_value_head_dim must equal linear_key_head_dim.")
    return found


def channels(c: Config, heads: Array) -> Array:
    """The rows of these heads."""
    rows: Array = (heads[:, None] * c.d_state + np.arange(c.d_state)).reshape(-1)
    return rows


def mixed_order(c: Config, heads: Array) -> Array:
    """The rows of all queries, all keys, and the values of these heads."""
    return channels(c, np.concatenate([np.arange(2 * c.key_heads), 2 * c.key_heads + heads]))


def recurrence(c: Config, heads: Array) -> Rows:
    """All of linear_attn but its input projections. llama.cpp has the value heads in this order."""
    by_head, width = partial(take, order=heads), c.value_heads * c.d_state
    mixed = width + 2 * c.key_heads * c.d_state
    yield convolution(
        "conv1d", mixed, c.d_conv, "ssm_conv1d", lambda t: take(t, mixed_order(c, heads))
    )
    yield Weight("dt_bias", heads.shape, "ssm_dt", step=by_head, ending=".bias")
    yield Weight("A_log", heads.shape, "ssm_a", step=lambda t: negated_exp(by_head(t)), ending="")
    yield Weight("norm", (c.d_state,), "ssm_norm")  # the one norm that does not add 1
    yield Weight(
        "out_proj", (c.d_model, width), "ssm_out", step=lambda t: take_cols(t, channels(c, heads))
    )


def layer(linear: Callable[[Config], Rows], c: Config, number: int) -> Rows:
    """The families save `linear`, a delta layer's rows, differently. An MTP layer attends."""
    is_attention = number >= c.n_layer or c.attends[number]
    if not is_attention:
        yield from within("", "linear_attn.", linear(c))
    yield norm(c, "input_layernorm")
    if is_attention:
        yield from (*projections(c, gated=True), output(c), *head_norms(c))
    yield norm(c, "post_attention_layernorm", "post_attention_norm")
    yield from qwen2_moe.mlp(c, number, partial(reshape, shape=(c.d_model,)))


def fields(c: Config) -> Values:
    inner = c.value_heads * c.d_state
    return {
        **gguf.header(c),
        "attention.head_count_kv": c.n_kv_head,
        **gguf.rotary(c),
        "full_attention_interval": c.interval,
        **state_fields(c.d_conv, c.d_state, c.key_heads, c.value_heads, inner),
        **gguf.experts(c),
        "expert_shared_feed_forward_length": c.experts and c.experts.d_shared,
    }


def limits(c: Config) -> Limits:
    irregular = "these layer_types (it has full attention in every n-th layer)"
    return {irregular: not c.interval, **both_kinds(c)}


BASE = llama.BASE.but(
    "Gated delta net",
    defaults={
        "num_attention_heads": 16,
        "head_dim": 256,
        "partial_rotary_factor": 0.25,
        "max_position_embeddings": 32768,
        "full_attention_interval": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
    },
    config={
        "head_dim": size("head_dim"),
        "rope": rope(partial="partial_rotary_factor"),
        "qk_norm": True,
        "plus_one": True,
        "attends": attends,
        "interval": lambda c: gguf.period([not each for each in c.attends]),
        "key_heads": size("linear_num_key_heads", most=MOST_LAYERS),
        "value_heads": value_heads,
        "d_state": d_state,
        "d_conv": size("linear_conv_kernel_dim", least=2),
    },
    fixed={"attention_bias": False},
    tensors=head_first,
)
