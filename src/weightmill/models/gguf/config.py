"""The decoder view's config as GGUF fields, and what llama.cpp would compute otherwise."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from weightmill.errors import warn
from weightmill.models.decoder.model import DecoderConfig, Experts, beyond
from weightmill.models.gguf.draft import Draft
from weightmill.models.gguf.names import Architecture
from weightmill.models.gguf.rope import add_rope, needs_factors

# A sliding window at least this long becomes the context. A shorter one would leave too little.
SHORTEST_WINDOW = 1024


def differences(config: DecoderConfig, architecture: Architecture) -> Iterator[str]:
    """What the model does and llama.cpp's graph for it cannot be told to do."""
    # llama.cpp's windows look back only.
    both_ways = () if any(config.sliding_windows) else ("causal",)
    yield from beyond(config, (*architecture.carries, *both_ways))
    if config.activation != architecture.activation:
        yield f"the activation {config.activation} (it always uses {architecture.activation})"
    if not architecture.any_head_size and config.n_head * config.head_dim != config.d_model:
        yield f"head_dim {config.head_dim} (it takes the width divided by the number of heads)"
    if architecture.head == "never" and not config.tied:
        yield "a head that differs from the embedding"
    window = _window(config)
    if architecture.windows:
        if period(config.sliding_windows) is None:
            yield "these layer_types (it has the window in all layers but every n-th)"
    elif window < min(config.max_seq_len, SHORTEST_WINDOW):
        yield f"a sliding window of {window} tokens (context_length={window} stays inside it)"
    if config.rope and not architecture.rope_factors and (kind := needs_factors(config.rope)):
        yield kind
    yield from _constant_differences(config, architecture)
    if config.experts:
        yield from _routing_differences(config.experts, architecture)


def _constant_differences(config: DecoderConfig, architecture: Architecture) -> Iterator[str]:
    found = {**vars(config), "attention_scale": attention_scale(config)}
    usual = dict.fromkeys(("embedding_multiplier", "residual_multiplier", "logits_divisor"), 1.0)
    usual["attention_scale"] = 1 / math.sqrt(config.head_dim)
    fixed = {**({} if architecture.multipliers else usual), **architecture.fixed(config)}
    for name, expected in fixed.items():
        value, words = found[name], name.replace("_", " ")
        if isinstance(expected, float) and isinstance(value, float):
            if not math.isclose(value, expected):
                yield f"the {words} {value:g} (it always uses {expected:g})"
        elif value != expected:
            yield f"the {words} {value} (it always uses {expected})"


def _routing_differences(experts: Experts, architecture: Architecture) -> Iterator[str]:
    if not all(experts.mask):
        yield "dense layers among MoE layers (mlp_only_layers or decoder_sparse_step)"
    if experts.renormalise != architecture.renormalises and experts.top_k < experts.count:
        habit = "always" if architecture.renormalises else "never"
        yield (
            f"norm_topk_prob={str(experts.renormalise).lower()} (it {habit} scales the weights of "
            "the chosen experts to sum to 1)"
        )


def period(windows: Sequence[int]) -> int | None:
    """The n for which all layers but every n-th have one window, if there is such an n."""
    every = [*windows, 0].index(0) + 1
    regular = [windows[0] if (layer + 1) % every else 0 for layer in range(len(windows))]
    return every if list(windows) == regular else None


def mixes_windows(config: DecoderConfig) -> bool:
    """Whether some layers have a window and some have none. llama.cpp's windows need both."""
    return any(config.sliding_windows) and not all(config.sliding_windows)


def add_sizes(
    file: Draft, config: DecoderConfig, d_ff: Sequence[int] = (), n_kv_head: Sequence[int] = ()
) -> None:
    """The sizes that every graph reads, but for the context. Two of them may be given by layer."""
    writer = file.writer
    writer.add_embedding_length(config.d_model)
    writer.add_feed_forward_length(list(d_ff) or config.d_ff)
    writer.add_head_count(config.n_head)
    writer.add_head_count_kv(list(n_kv_head) or config.n_kv_head)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    if config.norm == "rms":
        writer.add_layer_norm_rms_eps(config.norm_eps)
    else:
        writer.add_layer_norm_eps(config.norm_eps)


def add_config(file: Draft, config: DecoderConfig, architecture: Architecture) -> None:
    writer, experts, context = file.writer, config.experts, config.max_seq_len
    if not architecture.windows and _window(config) < context:
        context = _window(config)
        warn(
            f"llama.cpp's {architecture.name} graph has no sliding window, so the file declares a "
            f"context of {context} tokens instead of {config.max_seq_len}. Within it the two "
            "attend alike."
        )
    writer.add_vocab_size(config.vocab_size)
    writer.add_block_count(config.n_layer)
    writer.add_context_length(context)
    is_expert_width = experts and not (architecture.own_expert_width and config.d_ff)
    add_sizes(
        file, replace(config, d_ff=experts.d_expert) if experts and is_expert_width else config
    )
    if config.rope:
        add_rope(file, config.rope, config.head_dim, factors=architecture.rope_factors)
    if experts:
        writer.add_expert_count(experts.count)
        writer.add_expert_used_count(experts.top_k)
        if architecture.own_expert_width:
            writer.add_expert_feed_forward_length(experts.d_expert)
        if experts.d_shared:
            writer.add_expert_shared_feed_forward_length(experts.d_shared)
    if architecture.multipliers:
        writer.add_attention_scale(attention_scale(config))
        writer.add_embedding_scale(config.embedding_multiplier)
        writer.add_residual_scale(config.residual_multiplier)
        writer.add_logit_scale(config.logits_divisor)
    if architecture.windows:
        _add_windows(file, config)
    if config.attention_cap:
        writer.add_attn_logit_softcapping(config.attention_cap)
    if config.logits_cap:
        writer.add_final_logit_softcapping(config.logits_cap)
    if not config.causal:
        writer.add_causal_attention(False)


def _add_windows(file: Draft, config: DecoderConfig) -> None:
    writer, rope = file.writer, config.window_rope or config.rope
    writer.add_sliding_window(_window(config))
    writer.add_sliding_window_pattern(period(config.sliding_windows) or 1)
    if rope:
        writer.add_rope_freq_base_swa(rope.theta)


def _window(config: DecoderConfig) -> int:
    return min(filter(None, config.sliding_windows), default=config.max_seq_len)


def attention_scale(config: DecoderConfig) -> float:
    scale = config.attention_scale
    return 1 / math.sqrt(config.head_dim) if scale is None else scale
