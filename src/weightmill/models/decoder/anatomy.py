"""What a configuration implies: which tensors the model has, and whether it can exist at all."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from weightmill.models.decoder.model import DecoderConfig, Rope

# Experts over all layers. The largest published models have about 25,000.
MOST_EXPERTS_IN_ALL = 1 << 17
MOST_HEAD_DIM = 1 << 13

ATTENTION = ("attn.wk", "attn.wo", "attn.wq", "attn.wv")
FEED_FORWARD = ("ffn.w1", "ffn.w2", "ffn.wg")


class Slot(NamedTuple):
    """One tensor of the canonical model."""

    name: str  # "l3.moe.exp7.w1"
    role: str  # the name with no layer, expert number or ".bias": "moe.exp.w1"
    shape: tuple[int, ...]
    layer: int | None = None
    expert: int | None = None
    bias: bool = False


def slots(config: DecoderConfig) -> Iterator[Slot]:
    """Every tensor of the model, from the embedding to the head."""
    for slot in _weights(config):
        yield slot
        if slot.role in config.biases or (config.norm == "layer" and slot.role.startswith("norm")):
            yield slot._replace(name=f"{slot.name}.bias", shape=slot.shape[:1], bias=True)


def _weights(config: DecoderConfig) -> Iterator[Slot]:
    d = config.d_model
    yield Slot("wte", "wte", (config.vocab_size, d))
    if config.rope is None:
        yield Slot("wpe", "wpe", (config.max_seq_len, d))
    for layer in range(config.n_layer):
        yield from _layer(config, layer)
    yield Slot("norm_final", "norm_final", (d,))
    if not config.tied:
        yield Slot("lm_head", "lm_head", (config.vocab_size, d))


def _layer(config: DecoderConfig, layer: int) -> Iterator[Slot]:
    d, experts = config.d_model, config.experts
    queries, keys = config.n_head * config.head_dim, config.n_kv_head * config.head_dim

    def slot(role: str, *shape: int) -> Slot:
        return Slot(f"l{layer}.{role}", role, shape, layer)

    def feed_forward(role: str, width: int, expert: int | None = None) -> Iterator[Slot]:
        stem = f"l{layer}.{role}{'' if expert is None else expert}"
        for matrix in ("wg", "w1", "w2") if config.gated else ("w1", "w2"):
            shape = (d, width) if matrix == "w2" else (width, d)
            yield Slot(f"{stem}.{matrix}", f"{role}.{matrix}", shape, layer, expert)

    def norms(role: str) -> Iterator[Slot]:
        if config.pre_norms:
            yield slot(role, d)
        if config.post_norms:
            yield slot(f"{role}_post", d)

    yield from norms("norm1")
    yield from (slot("attn.wq", queries, d), slot("attn.wk", keys, d), slot("attn.wv", keys, d))
    if config.qk_norm:
        whole = config.qk_norm_across_heads
        yield slot("attn.q_norm", queries if whole else config.head_dim)
        yield slot("attn.k_norm", keys if whole else config.head_dim)
    yield slot("attn.wo", d, queries)
    yield from norms("norm2")
    if experts is None or not experts.mask[layer]:
        yield from feed_forward("ffn", config.d_ff)
        return
    yield slot("moe.router", experts.count, d)
    for expert in range(experts.count):
        yield from feed_forward("moe.exp", experts.d_expert, expert)
    if experts.d_shared:
        yield slot("moe.shared.router", 1, d)
        yield from feed_forward("moe.shared", experts.d_shared)


def rope_contradictions(rope: Rope, head_dim: int) -> Iterator[str]:
    width = rope.width(head_dim)
    if rope.fraction == 1 and width % 2:
        yield f"rotary positions need an even head size, not {head_dim}"
    elif width % 2 or not 0 < width <= head_dim:
        yield f"{width} of a head's {head_dim} values cannot rotate in pairs"
    if rope.theta <= 1:
        yield f"the rotary theta is {rope.theta}, and must be above 1"
    if rope.scaling == "llama3" and rope.low_freq_factor > rope.high_freq_factor:
        yield "high_freq_factor must not be below low_freq_factor"
    counts = {len(rope.short_factors), len(rope.long_factors)}
    if rope.scaling == "longrope" and counts != {width // 2}:
        yield f"short_factor and long_factor need {width // 2} numbers each"


def contradictions(config: Any) -> Iterator[str]:
    """What is impossible in a `DecoderConfig`, or a family's, whose values are each in range."""
    experts, rope = config.experts, config.rope
    if config.n_head % config.n_kv_head:
        yield f"{config.n_head} attention heads cannot share {config.n_kv_head} key-value heads"
    if not 1 <= config.head_dim <= MOST_HEAD_DIM:
        yield f"the head size is {config.head_dim}, and must be from 1 to {MOST_HEAD_DIM}"
    if rope is None and config.n_head * config.head_dim != config.d_model:
        yield f"a width of {config.d_model} does not divide among {config.n_head} heads"
    if rope is None and (config.window_rope or config.unrotated_layers):
        yield "layers cannot differ in rotary positions that the model lacks"
    for each in filter(None, (rope, config.window_rope)):
        yield from rope_contradictions(each, config.head_dim)
    sparse = sum(experts.mask) if experts else 0
    if sparse < config.n_layer and config.d_ff == 0:
        yield "dense layers need a feed-forward width above 0"
    if experts and sparse:
        if not 1 <= experts.top_k <= experts.count:
            yield f"a token cannot use {experts.top_k} of {experts.count} experts"
        if experts.d_expert == 0:
            yield "experts need a width above 0"
        if sparse * experts.count > MOST_EXPERTS_IN_ALL:
            yield (
                f"{sparse} layers of {experts.count} experts are over the limit of "
                f"{MOST_EXPERTS_IN_ALL} experts in all"
            )
