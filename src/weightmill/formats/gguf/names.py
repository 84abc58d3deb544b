"""llama.cpp's architectures, and its names and row order for the canonical tensors."""

from dataclasses import dataclass

import numpy as np
from gguf import MODEL_ARCH, MODEL_ARCH_NAMES, MODEL_TENSOR, TENSOR_NAMES

from weightmill.dtypes import Array

_QKV_BIASES = frozenset({"attn.wq", "attn.wk", "attn.wv"})
_ALL_BIASES = _QKV_BIASES | {"attn.wo", "ffn.w1", "ffn.w2", "ffn.wg"}


@dataclass(frozen=True)
class Architecture:
    """What one of llama.cpp's graphs computes. A file can change little of it."""

    id: MODEL_ARCH
    biases: frozenset[str]  # the tensors whose bias it adds
    adjacent_pairs: bool = False  # rotary pairs are (2i, 2i + 1); these also read rope_freqs
    renormalises: bool = True  # scales the top k probabilities to sum to 1
    multipliers: bool = False  # reads Granite's four
    any_head_size: bool = True
    ties: bool = True  # falls back on the embedding when there is no output matrix

    @property
    def name(self) -> str:
        return MODEL_ARCH_NAMES[self.id]


_LLAMA = Architecture(MODEL_ARCH.LLAMA, _ALL_BIASES, adjacent_pairs=True)
BY_FAMILY = {
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "mixtral": _LLAMA,
    "granite": Architecture(MODEL_ARCH.GRANITE, _ALL_BIASES, adjacent_pairs=True, multipliers=True),
    "granitemoe": Architecture(
        MODEL_ARCH.GRANITE_MOE, _ALL_BIASES, adjacent_pairs=True, multipliers=True
    ),
    "qwen2": Architecture(MODEL_ARCH.QWEN2, _QKV_BIASES, any_head_size=False),
    "qwen2_moe": Architecture(
        MODEL_ARCH.QWEN2MOE, _QKV_BIASES, renormalises=False, any_head_size=False, ties=False
    ),
    "qwen3": Architecture(MODEL_ARCH.QWEN3, frozenset()),
    "qwen3_moe": Architecture(MODEL_ARCH.QWEN3MOE, frozenset()),
    "gpt2": Architecture(
        MODEL_ARCH.GPT2, _ALL_BIASES | {"norm1", "norm2", "norm_final"}, any_head_size=False
    ),
}
BY_NAME = {architecture.name: architecture for architecture in BY_FAMILY.values()}

# Two roles stand for several canonical tensors, whose rows follow each other in the file.
QKV = "attn.qkv"
QKV_PARTS = ("attn.wq", "attn.wk", "attn.wv")
EXPERTS = "moe.exp{}."
ROPE_FACTORS = f"{TENSOR_NAMES[MODEL_TENSOR.ROPE_FREQS]}.weight"

# Canonical names without their layer, in the order of the file.
BEFORE_LAYERS = {"wte": MODEL_TENSOR.TOKEN_EMBD, "wpe": MODEL_TENSOR.POS_EMBD}
IN_LAYER = {
    "norm1": MODEL_TENSOR.ATTN_NORM,
    QKV: MODEL_TENSOR.ATTN_QKV,
    "attn.wq": MODEL_TENSOR.ATTN_Q,
    "attn.wk": MODEL_TENSOR.ATTN_K,
    "attn.wv": MODEL_TENSOR.ATTN_V,
    "attn.q_norm": MODEL_TENSOR.ATTN_Q_NORM,
    "attn.k_norm": MODEL_TENSOR.ATTN_K_NORM,
    "attn.wo": MODEL_TENSOR.ATTN_OUT,
    "norm2": MODEL_TENSOR.FFN_NORM,
    "ffn.wg": MODEL_TENSOR.FFN_GATE,
    "ffn.w1": MODEL_TENSOR.FFN_UP,
    "ffn.w2": MODEL_TENSOR.FFN_DOWN,
    "moe.router": MODEL_TENSOR.FFN_GATE_INP,
    EXPERTS + "wg": MODEL_TENSOR.FFN_GATE_EXP,
    EXPERTS + "w1": MODEL_TENSOR.FFN_UP_EXP,
    EXPERTS + "w2": MODEL_TENSOR.FFN_DOWN_EXP,
    "moe.shared.router": MODEL_TENSOR.FFN_GATE_INP_SHEXP,
    "moe.shared.wg": MODEL_TENSOR.FFN_GATE_SHEXP,
    "moe.shared.w1": MODEL_TENSOR.FFN_UP_SHEXP,
    "moe.shared.w2": MODEL_TENSOR.FFN_DOWN_SHEXP,
}
AFTER_LAYERS = {"norm_final": MODEL_TENSOR.OUTPUT_NORM, "lm_head": MODEL_TENSOR.OUTPUT}


def adjacent_pair_order(heads: int, head_dim: int) -> Array:
    """For each row of Q or K in the file, its row in the canonical matrix."""
    return np.arange(heads * head_dim).reshape(heads, 2, head_dim // 2).swapaxes(1, 2).reshape(-1)
