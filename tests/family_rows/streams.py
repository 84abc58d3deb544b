"""Families with several residual streams, which only a current llama.cpp runs."""

import json
import shutil
from dataclasses import replace
from functools import partial

import numpy as np
from models import TEXT, reference_logits
from safetensors.numpy import load_file, save_file

from family_rows import SIZES, Row, hybrids, mixtures
from weightmill.runtime import llama_cpp

MULTIMODAL = "AutoModelForImageTextToText"


def with_tables(row, folder):
    """The table of each token's experts is a buffer, and starts as zeros."""
    path = mixtures.with_state(row, folder) / "model.safetensors"
    tensors, random = load_file(path), np.random.default_rng(0)
    for name, values in sorted(tensors.items()):
        if name.endswith("tid2eid"):
            ranks = random.random((len(values), row.config["n_routed_experts"])).argsort()
            tensors[name] = np.ascontiguousarray(ranks[:, : values.shape[1]])
        elif name.endswith(("gate.bias", "attn_sink")):
            tensors[name] = random.normal(0, 0.3, values.shape).astype(np.float32)
    save_file(tensors, path, {"format": "pt"})
    return folder


def long_logits(row, source, path, **changes):
    """Of more than twice 128 tokens, and for a variant over two of llama.cpp's batches."""
    # Shuffled, because a passage that is repeated gives the indexer equal scores.
    text = np.random.default_rng(0).choice(list(TEXT), 700 if row.variant else 400)
    ids, ours = llama_cpp.evaluate(path, "".join(text))
    assert len(ids) > (512 if row.variant else 300)
    twin = source.with_name("twin") if source.with_name("twin").exists() else source
    if (config := json.loads((twin / "config.json").read_text())).get("text_config") and changes:
        changes = {"text_config": config["text_config"] | changes}
    return ours, reference_logits(twin, ids, auto=row.auto, **changes)


def text_alone(row, folder):
    """transformers has a head only for the whole model."""
    whole = replace(row, model_type="glm5_next", config=glm(row.config))
    twin = with_tables(whole, folder.with_name("twin"))
    shard = shutil.copytree(twin, folder) / "model.safetensors"
    tensors = {n.replace("language_model.", ""): t for n, t in load_file(shard).items()}
    save_file({n: t for n, t in tensors.items() if "visual" not in n}, shard, {"format": "pt"})
    text = json.loads((twin / "config.json").read_text())["text_config"]
    (folder / "config.json").write_text(json.dumps(text))
    return folder


def glm(text):
    tower = mixtures.VISION | {"out_hidden_size": 32, "projection_intermediate_size": 32}
    return {"text_config": {**text, "vocab_size": 320, "eos_token_id": 0}, "vision_config": tower}


family = partial(Row, make=with_tables, results=long_logits, judges=("current",))
variant = partial(family, variant=True)

# With few heads, an indexer often scores two blocks 0, and the runtimes break such ties apart.
QWEN = {
    **mixtures.QWEN_MOE,
    **{"num_hidden_layers": 3, "output_gate_type": "sigmoid", "hc_count": 3, "hc_lowrank": 32},
    **{"indexer_n_heads": 16, "indexer_kv_heads": 1, "indexer_head_dim": 32},
    **{"indexer_budget": 64, "indexer_compress_ratio": 4},
    **{"ple_layer_ids": [3], "heads_per_ngram": 4, "ngram_vocab_size_base": 100},
    **{"split_ngram_parts": 4, "max_position_embeddings": 1024},
    **mixtures.rope(partial_rotary_factor=0.25, mrope_section=[3, 3, 2]),
}
FULL_STOP = 14  # of the tests' tokenizer
IRREGULAR_QWEN = {
    **QWEN,
    "hidden_size": 64,
    "layer_types": ["full_attention", "linear_attention", "linear_attention"],
    "eos_token_id": [FULL_STOP, 0],
    "ngram_size": 5,
    "tie_word_embeddings": True,
}
DEEPSEEK = {
    **hybrids.without(SIZES, "intermediate_size", "num_key_value_heads"),
    **{"num_hidden_layers": 3, "compress_ratios": [0, 4, 128], "num_hash_layers": 1},
    **{"head_dim": 96, "qk_rope_head_dim": 16, "q_lora_rank": 64, "sliding_window": 24},
    **{"o_groups": 2, "o_lora_rank": 32, "index_n_heads": 16, "index_head_dim": 64},
    **{"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64},
    **{"index_topk": 16, "swiglu_limit": 1.5, "max_position_embeddings": 1024},
    **{"rope_theta": 500.0, "compress_rope_theta": 2000.0, "num_nextn_predict_layers": 0},
    "rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256},
}
GLM = {
    **SIZES,
    **{"num_hidden_layers": 3, "num_key_value_heads": 4, "max_position_embeddings": 1024},
    "layer_types": ["linear_attention", "full_attention", "full_attention"],
    "indexer_types": ["full", "full", "shared"],
    "mlp_layer_types": ["dense", "sparse", "sparse"],
    **{"q_lora_rank": 64, "kv_lora_rank": 64, "qk_nope_head_dim": 32, "v_head_dim": 64},
    **{"index_n_heads": 16, "index_head_dim": 32, "index_topk": 64, "index_kpool": 4},
    **{"linear_num_heads": 4, "linear_head_dim": 32, "linear_lower_bound": -2.0},
    **{"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64},
    **{"swiglu_limit": 1.5, **mixtures.GROUPS},
}
EXPERTS = {"target_parameters": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]}

ROWS = {
    "qwen4_exp_text": family(
        "qwen4_exp_text",
        QWEN,
        shows=({"indexer_budget": 128}, {"eos_token_id": FULL_STOP}),
    ),
    "qwen4_exp_text with other layers, n-grams and ends": variant(
        "qwen4_exp_text", IRREGULAR_QWEN, shows=({"eos_token_id": [0, FULL_STOP]},)
    ),
    "qwen4_exp": variant(
        "qwen4_exp",
        mixtures.nested(QWEN | {"eos_token_id": 0}),
        auto=MULTIMODAL,
    ),
    "deepseek_v4": family(
        "deepseek_v4",
        DEEPSEEK,
        shows=({"index_topk": 32}, {"sliding_window": 25}, {"swiglu_limit": 10.0}),
        lora=mixtures.lora("q_a_proj", "q_b_proj", "kv_proj", "gate_proj", "weights_proj")
        | EXPERTS,
    ),
    "deepseek_v4 unscaled, tied, without a table": variant(
        "deepseek_v4",
        hybrids.without(DEEPSEEK, "rope_scaling")
        | {"hidden_size": 64, "compress_ratios": [128, 128, 4], "num_hash_layers": 0}
        | {"tie_word_embeddings": True, "hc_sinkhorn_iters": 2},
        shows=({"hc_sinkhorn_iters": 20},),
    ),
    "glm5_next": family(
        "glm5_next",
        glm(GLM),
        auto=MULTIMODAL,
        shows=({"index_topk": 128}, {"linear_lower_bound": -5.0}, {"swiglu_limit": 10.0}),
        lora=mixtures.lora("q_proj", "f_a_proj", "f_b_proj", "kv_b_proj", "wq_b") | EXPERTS,
    ),
    "glm5_next_text": variant(
        "glm5_next_text",
        GLM | {"hidden_size": 64, "linear_lower_bound": None, "norm_topk_prob": False},
        auto=MULTIMODAL,
        make=text_alone,
    ),
}
