"""A decoder-only language model under canonical names, whatever family it came from.

Matrices are (out, in), as in a torch `Linear`, and rotary pairs are (i, i + head_dim / 2), as in
transformers. With `L` for `l<layer>`:

    wte, wpe                       (vocab, d), (max_seq_len, d); wpe only without rotary positions
    L.norm1, L.norm2, norm_final   (d,)
    L.norm1_post, L.norm2_post     (d,), on the outputs of attention and of the feed-forward layer
    L.attn.wq, wk, wv, wo
    L.attn.q_norm, k_norm          (head_dim,), or as wide as all the heads
    L.ffn.w1, w2, wg               up, down and gate: w2(act(w1 x)), or w2(act(wg x) * w1 x)
    L.moe.router                   (experts, d)
    L.moe.exp<E>.w1, w2, wg
    L.moe.shared.w1, w2, wg        an expert that every token uses
    L.moe.shared.router            (1, d); its sigmoid weighs the shared expert
    lm_head                        (vocab, d); absent when tied
    <matrix or norm>.bias          for the matrices in `biases`, and for a layer norm

A norm's weight is its whole multiplier, so a family that saves w and applies 1 + w adds the one.
A new field needs a default that means "as without it": formats refuse other values until they
name the field as one that they carry.
"""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, fields, is_dataclass
from typing import Literal

from weightmill.sources.tokenizers.vocabulary import Vocabulary
from weightmill.tensors.recipes.recipe import Recipe
from weightmill.tensors.recipes.tensor import Tensor


@dataclass(frozen=True)
class Rope:
    theta: float
    scaling: Literal["none", "linear", "llama3", "yarn", "longrope"] = "none"
    factor: float = 1.0
    original_max_seq_len: int = 0  # llama3, yarn and longrope
    low_freq_factor: float = 1.0  # llama3
    high_freq_factor: float = 4.0  # llama3
    beta_fast: float = 32.0  # yarn
    beta_slow: float = 1.0  # yarn
    truncate: bool = True  # yarn
    attention_factor: float = 1.0  # yarn and longrope: the resolved multiplier of cos and sin
    # longrope: each pair's divisor in a text up to original_max_seq_len, and in a longer one
    short_factors: tuple[float, ...] = ()
    long_factors: tuple[float, ...] = ()
    fraction: float = 1.0  # of each head that rotates, from its start

    def width(self, head_dim: int) -> int:
        """How many values of a head rotate."""
        return int(head_dim * self.fraction)


@dataclass(frozen=True)
class Experts:
    count: int
    top_k: int
    d_expert: int
    mask: tuple[bool, ...]  # per layer: whether it is a MoE layer
    renormalise: bool  # whether the top k probabilities are scaled to sum to 1
    d_shared: int = 0


@dataclass(frozen=True)
class DecoderConfig:
    family: str  # the source's model_type
    vocab_size: int  # embedding rows
    n_layer: int
    d_model: int
    n_head: int
    n_kv_head: int
    head_dim: int
    d_ff: int
    max_seq_len: int
    norm: Literal["rms", "layer"]
    norm_eps: float
    activation: Literal["silu", "gelu_tanh", "gelu", "relu"]
    gated: bool
    tied: bool
    rope: Rope | None  # None for learned positions
    experts: Experts | None = None
    sliding_windows: tuple[int, ...] = ()  # per layer, 0 for full attention; empty if all are
    attention_scale: float | None = None  # None for 1 / sqrt(head_dim)
    embedding_multiplier: float = 1.0
    residual_multiplier: float = 1.0
    logits_divisor: float = 1.0
    qk_norm: bool = False  # whether each head's query and key are RMS-normed before rotation
    biases: tuple[str, ...] = ()  # sorted: the matrices with one, as "attn.wq" or "ffn.w2"
    causal: bool = True  # False if each token also attends to those after it
    pre_norms: bool = True  # norm1 and norm2
    post_norms: bool = False  # norm1_post and norm2_post
    qk_norm_across_heads: bool = False  # whether qk_norm takes all heads as one vector
    attention_cap: float = 0.0  # c in c * tanh(x / c), on the scaled scores; 0 for none
    logits_cap: float = 0.0  # the same on the logits
    window_rope: Rope | None = None  # that of the layers with a window, if it is not `rope`
    unrotated_layers: tuple[int, ...] = ()  # layers without positions

    def rope_of(self, layer: int) -> Rope | None:
        if layer in self.unrotated_layers:
            return None
        slides = self.sliding_windows and self.sliding_windows[layer]
        return self.window_rope if slides and self.window_rope else self.rope


def uncarried(config: object, carried: Collection[str], prefix: str = "") -> Iterator[str]:
    """The fields that a model sets and that are not among `carried`, as "rope.fraction"."""
    assert is_dataclass(config)
    for field in fields(config):
        name, value = prefix + field.name, getattr(config, field.name)
        if value == field.default:
            continue
        if name not in carried:
            yield name
        elif is_dataclass(value):
            yield from uncarried(value, carried, f"{name}.")


# What every format carries, or refuses in words of its own.
BASIC_FIELDS = frozenset(
    """
    family vocab_size n_layer d_model n_head n_kv_head head_dim d_ff max_seq_len norm norm_eps
    activation gated tied sliding_windows attention_scale embedding_multiplier residual_multiplier
    logits_divisor qk_norm biases rope rope.theta rope.scaling rope.factor rope.original_max_seq_len
    rope.low_freq_factor rope.high_freq_factor rope.beta_fast rope.beta_slow rope.truncate
    rope.attention_factor experts experts.count experts.top_k experts.d_expert experts.mask
    experts.renormalise experts.d_shared
    """.split()  # noqa: SIM905
)
_IN_WORDS = {
    "causal": "attention in both directions (is_causal is false)",
    "pre_norms": "layers without a norm on their input",
    "post_norms": "norms on the layers' outputs",
    "qk_norm_across_heads": "Q and K norms across all heads",
    "attention_cap": "capped attention scores",
    "logits_cap": "capped logits",
    "window_rope": "other rotary frequencies in the layers with a window",
    "window_rope.scaling": "rotary scaling in the layers with a window",
    "window_rope.factor": "rotary scaling in the layers with a window",
    "unrotated_layers": "layers without rotary positions",
    "rope.fraction": "heads that rotate in part",
    "rope.short_factors": "LongRoPE scaling",
    "rope.long_factors": "LongRoPE scaling",
}


def beyond(config: DecoderConfig, carried: Collection[str] = ()) -> list[str]:
    """In words, what the model has besides the basic fields and those that a format names."""
    names = uncarried(config, BASIC_FIELDS.union(carried))
    return list(dict.fromkeys(_IN_WORDS.get(name, name) for name in names))


@dataclass(frozen=True)
class Decoder:
    config: DecoderConfig
    tensors: Mapping[str, Tensor]
    vocabulary: Vocabulary
    # Recipes of no bytes that refuse a checkpoint by its values. A layout of weights yields them.
    checks: tuple[Recipe, ...] = ()
