"""Small random models with each kind of tower, and with their image processors."""

import copy
import json

from models import add_tokenizer, randomise
from tokenizers import Tokenizer

TEXT = {
    **{"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 32},
    **{"num_attention_heads": 2, "num_key_value_heads": 2, "vocab_size": 324},
    **{"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": None},
}
IMAGES = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.4], "do_normalize": True}
SIZES = {"hidden_size": 64, "intermediate_size": 96, "patch_size": 4}
SIGLIP = {**SIZES, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 32}
QWEN = {**SIZES, "depth": 3, "num_heads": 2, "out_hidden_size": 64}
QWEN2_5 = {**QWEN, "patch_size": 14, "fullatt_block_indexes": [1]}
QWEN3 = {**QWEN, "num_position_embeddings": 64}
DEEP = {**QWEN3, "deepstack_visual_indexes": [0, 1]}
MROPE = {"rope_type": "default", "mrope_section": [6, 5, 5], "mrope_interleaved": True}
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 32}
HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    **{"linear_num_key_heads": 1, "linear_num_value_heads": 1},
    **{"linear_key_head_dim": 32, "linear_value_head_dim": 32},
}
GEMMA4_TEXT = {"global_head_dim": 32, "hidden_size_per_layer_input": 0}
GEMMA4 = {
    **{**SIZES, "num_hidden_layers": 2, "position_embedding_size": 96},
    **{"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 32},
}
SOUND = {
    **{"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2},
    **{"output_proj_dims": 96, "subsampling_conv_channels": [128, 4]},
}
UNIFIED = {"patch_size": 4, "mm_embed_dim": 96, "output_proj_dims": 96, "mm_posemb_size": 12}
# By name, which starts with the model_type: vision_config, more of text_config, and the rest.
STREAMS = {
    **{"shared_expert_intermediate_size": 32, "hc_lowrank": 8, "output_gate_type": "sigmoid"},
    **{"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 32},
    **{"indexer_budget": 512, "indexer_compress_ratio": 4},
}
MODELS = {
    "gemma3": (SIGLIP, {}, {"mm_tokens_per_image": 16}),
    "smolvlm": (SIGLIP, {}, {"scale_factor": 4}),
    "idefics3 square": ({**SIGLIP, "intermediate_size": 64}, {}, {}),
    "qwen2_5_vl": (QWEN2_5, {}, {}),
    "qwen2_5_vl square": (
        {**QWEN2_5, "intermediate_size": 64, "depth": 1, "fullatt_block_indexes": [0]},
        {},
        {},
    ),
    "qwen3_vl": (DEEP, {"rope_parameters": MROPE, "num_hidden_layers": 3}, {}),
    "qwen3_vl_moe": (DEEP, EXPERTS, {}),
    "qwen3_5": (QWEN3, HYBRID, {}),
    "qwen3_5_moe": (QWEN3, {**HYBRID, **EXPERTS, "shared_expert_intermediate_size": 32}, {}),
    "qwen4_exp": (QWEN3, {**HYBRID, **EXPERTS, **STREAMS}, {}),
    "mistral3": ({**SIGLIP, "image_size": 64, "hidden_act": "silu"}, {}, {}),
    "mistral3 biased": (
        {**SIGLIP, "image_size": 128},
        {},
        {"multimodal_projector_bias": True, "spatial_merge_size": 3},
    ),
    "gemma4": ({**GEMMA4, "standardize": True}, GEMMA4_TEXT, {}),
    "gemma4 clipped": (
        {**GEMMA4, "use_clipped_linears": True},
        GEMMA4_TEXT,
        {"audio_config": SOUND},
    ),
    "gemma4_unified": (UNIFIED, {"global_head_dim": 32}, {"audio_config": {}}),
}


def seeing_model(name, folder):
    import torch
    import transformers as tf

    model_type, (vision, text, rest) = name.split()[0], copy.deepcopy(MODELS[name])
    config = tf.AutoConfig.for_model(
        model_type, vision_config=vision, text_config=copy.deepcopy(TEXT | text), **rest
    )
    model = tf.AutoModelForImageTextToText.from_config(config)
    randomise(model, spread=0.1)
    for key, buffer in model.named_buffers():
        if "std_" in key:
            buffer.copy_(torch.linspace(0.5, 1.5, len(buffer)))
        elif key.endswith(("_min", "_max")) and "layers.0." in key:  # The others stay infinite.
            buffer.fill_({"in": -1.1, "ax": 0.9}[key[-2:]] * (1.3 if "input" in key else 1))
    model.save_pretrained(folder)
    add_tokenizer(folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(["\n\n", "<fake_token_around_image>", "<global-img>", "[IMG_BREAK]"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "preprocessor_config.json").write_text(json.dumps(IMAGES))
    return folder
