"""llama.cpp's names for the decoder view's tensors."""

from weightmill.dtypes import Array
from weightmill.tensors.recipes.views import permutation

# These roles stand for several canonical tensors, whose rows follow each other in the file.
QKV, GATE_UP = "attn.qkv", "ffn.gate_up"
FUSED = {QKV: ("attn.wq", "attn.wk", "attn.wv"), GATE_UP: ("ffn.wg", "ffn.w1")}
EXPERTS = "moe.exp{}."

# Tables that are computed from the configuration.
ROPE_FACTORS = "rope_freqs.weight"
SHORT_FACTORS, LONG_FACTORS = "rope_factors_short.weight", "rope_factors_long.weight"
TABLES = (ROPE_FACTORS, SHORT_FACTORS, LONG_FACTORS)

# Canonical names without their layer.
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
