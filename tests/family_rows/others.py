"""Decoders that differ from Llama in a few places."""

from dataclasses import replace

from safetensors.numpy import load_file, save_file

from family_rows import SIZES, Row, saved_model
from family_rows.dense import FULL, GELU, SLIDING, variant

THETA = {**SIZES, "rope_theta": 500.0}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0}
LLAMA3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
ALPHA = {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 1.0, "alpha": 20.0}


def in_float32(row, folder):
    """xIELU's weights start as BF16 whatever the model's type. Each layer gets its own beta."""
    from safetensors.torch import load_file, save_file

    shard = saved_model(row, folder) / "model.safetensors"
    tensors = {name: tensor.float() for name, tensor in load_file(shard).items()}
    tensors["model.layers.1.mlp.act_fn.beta"] += 0.25
    save_file(tensors, shard, {"format": "pt"})
    return folder


def without_choice_bias(row, folder):
    shard = saved_model(row, folder) / "model.safetensors"
    tensors = {name: t * ("correction_bias" not in name) for name, t in load_file(shard).items()}
    save_file(tensors, shard, {"format": "pt"})
    return folder


ROWS = {
    "glm4": Row("glm4", {**THETA, "head_dim": 32}, mlx="converted"),
    "olmoe": Row(
        "olmoe",
        {**THETA, "num_key_value_heads": 4, "num_experts": 4, "num_experts_per_tok": 2},
        shows=({"norm_topk_prob": True},),
        mlx="converted",
    ),
    "cohere2": Row(
        "cohere2",
        {**THETA, "sliding_window": 16, "layer_types": [SLIDING, FULL], "logit_scale": 0.5},
        shows=({"sliding_window": 200}, {"logit_scale": 1.0}, {"layer_types": [SLIDING] * 2}),
        mlx="converted",
    ),
    "seed_oss": Row("seed_oss", {**THETA, "head_dim": 128}, mlx="converted"),
    "exaone4": Row(
        "exaone4",
        {**SIZES, "sliding_window": None, "layer_types": [FULL] * 2, "rope_parameters": LLAMA3},
        mlx="converted",
    ),
    "exaone4 with windows": Row(
        "exaone4",
        {
            **THETA,
            "hidden_size": 64,
            "intermediate_size": 64,
            "num_hidden_layers": 64,
            "sliding_window": 16,
        },
        shows=({"sliding_window": 200},),
        variant=True,
        mlx="run",
    ),
    "ernie4_5_moe": Row(
        "ernie4_5_moe",
        {**THETA, "moe_num_experts": 4, "moe_k": 2, "moe_intermediate_size": 256},
        shows=({"moe_k": 1},),
    ),
    "hunyuan_v1_dense": Row(
        "hunyuan_v1_dense",
        {**SIZES, "head_dim": 32, "rope_parameters": ALPHA},
        shows=({"rope_parameters": {**ALPHA, "alpha": 1.0}},),
        mlx="converted",
    ),
    "apertus": Row("apertus", {**SIZES, "rope_parameters": LLAMA3}, make=in_float32, mlx="run"),
    "starcoder2": Row("starcoder2", THETA, tolerance=GELU, mlx="converted", mlx_tolerance=5e-3),
    "phi": Row("phi", {**THETA, "partial_rotary_factor": 0.25}, tolerance=GELU, mlx="converted"),
}
ROWS["cohere2 with an idle window"] = replace(
    variant(ROWS["cohere2"], sliding_window=4096), mlx="run"
)
ROWS["ernie4_5_moe without a bias"] = replace(
    variant(ROWS["ernie4_5_moe"]),
    make=without_choice_bias,
    settings={"accept": "routing"},
    mlx="run",
)
