"""What one of llama.cpp's graphs computes, and its names for the decoder view's tensors."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from weightmill.dtypes import Array
from weightmill.models.decoder.model import DecoderConfig
from weightmill.tensors.recipes.views import permutation

ALL_BIASES = frozenset({"attn.wq", "attn.wk", "attn.wv", "attn.wo", "ffn.w1", "ffn.w2", "ffn.wg"})


@dataclass(frozen=True)
class Architecture:
    """What one of llama.cpp's graphs computes. A file can change little of it."""

    name: str
    biases: frozenset[str] = frozenset()  # the tensors whose bias it adds
    activation: str = "silu"
    adjacent_pairs: bool = False  # rotary pairs are (2i, 2i + 1)
    rope_factors: bool = False  # reads rope_freqs
    renormalises: bool = True  # scales the top k probabilities to sum to 1
    own_expert_width: bool = False  # reads expert_feed_forward_length
    multipliers: bool = False  # reads Granite's four
    any_head_size: bool = True
    # Whether it reads an output matrix. Without one it uses the embedding.
    head: Literal["optional", "always", "never"] = "optional"
    fused: tuple[str, ...] = ()  # QKV and GATE_UP, if it wants them as one matrix
    windows: bool = False  # has a sliding window in all layers but every n-th
    carries: tuple[str, ...] = ()  # the fields beyond the basic ones that it reads or builds in
    # Its attention scale, if the queries' weights are to make up for a model's other one.
    attention_scale: Callable[[DecoderConfig], float] | None = None
    # The values that it builds in, by field, which the model's must equal.
    fixed: Callable[[DecoderConfig], Mapping[str, Any]] = lambda config: {}


# These roles stand for several canonical tensors, whose rows follow each other in the file.
QKV, GATE_UP = "attn.qkv", "ffn.gate_up"
FUSED = {QKV: ("attn.wq", "attn.wk", "attn.wv"), GATE_UP: ("ffn.wg", "ffn.w1")}
EXPERTS = "moe.exp{}."

# Tables that are computed from the configuration.
ROPE_FACTORS = "rope_freqs.weight"
SHORT_FACTORS, LONG_FACTORS = "rope_factors_short.weight", "rope_factors_long.weight"
TABLES = (ROPE_FACTORS, SHORT_FACTORS, LONG_FACTORS)

# Canonical names without their layer, in the order of the file.
BEFORE_LAYERS = {"wte": "token_embd", "wpe": "position_embd"}
IN_LAYER = {
    "norm1": "attn_norm",
    QKV: "attn_qkv",
    "attn.wq": "attn_q",
    "attn.wk": "attn_k",
    "attn.wv": "attn_v",
    "attn.q_norm": "attn_q_norm",
    "attn.k_norm": "attn_k_norm",
    "attn.wo": "attn_output",
    "norm1_post": "post_attention_norm",
    "norm2": "ffn_norm",
    GATE_UP: "ffn_up",
    "ffn.wg": "ffn_gate",
    "ffn.w1": "ffn_up",
    "ffn.w2": "ffn_down",
    "moe.router": "ffn_gate_inp",
    EXPERTS + "wg": "ffn_gate_exps",
    EXPERTS + "w1": "ffn_up_exps",
    EXPERTS + "w2": "ffn_down_exps",
    "moe.shared.router": "ffn_gate_inp_shexp",
    "moe.shared.wg": "ffn_gate_shexp",
    "moe.shared.w1": "ffn_up_shexp",
    "moe.shared.w2": "ffn_down_shexp",
    "norm2_post": "post_ffw_norm",
}
AFTER_LAYERS = {"norm_final": "output_norm", "lm_head": "output"}


def adjacent_pair_order(heads: int, head_dim: int) -> Array:
    """For each row of Q or K in the file, its row in the canonical matrix."""
    return permutation((heads, 2, head_dim // 2), (0, 2, 1))
