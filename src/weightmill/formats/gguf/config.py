"""A model's configuration as GGUF fields, and the refusal of what llama.cpp computes otherwise."""

import math
from collections.abc import Iterator

import numpy as np
from gguf import MODEL_ARCH, GGUFWriter, RopeScalingType

from weightmill.dtypes import Array
from weightmill.errors import warn
from weightmill.formats.gguf.names import Architecture
from weightmill.models.decoder.model import DecoderConfig, Experts, Rope
from weightmill.models.decoder.rope import frequencies

# A sliding window at least this long becomes the context. A shorter one would leave too little.
SHORTEST_WINDOW = 1024


def differences(config: DecoderConfig, architecture: Architecture) -> Iterator[str]:
    """What the model does and llama.cpp's graph for it cannot be told to do."""
    activation = "gelu_tanh" if architecture.id == MODEL_ARCH.GPT2 else "silu"
    if config.activation != activation:
        yield f"the activation {config.activation} (it always uses {activation})"
    if not architecture.any_head_size and config.n_head * config.head_dim != config.d_model:
        yield f"head_dim {config.head_dim} (it takes the width divided by the number of heads)"
    window = _window(config)
    if window < min(config.max_seq_len, SHORTEST_WINDOW):
        yield f"a sliding window of {window} tokens (context_length={window} stays inside it)"
    if config.rope and _needs_factors(config.rope) and not architecture.adjacent_pairs:
        yield (
            "llama3 rotary scaling"
            if config.rope.scaling == "llama3"
            else "YaRN with its own beta_fast, beta_slow or truncate"
        )
    usual = _multipliers_when_absent(config)
    for name, value in _multipliers(config).items():
        # llama.cpp reads a multiplier of 0 as none.
        if value == 0 or not (architecture.multipliers or math.isclose(value, usual[name])):
            yield f"the {name} {value:g}"
    if config.experts:
        yield from _routing_differences(config.experts, architecture)


def _routing_differences(experts: Experts, architecture: Architecture) -> Iterator[str]:
    if not all(experts.mask):
        yield "dense layers among MoE layers (mlp_only_layers or decoder_sparse_step)"
    if experts.renormalise != architecture.renormalises and experts.top_k < experts.count:
        habit = "always" if architecture.renormalises else "never"
        yield (
            f"norm_topk_prob={str(experts.renormalise).lower()} (it {habit} scales the weights of "
            "the chosen experts to sum to 1)"
        )


def add_config(writer: GGUFWriter, config: DecoderConfig, architecture: Architecture) -> None:
    context = min(config.max_seq_len, _window(config))
    if context < config.max_seq_len:
        warn(
            f"llama.cpp's {architecture.name} graph has no sliding window, so the file declares a "
            f"context of {context} tokens instead of {config.max_seq_len}. Within it the two "
            "attend alike."
        )
    experts = config.experts
    own_expert_width = architecture.id in (MODEL_ARCH.QWEN2MOE, MODEL_ARCH.QWEN3MOE)
    writer.add_vocab_size(config.vocab_size)
    writer.add_block_count(config.n_layer)
    writer.add_context_length(context)
    writer.add_embedding_length(config.d_model)
    writer.add_feed_forward_length(
        experts.d_expert if experts and not (own_expert_width and config.d_ff) else config.d_ff
    )
    writer.add_head_count(config.n_head)
    writer.add_head_count_kv(config.n_kv_head)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    if config.norm == "rms":
        writer.add_layer_norm_rms_eps(config.norm_eps)
    else:
        writer.add_layer_norm_eps(config.norm_eps)
    if config.rope:
        writer.add_rope_dimension_count(config.head_dim)
        _add_rope(writer, config.rope)
    if experts:
        writer.add_expert_count(experts.count)
        writer.add_expert_used_count(experts.top_k)
        if own_expert_width:
            writer.add_expert_feed_forward_length(experts.d_expert)
        if experts.d_shared:
            writer.add_expert_shared_feed_forward_length(experts.d_shared)
    if architecture.multipliers:
        writer.add_attention_scale(_multipliers(config)["attention scale"])
        writer.add_embedding_scale(config.embedding_multiplier)
        writer.add_residual_scale(config.residual_multiplier)
        writer.add_logit_scale(config.logits_divisor)


def rope_factors(config: DecoderConfig) -> Array | None:
    """What llama.cpp divides each rotary frequency by, for a scaling that no field describes."""
    rope = config.rope
    if rope is None or not _needs_factors(rope):
        return None
    plain = frequencies(Rope(rope.theta), config.head_dim)
    return (plain / frequencies(rope, config.head_dim)).astype(np.float32)


def _add_rope(writer: GGUFWriter, rope: Rope) -> None:
    writer.add_rope_freq_base(rope.theta)
    applied = 1.0  # what llama.cpp multiplies cos and sin by, unasked
    if rope.scaling != "none" and not _needs_factors(rope):
        writer.add_rope_scaling_type(RopeScalingType(rope.scaling))
        writer.add_rope_scaling_factor(rope.factor)
        if rope.scaling == "yarn":
            writer.add_rope_scaling_orig_ctx_len(rope.original_max_seq_len)
            applied += 0.1 * math.log(max(rope.factor, 1.0))
    if not math.isclose(rope.attention_factor, applied):
        writer.add_rope_scaling_attn_factors(rope.attention_factor / applied)


def _needs_factors(rope: Rope) -> bool:
    # GGUF has fields for YaRN's betas, but llama.cpp reads them for none of our architectures.
    unusual = (rope.beta_fast, rope.beta_slow, rope.truncate) != (32, 1, True)
    return rope.scaling == "llama3" or (rope.scaling == "yarn" and unusual)


def _window(config: DecoderConfig) -> int:
    return min(filter(None, config.sliding_windows), default=config.max_seq_len)


def _multipliers(config: DecoderConfig) -> dict[str, float]:
    scale = config.attention_scale
    return {
        "attention scale": 1 / math.sqrt(config.head_dim) if scale is None else scale,
        "embedding multiplier": config.embedding_multiplier,
        "residual multiplier": config.residual_multiplier,
        "logits divisor": config.logits_divisor,
    }


def _multipliers_when_absent(config: DecoderConfig) -> dict[str, float]:
    ones = dict.fromkeys(_multipliers(config), 1.0)
    return {**ones, "attention scale": 1 / math.sqrt(config.head_dim)}
