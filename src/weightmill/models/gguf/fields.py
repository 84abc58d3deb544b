"""The GGUF fields that families share, each group in the order of the file."""

import math
from collections.abc import Sequence
from typing import Any

from weightmill.models.decoder.model import Rope
from weightmill.models.reading.config import Config

Fields = dict[str, Any]
SOFTMAX, SIGMOID = 1, 2  # as expert_gating_func


def sizes(c: Config) -> Fields:
    return {
        "block_count": c.n_layer + c.mtp_layers,
        "nextn_predict_layers": c.mtp_layers or None,
        "context_length": c.context,
        "embedding_length": c.d_model,
        "feed_forward_length": c.d_ff,
        "attention.head_count": c.n_head,
    }


def header(c: Config) -> Fields:
    by_layer = [c.n_kv_head * attends for attends in c.attends]
    return {
        "vocab_size": c.vocab_size,
        **sizes(c),
        "attention.head_count_kv": c.n_kv_head if all(c.attends) else by_layer,
        "attention.key_length": c.head_dim,
        "attention.value_length": c.head_dim,
        f"attention.layer_norm_{'rms_' * (c.norm == 'rms')}epsilon": c.norm_eps,
    }


def encoder(c: Config) -> Fields:
    return {**sizes(c), "attention.layer_norm_epsilon": c.norm_eps, "attention.causal": False}


def decoder(c: Config) -> Fields:
    """All that `DecoderConfig` can say, as far as the graph reads it."""
    return {
        **header(c),
        **rotary(c),
        **experts(c),
        "expert_shared_feed_forward_length": (c.experts and c.experts.d_shared) or None,
        **(multipliers(c) if c.graph.multipliers else {}),
        **(windows(c) if c.graph.windows != "none" and mixes_windows(c) else {}),
        "attn_logit_softcapping": c.attention_cap or None,
        "final_logit_softcapping": c.logits_cap or None,
        "attention.causal": None if c.causal else False,
        "pooling_type": None,  # which the task decides
    }


def rotary(c: Config, rope: Rope | None = None) -> Fields:
    """A scaling that no field describes is in tensors, which are placed for every family."""
    if (rope := rope or told_rope(c)) is None:
        return {}
    fields: Fields = {"rope.dimension_count": rope.width(c.head_dim), "rope.freq_base": rope.theta}
    applied = 1.0  # what llama.cpp multiplies cos and sin by, unasked
    if rope.scaling != "none" and not needs_factors(rope):
        fields |= {"rope.scaling.type": rope.scaling, "rope.scaling.factor": rope.factor}
        if rope.scaling == "yarn":
            applied += 0.1 * math.log(max(rope.factor, 1.0))
    if rope.scaling == "longrope" or fields.get("rope.scaling.type") == "yarn":
        fields["rope.scaling.original_context_length"] = rope.original_max_seq_len
    if not math.isclose(rope.attention_factor, applied):
        fields["rope.scaling.attn_factor"] = rope.attention_factor / applied
    return fields


def told_rope(c: Config) -> Rope | None:
    """The rotary positions of the graph's main fields."""
    if c.graph.rope:
        return c.graph.rope(c)
    rope: Rope | None = c.window_rope if c.window_rope and not mixes_windows(c) else c.rope
    return rope if c.rotates else None


def needs_factors(rope: Rope) -> str | None:
    """The scaling in words, if no field describes it and each frequency needs its own divisor."""
    # GGUF has fields for YaRN's betas, which only a few of llama.cpp's graphs read.
    if rope.scaling == "yarn" and (rope.beta_fast, rope.beta_slow, rope.truncate) != (32, 1, True):
        return "YaRN with its own beta_fast, beta_slow or truncate"
    return f"{rope.scaling} rotary scaling" if rope.scaling in ("llama3", "longrope") else None


def experts(c: Config) -> Fields:
    if not c.experts:
        return {}
    return {
        "expert_count": c.experts.count,
        "expert_used_count": c.experts.top_k,
        "expert_feed_forward_length": c.experts.d_expert,
    }


def routing(c: Config) -> Fields:
    """For experts that are a `Routing`."""
    grouped = c.experts.groups > 1
    return {
        **experts(c),
        "leading_dense_block_count": c.experts.mask.count(False),
        "expert_shared_count": c.experts.d_shared // c.experts.d_expert,
        "expert_gating_func": SIGMOID if c.experts.sigmoid else SOFTMAX,
        "expert_weights_scale": c.experts.scale,
        "expert_weights_norm": c.experts.renormalise,
        "expert_group_count": c.experts.groups if grouped else None,
        "expert_group_used_count": c.experts.groups_used if grouped else None,
    }


def multipliers(c: Config) -> Fields:
    return {
        "attention.scale": attention_scale(c),
        "embedding_scale": c.embedding_multiplier,
        "residual_scale": c.residual_multiplier,
        "logit_scale": c.logits_divisor,
    }


def windows(c: Config) -> Fields:
    return {
        "attention.sliding_window": max(c.sliding_windows),
        "attention.sliding_window_pattern": period(c.sliding_windows),
        "rope.freq_base_swa": (c.window_rope or c.rope).theta,
    }


def attention_scale(c: Config) -> float:
    return float(c.attention_scale or 1 / math.sqrt(c.head_dim))


def period(marks: Sequence[int]) -> int | None:
    """The n for which all layers but every n-th have one mark, if there is such an n."""
    every = [*marks, 0].index(0) + 1
    regular = [marks[0] if (layer + 1) % every else 0 for layer in range(len(marks))]
    return every if list(marks) == regular else None


def mixes_windows(c: Config) -> bool:
    """Whether some layers have a window and some have none. Most graphs' windows need both."""
    return any(c.sliding_windows) and not all(c.sliding_windows)
