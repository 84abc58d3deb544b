"""Mixtures of experts, and hybrids of attention with recurrent layers."""

import json
from functools import partial

import numpy as np
from safetensors.numpy import load_file, save_file

from family_rows import SIZES, Row, saved_model


def with_state(row, folder):
    """Routing biases are buffers, which stay zero, and A_log near 1 would forget at once."""
    path, random = saved_model(row, folder) / "model.safetensors", np.random.default_rng(0)
    tensors = load_file(path)
    for name, values in sorted(tensors.items()):
        if name.endswith(("e_score_correction_bias", "expert_bias")):
            tensors[name] = random.normal(0, 0.2, values.shape).astype(np.float32)
        elif name.endswith("A_log"):
            tensors[name] = random.uniform(-4, 1, values.shape).astype(np.float32)
    save_file(tensors, path, {"format": "pt"})
    return folder


def without_scoring_func(row, folder):
    assert "scoring_func" not in json.loads((with_state(row, folder) / "config.json").read_text())
    return folder


def rope(kind="default", **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 1000.0, **parameters}}


def lora(*modules):
    return {"target_modules": list(modules)}


yarn = partial(rope, "yarn", factor=4.0, original_max_position_embeddings=64)
family = partial(Row, make=with_state)
variant = partial(Row, make=with_state, variant=True)

# A variant is not quantised, and so can be narrow.
NARROW = {"hidden_size": 64, "intermediate_size": 96}
ROUTED = {
    **SIZES,
    **{"num_hidden_layers": 3, "first_k_dense_replace": 1, "routed_scaling_factor": 1.7},
    **{"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64},
}
DEEPSEEK = {
    **ROUTED,
    **{"num_key_value_heads": 4, "q_lora_rank": 96, "kv_lora_rank": 64},
    **{"qk_nope_head_dim": 32, "qk_rope_head_dim": 16, "v_head_dim": 64},
}
GROUPS = {"n_group": 2, "topk_group": 1}
V2 = {**DEEPSEEK, "q_lora_rank": None, **yarn(mscale=0.707, mscale_all_dim=0.707)}
V3 = {**DEEPSEEK, **GROUPS, **yarn(mscale=1.0, mscale_all_dim=1.0)}
GLM = {**ROUTED, **GROUPS, "head_dim": 32, "attention_bias": True, "use_qk_norm": True}
GPT_OSS = {
    **SIZES,
    **{"head_dim": 64, "sliding_window": 16, "num_local_experts": 4, "num_experts_per_tok": 2},
    **yarn(),
}

DELTA = {
    **SIZES,
    **{"num_hidden_layers": 4, "full_attention_interval": 2, "head_dim": 64},
    **{"linear_key_head_dim": 32, "linear_value_head_dim": 32},
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 8},
}
QWEN_EXPERTS = {
    **{"num_experts": 4, "num_experts_per_tok": 2},
    **{"moe_intermediate_size": 64, "shared_expert_intermediate_size": 96},
}
QWEN_MOE = {key: value for key, value in DELTA.items() if key != "intermediate_size"} | QWEN_EXPERTS
VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
VISION |= {"out_hidden_size": 256, "num_position_embeddings": 16, "patch_size": 2}
DELTA_LORA = lora("q_proj", "out_proj", "in_proj_qkv", "in_proj_z", "in_proj_qkvz", "in_proj_a")


def nested(text):
    sections = rope(partial_rotary_factor=0.25, mrope_section=[3, 3, 2], mrope_interleaved=True)
    text = {**text, **sections, "vocab_size": 320, "eos_token_id": 0}
    return {"text_config": text, "vision_config": VISION}


GRANITE = {
    **SIZES,
    **{"attention_multiplier": 0.06, "embedding_multiplier": 3.0, "logits_scaling": 2.0},
    **{"residual_multiplier": 0.6, "shared_intermediate_size": 128, "num_local_experts": 4},
    **{"mamba_n_heads": 8, "mamba_n_groups": 2, "mamba_d_state": 16, "mamba_chunk_size": 32},
}
HYBRID = {**GRANITE, "num_hidden_layers": 3, "layer_types": ["mamba", "attention", "mamba"]}
ATTENDING = {**GRANITE, **NARROW, "layer_types": ["attention"] * 2}
NO_EXPERTS = {"num_local_experts": 0, "num_experts_per_tok": 0}
ROTATING = {"position_embedding_type": "rope"}
LFM2 = {**SIZES, "num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}
LFM2_MOE = {**LFM2, "num_dense_layers": 1, "num_experts": 4, "num_experts_per_tok": 2}
LFM2_MOE |= {"moe_intermediate_size": 64}

LATENT_LORA = lora("q_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj")
ROWS = {
    "deepseek_v2": family(
        "deepseek_v2", V2, lora=LATENT_LORA, shows=(yarn(), {"routed_scaling_factor": 1.0})
    ),
    "deepseek_v2 with linear scaling and idle groups": variant(
        "deepseek_v2",
        DEEPSEEK
        | NARROW
        | rope("linear", factor=2.0)
        | {"topk_method": "group_limited_greedy", "n_group": 4, "topk_group": 2},
    ),
    "deepseek_v3": Row(
        "deepseek_v3",
        V3,
        make=without_scoring_func,
        lora=LATENT_LORA,
        shows=({"topk_group": 2}, {"norm_topk_prob": False}, {"rope_interleave": False}, yarn()),
    ),
    "deepseek_v3 with unequal mscales and split pairs": variant(
        "deepseek_v3",
        V3 | NARROW | yarn(mscale=1.3, mscale_all_dim=0.6) | {"rope_interleave": False},
        spread=0.15,
    ),
    "deepseek_v3 without mscale": variant(
        "deepseek_v3",
        V3 | NARROW | yarn() | {"norm_topk_prob": False, "tie_word_embeddings": True},
        spread=0.15,
    ),
    "glm4_moe": family("glm4_moe", GLM, lora=lora("q_proj", "o_proj"), shows=({"topk_group": 2},)),
    "glm4_moe without norms, biases or dense layers": variant(
        "glm4_moe", ROUTED | NARROW | {"first_k_dense_replace": 0}
    ),
    "glm4_moe_lite": variant(
        "glm4_moe_lite", DEEPSEEK | NARROW | {"mlp_layer_types": ["dense", "dense", "sparse"]}
    ),
    "gpt_oss": family(
        "gpt_oss",
        GPT_OSS,
        lora=lora("q_proj") | {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]},
        shows=({"sliding_window": 17}, {"swiglu_limit": 2.0}, rope()),
    ),
    "gpt_oss without windows or biases": variant(
        "gpt_oss", GPT_OSS | NARROW | {"sliding_window": 256, "attention_bias": False}
    ),
    "qwen3_next": family(
        "qwen3_next", DELTA | QWEN_EXPERTS, lora=DELTA_LORA, shows=({"norm_topk_prob": False},)
    ),
    "qwen3_5_text": family(
        "qwen3_5_text", DELTA, lora=DELTA_LORA, shows=(rope(partial_rotary_factor=0.25),)
    ),
    "qwen3_5_text with uneven sections and YaRN": variant(
        "qwen3_5_text", DELTA | NARROW | yarn(partial_rotary_factor=0.25, mrope_section=[4, 2, 2])
    ),
    "qwen3_5_moe_text": family("qwen3_5_moe_text", QWEN_MOE, lora=DELTA_LORA),
    "qwen3_5": family(
        "qwen3_5", nested(DELTA), auto="AutoModelForImageTextToText", lora=DELTA_LORA
    ),
    "qwen3_5_moe": variant("qwen3_5_moe", nested(QWEN_MOE), auto="AutoModelForImageTextToText"),
    "granitemoehybrid": family(
        "granitemoehybrid",
        HYBRID,
        lora=lora("q_proj", "in_proj", "shared_mlp.input_linear"),
        shows=(ROTATING, {"residual_multiplier": 1.0}),
    ),
    "granitemoehybrid without experts, rotating": variant(
        "granitemoehybrid", HYBRID | NARROW | NO_EXPERTS | ROTATING | {"mamba_conv_bias": False}
    ),
    "granitemoehybrid without Mamba": variant(
        "granitemoehybrid", ATTENDING | {"attention_bias": True}, spread=0.15, shows=(ROTATING,)
    ),
    "granitemoehybrid without either": variant(
        "granitemoehybrid", ATTENDING | NO_EXPERTS | ROTATING, spread=0.15
    ),
    "lfm2": family("lfm2", LFM2, shows=(rope(),)),
    "lfm2_moe": family(
        "lfm2_moe", LFM2_MOE, lora=lora("in_proj", "q_proj"), shows=({"norm_topk_prob": False},)
    ),
}
