"""The native GPT+MoE model in torch, from the checkpoint's own names and config."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.nn import functional

from weightmill.dtypes import Array

Weights = Mapping[str, torch.Tensor]


def float_weights(state: Weights) -> Weights:
    return {name: tensor.float() for name, tensor in state.items()}


def logits(config: Mapping[str, Any], weights: Weights, ids: Sequence[int]) -> Array:
    eps = config.get("rmsnorm_eps") or 1e-5

    def norm(x: torch.Tensor, name: str) -> torch.Tensor:
        return functional.rms_norm(x, x.shape[-1:], weights[f"{name}.weight"], eps)

    # A tied checkpoint holds the matrix under either name, or both.
    embedding = weights["wte.weight" if "wte.weight" in weights else "lm_head.weight"]
    x = embedding[list(ids)] + weights["wpe.weight"][: len(ids)]
    for layer in range(config["n_layer"]):
        block = f"blocks.{layer}"
        x = x + _attention(weights, f"{block}.attn", norm(x, f"{block}.ln1"), config["n_head"])
        normed = norm(x, f"{block}.ln2")
        if f"{block}.moe.router.weight" in weights:
            x = x + _mixture(weights, f"{block}.moe", normed, config["moe_top_k"])
        else:
            x = x + _feed_forward(weights, f"{block}.ffn.0", f"{block}.ffn.2", normed)
    head = weights.get("lm_head.weight", embedding)
    return functional.linear(norm(x, "ln_f"), head).numpy()


def _linear(weights: Weights, name: str, x: torch.Tensor) -> torch.Tensor:
    return functional.linear(x, weights[f"{name}.weight"])


def _attention(weights: Weights, name: str, x: torch.Tensor, heads: int) -> torch.Tensor:
    q, k, v = (
        _linear(weights, f"{name}.{matrix}", x).view(len(x), heads, -1).transpose(0, 1)
        for matrix in ("wq", "wk", "wv")
    )
    mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
    return _linear(weights, f"{name}.wo", mixed.transpose(0, 1).flatten(1))


def _feed_forward(weights: Weights, up: str, down: str, x: torch.Tensor) -> torch.Tensor:
    return _linear(weights, down, functional.gelu(_linear(weights, up, x), approximate="tanh"))


def _mixture(weights: Weights, name: str, x: torch.Tensor, top_k: int) -> torch.Tensor:
    shares, chosen = _linear(weights, f"{name}.router", x).softmax(-1).topk(top_k)
    total = torch.zeros_like(x)
    for number in torch.unique(chosen).tolist():
        expert = f"{name}.experts.{number}"
        share = (shares * (chosen == number)).sum(-1, keepdim=True)
        total += share * _feed_forward(weights, f"{expert}.w1", f"{expert}.w2", x)
    return total
