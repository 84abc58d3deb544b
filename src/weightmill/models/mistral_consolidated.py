"""Mistral's own layout, params.json and consolidated.safetensors, in transformers' terms."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from weightmill.errors import Problems, WeightmillError
from weightmill.models.reading.fields import MOST_LAYERS, MOST_POSITIONS, Fields
from weightmill.models.reading.wrapper import Layout, Tensors, in_towers
from weightmill.sources.checkpoints.checkpoint import Checkpoint
from weightmill.sources.checkpoints.files import read_json
from weightmill.sources.checkpoints.names import PARAMS
from weightmill.sources.lora.adapter import merge
from weightmill.tensors.recipes.tensor import Tensor
from weightmill.tensors.recipes.views import permutation, take

CONTEXT = 32768  # of the models whose params.json names none
SIZES = {
    "dim": "hidden_size",
    "hidden_dim": "intermediate_size",
    "n_heads": "num_attention_heads",
    "n_kv_heads": "num_key_value_heads",
    "vocab_size": "vocab_size",
}
RENAMES = (
    (r"^tok_embeddings\.", "embed_tokens."),
    (r"^output\.", "lm_head."),
    (r"\.attention_norm\.", ".input_layernorm."),
    (r"\.ffn_norm\.", ".post_attention_layernorm."),
    (r"\.attention\.w([qkvo])\.", r".self_attn.\1_proj."),
    (r"\.feed_forward\.w1\.", ".mlp.gate_proj."),
    (r"\.feed_forward\.w2\.", ".mlp.down_proj."),
    (r"\.feed_forward\.w3\.", ".mlp.up_proj."),
    (r"\.feed_forward\.(gate|experts)\.", r".block_sparse_moe.\1."),
)
VISION = ("vision_encoder", "vision_language_adapter", "patch_merger", "pre_mm_projector_norm")


def config(checkpoint: Checkpoint) -> Mapping[str, Any]:
    problems, where = Problems(), f"{PARAMS} of {checkpoint.label}"
    fields = Fields(read_json(checkpoint.companions[PARAMS]), where, problems)
    found: dict[str, Any] = {theirs: fields.size(ours) for ours, theirs in SIZES.items()}
    layers = fields.size("n_layers", most=MOST_LAYERS)
    context = fields.spelled("max_position_embeddings", "max_seq_len")
    found |= {
        "model_type": "ministral3" if fields.given("llama_4_scaling") else "mistral",
        "num_hidden_layers": layers,
        "head_dim": fields.size("head_dim", found["hidden_size"] // found["num_attention_heads"]),
        "max_position_embeddings": fields.size(context, CONTEXT, most=MOST_POSITIONS),
        "rms_norm_eps": fields.number("norm_eps", zero=True),
        "tie_word_embeddings": fields.flag("tied_embeddings"),
        "is_causal": fields.flag("causal", True),
        "rope_parameters": _rope(fields),
        **_windows(fields, layers),
    }
    if fields.given("moe"):
        experts = fields.section("moe")
        found["model_type"] = "mixtral"
        found["num_local_experts"] = experts.size("num_experts")
        found["num_experts_per_tok"] = experts.size("num_experts_per_tok")
    if fields.given("kv_lora_rank"):
        fields.unsupported("latent attention is supported only in transformers' layout.")
    problems.raise_if_any()
    fields.known("vision_encoder", "multimodal", "qk_rope_head_dim", "qk_nope_head_dim")
    return dict(fields.unread()) | found  # The unread keys are refused with the family's.


def _rope(fields: Fields) -> dict[str, Any]:
    # Only the first two models name no theta: Mistral 7B, which has a window, and Mixtral.
    theta = fields.number("rope_theta", 1e6 if fields.given("moe") else 1e4)
    rope: dict[str, Any] = {"rope_type": "default", "rope_theta": theta}
    original = "original_max_position_embeddings"
    if fields.given("yarn"):
        yarn = fields.section("yarn")
        rope |= {
            "rope_type": "yarn",
            "factor": yarn.number("factor"),
            original: yarn.size(original, most=MOST_POSITIONS),
            "beta_fast": yarn.number("beta", 32),
            "beta_slow": yarn.number("alpha", 1),
            "attention_factor": None if yarn.flag("apply_scale", True) else 1.0,
        }
    if fields.given("llama_4_scaling"):
        growth = fields.section("llama_4_scaling")
        span = growth.size(original, most=MOST_POSITIONS)
        fields.require(rope.setdefault(original, span) == span, f"it gives {original} two values")
        rope["llama_4_scaling_beta"] = growth.number("beta", zero=True)
    return rope


def _windows(fields: Fields, layers: int) -> dict[str, Any]:
    """One size, or a list that repeats over the layers, in which null is full attention."""
    key = fields.spelled("_sliding_window", "sliding_window")
    pattern = fields.get(key)
    if not isinstance(pattern, list):
        return {"sliding_window": pattern}
    sizes = [size for size in pattern if size is not None]
    if not sizes or any(size != sizes[0] for size in sizes):
        fields.refuse(key, "a size, or a list of null and one size")
        return {}
    slides = [pattern[layer % len(pattern)] is not None for layer in range(layers)]
    kinds = ["sliding_attention" if each else "full_attention" for each in slides]
    return {"sliding_window": sizes[0], "layer_types": kinds}


def tensors(checkpoint: Checkpoint, found: Tensors) -> Tensors:
    head_dim = config(checkpoint)["head_dim"]
    return {
        _renamed(name): _paired(name, tensor, head_dim)
        for name, tensor in found.items()
        if not in_towers(FAMILY, name)
    }


def with_adapter(checkpoint: Checkpoint, found: Tensors, adapter: Checkpoint) -> dict[str, Tensor]:
    """Merge an adapter that was trained in transformers' layout, and keep Mistral's."""
    values = config(checkpoint)
    if any(re.search(r"\.(attention|feed_forward)\.w", name) for name in adapter.tensors):
        return merge(found, values, adapter)  # It was trained in Mistral's.
    head_dim, own = values["head_dim"], {_renamed(name): name for name in found}
    theirs = {new: _paired(name, found[name], head_dim) for new, name in own.items()}
    own.setdefault("lm_head.weight", "output.weight")  # which an adapter may untie
    merged = dict(found)
    for new, tensor in merge(theirs, values, adapter).items():
        if tensor is not theirs.get(new):
            name = own.get(new, new)
            if name in found and tensor.shape != found[name].shape:
                raise WeightmillError(
                    f"{adapter.label} resizes the vocabulary, which {PARAMS} fixes. Use the model "
                    "in transformers' layout as the source."
                )
            merged[name] = replace(_paired(name, tensor, head_dim, back=True), name=name)
    return merged


def _renamed(name: str) -> str:
    for pattern, replacement in RENAMES:
        name = re.sub(pattern, replacement, name)
    return name


def _paired(name: str, tensor: Tensor, head_dim: int, *, back: bool = False) -> Tensor:
    """Mistral's rotary pairs are neighbours, and transformers' lie half a head apart."""
    is_rotated = name.endswith((".wq.weight", ".wk.weight")) and len(tensor.shape) == 2
    if not (is_rotated and tensor.rows % head_dim == head_dim % 2 == 0):
        return tensor
    pairs = (2, head_dim // 2) if back else (head_dim // 2, 2)
    return take(tensor, permutation((tensor.rows // head_dim, *pairs), (0, 2, 1)))


FAMILY = Layout("Mistral model in its own layout", config, tensors, with_adapter, VISION)
