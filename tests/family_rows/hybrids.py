"""Nemotron-H, Falcon-H1, Llama 4, Gemma 3n and Nomic BERT."""

import json
import shutil
from dataclasses import replace

from encoder_models import change_json
from models import TOKENS
from safetensors.numpy import load_file, save_file

from family_rows import SIZES, Row, dense, encoders, mixtures, saved_model


def without(config, *keys):
    return {key: value for key, value in config.items() if key not in keys}


def published(changes, make):
    """With the keys of its makers' config, whose own code may read any of them."""

    def save(row, folder):
        change_json(make(row, folder) / "config.json", **changes, auto_map={"AutoModel": "own.Own"})
        return folder

    return save


def with_quiet_mlps(row, folder):
    """Or 25 layers of random weights would amplify every rounding beyond the limit."""
    shard = saved_model(row, folder) / "model.safetensors"
    tensors = {n: t / 20 if "post_feedforward" in n else t for n, t in load_file(shard).items()}
    save_file(tensors, shard, {"format": "pt"})
    return folder


def nested_by_hand(row, folder):
    """transformers needs timm for Gemma 3n's vision tower."""
    twin = with_quiet_mlps(replace(row, model_type="gemma3n_text"), folder.with_name("twin"))
    shard = shutil.copytree(twin, folder) / "model.safetensors"
    tensors = {
        n.replace("model.", "model.language_model.", 1): t for n, t in load_file(shard).items()
    }
    tensors["model.embed_vision.embedding.weight"] = tensors["model.language_model.norm.weight"] + 1
    save_file(tensors, shard, {"format": "pt"})
    text = json.loads((twin / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({"model_type": "gemma3n", "text_config": text}))
    return folder


NEMOTRON = {
    **without(SIZES, "num_hidden_layers"),
    "head_dim": 32,
    "mamba_num_heads": 8,
    "mamba_head_dim": 32,
    "ssm_state_size": 16,
    "n_groups": 2,
    "chunk_size": 32,
    "hybrid_override_pattern": "M*-M",
}
NEMOTRON_MOE = {
    **NEMOTRON,
    "hybrid_override_pattern": "ME*E",
    "n_routed_experts": 8,
    "moe_intermediate_size": 64,
    "moe_shared_expert_intermediate_size": 96,
    "routed_scaling_factor": 2.5,
}
NANO = {
    "layers_block_type": None,
    "hybrid_override_pattern": "M*-M",
    "num_hidden_layers": 4,
    "attention_head_dim": 32,
    "mamba_state_dim": 16,
    "mamba_num_groups": 2,
    "rms_norm_eps": 1e-5,
    "time_step_rank": 256,
}
FALCON = {
    **SIZES,
    "head_dim": 32,
    "mamba_d_ssm": 256,
    "mamba_n_heads": 8,
    "mamba_d_state": 16,
    "mamba_chunk_size": 32,
    "mamba_norm_before_gate": False,
    "embedding_multiplier": 3.0,
    "lm_head_multiplier": 0.4,
    "key_multiplier": 0.6,
    "attention_in_multiplier": 1.3,
    "attention_out_multiplier": 0.8,
    "ssm_in_multiplier": 1.2,
    "ssm_out_multiplier": 0.7,
    "mlp_multipliers": [0.9, 0.5],
    "ssm_multipliers": [0.6, 0.7, 1.4, 1.1, 0.8],
}
SCOUT = {"low_freq_factor": 1.0, "high_freq_factor": 1.0, "original_max_position_embeddings": 64}
LLAMA4 = {
    **SIZES,
    "num_hidden_layers": 4,
    "head_dim": 64,
    "intermediate_size": 64,
    "intermediate_size_mlp": 256,
    "num_local_experts": 4,
    "interleave_moe_layer_step": 2,
    **mixtures.rope("llama3", factor=16.0, **SCOUT),
}
LLAMA4_TOWER = {"hidden_size": 32, "intermediate_size": 128, "num_hidden_layers": 1}
LLAMA4_TOWER |= {"num_attention_heads": 2, "image_size": 28, "vision_output_dim": 32}
LLAMA4_TOWER |= {"projector_input_dim": 32, "projector_output_dim": 32}
GEMMA3N = {
    **SIZES,
    "num_hidden_layers": 5,
    "intermediate_size": 1024,
    "head_dim": 32,
    "sliding_window": 16,
    "vocab_size_per_layer_input": TOKENS - 20,
    "num_kv_shared_layers": 0,
    "activation_sparsity_pattern": [0.95] * 5,
}
SHARING = {"hidden_size": 32, "num_hidden_layers": 25, "num_kv_shared_layers": 5}
NOMIC = {
    "n_embd": 256,
    "n_head": 4,
    "n_layer": 2,
    "n_inner": 256,
    "n_positions": 8192,
    "max_trained_positions": 256,
    "rotary_emb_base": 1000,
    "rotary_emb_fraction": 1.0,
    "activation_function": "swiglu",
    "prenorm": False,
    "fused_bias_fc": True,
}

nemotron = Row("nemotron_h", NEMOTRON, make=mixtures.with_state, mlx="converted")
falcon = Row(
    "falcon_h1", FALCON, make=mixtures.with_state, shows=({"key_multiplier": 1.0},), mlx="run"
)
llama4 = Row(
    "llama4_text",
    LLAMA4,
    lora={"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj"]},
    shows=({"use_qk_norm": False}, mixtures.rope()),
    mlx="run",
)
# llama.cpp cuts a sparse gate by the sample's deviation, and transformers by the population's.
gemma3n = Row("gemma3n_text", GEMMA3N, tolerance=3 * dense.GELU, shows=(dense.WIDER,), mlx="run")
nomic = encoders.embedding(
    "nomic_bert",
    encoders.ENCODER,
    make=encoders.mean,
    tolerance=1e-3,
    shows=(mixtures.rope(rope_theta=9.0),),
)
ROWS = {
    "nemotron_h": replace(nemotron, lora=mixtures.lora("q_proj", "in_proj", "up_proj")),
    "nemotron_h as published": replace(
        nemotron, make=published(NANO, mixtures.with_state), variant=True, mlx="run"
    ),
    "nemotron_h with experts": replace(
        nemotron,
        config=NEMOTRON_MOE,
        lora=mixtures.lora("q_proj")
        | {"target_parameters": ["experts.up_proj", "experts.down_proj"]},
        shows=({"norm_topk_prob": False},),
    ),
    "nemotron_h with latent experts in groups": dense.variant(
        nemotron, **NEMOTRON_MOE, moe_latent_size=64, n_group=2, topk_group=1
    ),
    "falcon_h1": replace(falcon, lora=mixtures.lora("k_proj", "in_proj", "gate_proj")),
    "falcon_h1 tied and normed": dense.variant(
        falcon, tie_word_embeddings=True, mamba_rms_norm=True
    ),
    "llama4_text": llama4,
    "llama4": encoders.nested(
        "llama4",
        {"text_config": LLAMA4, "vision_config": LLAMA4_TOWER},
        variant=True,
        mlx="converted",
    ),
    "gemma3n_text": gemma3n,
    "gemma3n": replace(
        dense.variant(gemma3n, **SHARING, activation_sparsity_pattern=None),
        model_type="gemma3n",
        make=nested_by_hand,
        results=encoders.twins_logits,
    ),
    "nomic_bert": nomic,
    "nomic_bert as published": replace(
        nomic, make=published(NOMIC, encoders.mean), variant=True, shows=()
    ),
}
