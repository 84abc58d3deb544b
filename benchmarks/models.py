"""The configurations and tensor shapes of the generated checkpoints."""

from typing import Any

from benchmarks.shards import Shapes

Config = dict[str, Any]
BLOCK = 128

DEEPSEEK_V3: Config = {
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    "torch_dtype": "bfloat16",
    "vocab_size": 129280,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "moe_intermediate_size": 2048,
    "num_hidden_layers": 61,
    "first_k_dense_replace": 3,
    "num_nextn_predict_layers": 1,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "num_attention_heads": 128,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "tie_word_embeddings": False,
    "quantization_config": {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": [BLOCK, BLOCK],
    },
}
# Overrides: a dense, a MoE and an MTP layer, with few experts and one embedding.
FEW_TENSORS: Config = {
    "num_hidden_layers": 2,
    "first_k_dense_replace": 1,
    "n_routed_experts": 16,
    "tie_word_embeddings": True,
}
TINY_TENSORS: Config = {
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 64,
    "moe_intermediate_size": 64,
    "num_attention_heads": 2,
    "q_lora_rank": 32,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 16,
    "v_head_dim": 16,
}

# 1 GB, and 10 GB with 113 layers.
LLAMA: Config = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "torch_dtype": "bfloat16",
    "vocab_size": 32000,
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_hidden_layers": 10,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 64,
    "hidden_act": "silu",
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "tie_word_embeddings": True,
}


def _ends(config: Config) -> tuple[Shapes, Shapes]:
    """What comes before the layers, and what comes after."""
    embedding = ("BF16", (config["vocab_size"], config["hidden_size"]))
    last: Shapes = {"model.norm.weight": ("BF16", (config["hidden_size"],))}
    if not config["tie_word_embeddings"]:
        last["lm_head.weight"] = embedding
    return {"model.embed_tokens.weight": embedding}, last


def _feed_forward(module: str, hidden: int, inner: int) -> dict[str, tuple[int, ...]]:
    return {
        f"{module}.gate_proj": (inner, hidden),
        f"{module}.up_proj": (inner, hidden),
        f"{module}.down_proj": (hidden, inner),
    }


def llama(config: Config) -> Shapes:
    hidden = config["hidden_size"]
    queries = config["num_attention_heads"] * config["head_dim"]
    keys = config["num_key_value_heads"] * config["head_dim"]
    modules = {
        "input_layernorm": (hidden,),
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, queries),
        "post_attention_layernorm": (hidden,),
        **_feed_forward("mlp", hidden, config["intermediate_size"]),
    }
    shapes, last = _ends(config)
    for layer in range(config["num_hidden_layers"]):
        for module, shape in modules.items():
            shapes[f"model.layers.{layer}.{module}.weight"] = ("BF16", shape)
    return shapes | last


def deepseek(config: Config) -> Shapes:
    shapes, last = _ends(config)
    for layer in range(config["num_hidden_layers"] + config["num_nextn_predict_layers"]):
        for name, entry in _deepseek_layer(config, layer).items():
            shapes[f"model.layers.{layer}.{name}"] = entry
    return shapes | last


def _deepseek_layer(config: Config, layer: int) -> Shapes:
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    q_rank, kv_rank = config["q_lora_rank"], config["kv_lora_rank"]
    plain, rotary = config["qk_nope_head_dim"], config["qk_rope_head_dim"]
    bf16: dict[str, tuple[int, ...]] = {
        "input_layernorm": (hidden,),
        "post_attention_layernorm": (hidden,),
        "self_attn.q_a_layernorm": (q_rank,),
        "self_attn.kv_a_layernorm": (kv_rank,),
    }
    fp8: dict[str, tuple[int, ...]] = {
        "self_attn.q_a_proj": (q_rank, hidden),
        "self_attn.q_b_proj": (heads * (plain + rotary), q_rank),
        "self_attn.kv_a_proj_with_mqa": (kv_rank + rotary, hidden),
        "self_attn.kv_b_proj": (heads * (plain + config["v_head_dim"]), kv_rank),
        "self_attn.o_proj": (hidden, heads * config["v_head_dim"]),
    }
    shapes: Shapes = {}
    if layer < config["first_k_dense_replace"]:
        fp8 |= _feed_forward("mlp", hidden, config["intermediate_size"])
    else:
        experts = config["n_routed_experts"]
        bf16["mlp.gate"] = (experts, hidden)
        shapes["mlp.gate.e_score_correction_bias"] = ("F32", (experts,))
        for module in ("shared_experts", *(f"experts.{expert}" for expert in range(experts))):
            fp8 |= _feed_forward(f"mlp.{module}", hidden, config["moe_intermediate_size"])
    if layer >= config["num_hidden_layers"]:
        bf16 |= dict.fromkeys(("enorm", "hnorm", "shared_head.norm"), (hidden,))
        bf16["eh_proj"] = (hidden, 2 * hidden)
    for module, shape in bf16.items():
        shapes[f"{module}.weight"] = ("BF16", shape)
    for module, shape in fp8.items():
        shapes[f"{module}.weight"] = ("F8_E4M3", shape)
        shapes[f"{module}.weight_scale_inv"] = ("F32", tuple(-(-side // BLOCK) for side in shape))
    return shapes
