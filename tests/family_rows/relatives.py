"""Close relatives of older families, and EmbeddingGemma."""

import json
from dataclasses import replace

import numpy as np
from encoder_models import add_modules, change_json
from models import END
from safetensors.numpy import load_file, save_file

from family_rows import SIZES, Row, dense, encoders, saved_model
from weightmill.runtime import llama_cpp

UNIFIED = {
    **{key: value for key, value in dense.GEMMA4.items() if "per_layer" not in key},
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
SECTIONS = {"rope_type": "default", "rope_theta": 1e3, "mrope_section": [12, 10, 10]}
QWEN2_TOWER = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
QWEN2_TOWER |= {"out_hidden_size": 256, "fullatt_block_indexes": [0]}
BOTH_WAYS = {**dense.gemma3.config, "use_bidirectional_attention": True, "sliding_window": 17}


def as_published(row, folder):
    """Qwen2.5-VL's config has the text model's keys outside, and calls its positions mrope."""
    path = encoders.multimodal(row, folder) / "config.json"
    config = json.loads(path.read_text())
    text = config.pop("text_config")
    rope = text.pop("rope_parameters")
    scaling = {"type": "mrope", "mrope_section": rope["mrope_section"]}
    path.write_text(json.dumps(text | config))
    change_json(path, rope_theta=rope["rope_theta"], rope_scaling=scaling)
    return folder


def experts_in_out(row, folder):
    """As Qwen3-VL-MoE is published."""
    shard = encoders.multimodal(row, folder) / "model.safetensors"
    tensors = load_file(shard)
    for name in [name for name in tensors if ".experts." in name]:
        tensors[name] = np.ascontiguousarray(tensors[name].swapaxes(1, 2))
    save_file(tensors, shard, {"format": "pt"})
    return folder


def with_dense_modules(row, folder):
    plain = {"bias": False, "activation_function": "torch.nn.modules.linear.Identity"}
    pooling = {"embedding_dimension": 256, "pooling_mode": "mean"}
    listed = json.loads(
        (add_modules(saved_model(row, folder), Pooling=pooling) / "modules.json").read_text()
    )
    for number, (rows, cols) in enumerate(((512, 256), (256, 512)), 2):
        module, kind = folder / f"{number}_Dense", "sentence_transformers.models.Dense"
        module.mkdir()
        (module / "config.json").write_text(
            json.dumps({"in_features": cols, "out_features": rows, **plain})
        )
        weight = np.random.default_rng(number).normal(0, 0.06, (rows, cols)).astype(np.float32)
        save_file({"linear.weight": weight}, module / "model.safetensors")
        listed.append({"idx": number, "name": str(number), "path": module.name, "type": kind})
    (folder / "modules.json").write_text(json.dumps(listed))
    change_json(folder / "tokenizer_config.json", pad_token=END)
    return folder


def sentence_vectors(row, source, path, **changes):
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(str(source), device="cpu", config_kwargs=changes)
    return llama_cpp.embed(path, encoders.TEXTS), model.encode(encoders.TEXTS, batch_size=1)


# llama.cpp's graph for it reads no epsilon, and computes with 0.
qwen2_5_vl = encoders.nested(
    "qwen2_5_vl",
    {
        "text_config": {**SIZES, "rope_parameters": SECTIONS, "rms_norm_eps": 1e-9},
        "vision_config": QWEN2_TOWER,
    },
    mlx="converted",
)
qwen3_vl_moe = {**encoders.QWEN3, **EXPERTS, "rope_parameters": {**SECTIONS, "rope_theta": 5e6}}
alone = {
    "auto": "AutoModel",
    "make": encoders.last,
    "results": encoders.embeddings,
    "variant": True,
}
ROWS = {
    "ministral": Row(
        "ministral",
        {
            **SIZES,
            "head_dim": 32,
            "layer_types": [dense.FULL, dense.SLIDING],
            "sliding_window": 256,
        },
        mlx="converted",
    ),
    "gemma4_unified_text": replace(
        dense.gemma4, model_type="gemma4_unified_text", config=UNIFIED, mlx="converted"
    ),
    "gemma4_unified": encoders.nested(
        "gemma4_unified",
        {
            "text_config": {**UNIFIED, "pad_token_id": 0},
            "vision_config": {
                "mm_embed_dim": 32,
                "output_proj_dims": 32,
                "mm_posemb_size": 4,
                "patch_size": 2,
            },
        },
        tolerance=3 * dense.GELU,
        variant=True,
        mlx="converted",
    ),
    "qwen2_5_vl": qwen2_5_vl,
    "qwen2_5_vl as published": replace(qwen2_5_vl, make=as_published, variant=True, mlx="run"),
    "qwen2_5_vl_text": Row("qwen2_5_vl_text", qwen2_5_vl.config["text_config"], **alone),
    "qwen3_vl_moe": encoders.nested(
        "qwen3_vl_moe",
        {"text_config": qwen3_vl_moe, "vision_config": encoders.QWEN_TOWER},
        lora={
            "target_modules": ["q_proj"],
            "target_parameters": ["experts.gate_up_proj", "experts.down_proj"],
        },
        make=experts_in_out,
        mlx="converted",
    ),
    "qwen3_vl_moe as transformers 5 saves it": encoders.nested(
        "qwen3_vl_moe",
        {
            "text_config": qwen3_vl_moe,
            "vision_config": encoders.QWEN_TOWER,
            "tie_word_embeddings": True,
        },
        variant=True,
        mlx="run",
    ),
    "qwen3_vl_moe_text": Row("qwen3_vl_moe_text", qwen3_vl_moe, **alone),
    "embeddinggemma": Row(
        "gemma3_text",
        BOTH_WAYS,
        auto="AutoModel",
        tolerance=dense.GELU,
        shows=({"use_bidirectional_attention": False},),
        make=with_dense_modules,
        results=sentence_vectors,
    ),
}
