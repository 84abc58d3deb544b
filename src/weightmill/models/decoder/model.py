"""A decoder-only language model under canonical names, whatever family it came from.

Matrices are (out, in), as in a torch `Linear`, and rotary pairs are (i, i + head_dim / 2), as in
transformers. With `L` for `l<layer>`:

    wte, wpe                       (vocab, d), (max_seq_len, d); wpe only without rotary positions
    L.norm1, L.norm2, norm_final   (d,)
    L.attn.wq, wk, wv, wo
    L.attn.q_norm, k_norm          (head_dim,)
    L.ffn.w1, w2, wg               up, down and gate: w2(act(w1 x)), or w2(act(wg x) * w1 x)
    L.moe.router                   (experts, d)
    L.moe.exp<E>.w1, w2, wg
    L.moe.shared.w1, w2, wg        an expert that every token uses
    L.moe.shared.router            (1, d); its sigmoid weighs the shared expert
    lm_head                        (vocab, d); absent when tied
    <matrix or norm>.bias          for the matrices in `biases`, and for a layer norm
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from weightmill.sources.tokenizers.vocabulary import Vocabulary
from weightmill.tensors.recipes.recipe import Recipe
from weightmill.tensors.recipes.tensor import Tensor


@dataclass(frozen=True)
class Rope:
    theta: float
    scaling: Literal["none", "linear", "llama3", "yarn"] = "none"
    factor: float = 1.0
    original_max_seq_len: int = 0  # llama3 and yarn
    low_freq_factor: float = 1.0  # llama3
    high_freq_factor: float = 4.0  # llama3
    beta_fast: float = 32.0  # yarn
    beta_slow: float = 1.0  # yarn
    truncate: bool = True  # yarn
    attention_factor: float = 1.0  # yarn: the resolved multiplier of cos and sin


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


@dataclass(frozen=True)
class Decoder:
    config: DecoderConfig
    tensors: Mapping[str, Tensor]
    vocabulary: Vocabulary
    # Recipes of no bytes that refuse a checkpoint by its values. A layout of weights yields them.
    checks: tuple[Recipe, ...] = ()
