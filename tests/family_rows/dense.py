"""Dense language models."""

from dataclasses import replace

import numpy as np
from models import TOKENS, add_tokenizer, randomise

from family_rows import SIZES, Row, saved_model

GELU = 1e-2
FULL, SLIDING = "full_attention", "sliding_attention"
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}


def ropes(full, sliding):
    kind = {"rope_type": "default"}
    return {FULL: {**kind, **full}, SLIDING: {**kind, **sliding}}


def variant(row, **config):
    return replace(row, config={**row.config, **config}, variant=True, shows=())


def longrope(pairs, original):
    short, long = (np.linspace(1, last, pairs).tolist() for last in (3, 40))
    rope = {"rope_type": "longrope", "rope_theta": 100.0}
    return {
        "rope_parameters": {**rope, "short_factor": short, "long_factor": long},
        "original_max_position_embeddings": original,
        "max_position_embeddings": 1024,
    }


def with_layer_scalars(row, folder):
    """They are buffers, which start as ones."""
    from safetensors.numpy import load_file, save_file

    shard = saved_model(row, folder) / "model.safetensors"
    tensors = load_file(shard)
    for number, name in enumerate(name for name in tensors if name.endswith("layer_scalar")):
        tensors[name] = np.array([0.6 + number / 10], np.float32)
    save_file(tensors, shard, {"format": "pt"})
    return folder


def multimodal_gemma4(row, folder):
    import transformers

    text = {**row.config, "vocab_size": TOKENS, "bos_token_id": 0, "eos_token_id": 0}
    text["pad_token_id"] = 0
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 16}
    vision |= {"num_attention_heads": 2, "num_key_value_heads": 2, "position_embedding_size": 16}
    config = transformers.Gemma4Config(text_config=text, vision_config=vision)
    model = transformers.Gemma4ForConditionalGeneration(config)
    randomise(model, spread=row.spread)
    model.save_pretrained(folder)
    return add_tokenizer(folder)


NEOX = {**SIZES, "rotary_pct": 0.25, "rotary_emb_base": 100}
del NEOX["num_key_value_heads"]
GEMMA = {**SIZES, "head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 16}
GEMMA4 = {
    **SIZES,
    "num_hidden_layers": 4,
    "layer_types": [SLIDING, FULL] * 2,
    "sliding_window": 16,
    "head_dim": 32,
    "global_head_dim": 64,
    "vocab_size_per_layer_input": TOKENS,
    "hidden_size_per_layer_input": 64,
    "final_logit_softcapping": 3.0,
}
WIDER = {"sliding_window": 17}

gpt_neox = Row("gpt_neox", NEOX, tolerance=GELU, shows=({"use_parallel_residual": False},))
gemma2 = Row(
    "gemma2",
    {**GEMMA, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    tolerance=GELU,
    shows=(WIDER, {"attn_logit_softcapping": 50.0}, {"final_logit_softcapping": 30.0}),
)
gemma3 = Row(
    "gemma3_text",
    {
        **GEMMA,
        "num_hidden_layers": 3,
        "layer_types": [SLIDING, SLIDING, FULL],
        "rope_parameters": ropes(
            {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e4}, {"rope_theta": 100.0}
        ),
    },
    tolerance=GELU,
    shows=(WIDER, {"rope_parameters": ropes({"rope_theta": 1e4}, {"rope_theta": 100.0})}),
)
gemma4 = Row(
    "gemma4_text",
    {**GEMMA4, "num_kv_shared_layers": 2, "use_double_wide_mlp": True},
    tolerance=3 * GELU,
    shows=(WIDER,),
    make=with_layer_scalars,
)
phi3 = Row("phi3", {**SIZES, **longrope(32, 512)})
olmo3 = Row(
    "olmo3",
    {
        **SIZES,
        "num_hidden_layers": 4,
        "sliding_window": 16,
        "rope_parameters": ropes({**YARN, "rope_theta": 500.0}, {"rope_theta": 500.0}),
    },
    shows=(WIDER, {"rope_parameters": ropes({"rope_theta": 500.0}, {"rope_theta": 500.0})}),
)

ROWS = {
    "gpt_neox": gpt_neox,
    "gpt_neox in sequence, tied": variant(
        gpt_neox, use_parallel_residual=False, tie_word_embeddings=True, rotary_pct=1.0
    ),
    "gemma": Row("gemma", {**SIZES, "head_dim": 32}, tolerance=GELU),
    "gemma2": gemma2,
    "gemma2 with a scale of its own": variant(gemma2, query_pre_attn_scalar=100),
    "gemma3_text with a scale of its own": variant(gemma3, query_pre_attn_scalar=100),
    "gemma2 within its window": variant(gemma2, sliding_window=256),
    "gemma2 with the 27B's scale": variant(
        replace(gemma2, tolerance=3 * GELU),
        num_hidden_layers=46,
        hidden_size=32,
        intermediate_size=32,
        query_pre_attn_scalar=8,
    ),
    "gemma3_text": gemma3,
    "gemma3_text untied, capped": variant(
        gemma3, tie_word_embeddings=False, final_logit_softcapping=3.0
    ),
    "gemma3_text with no window": variant(gemma3, layer_types=[FULL] * 3),
    "gemma3_text all within windows": variant(
        gemma3, layer_types=[SLIDING] * 3, sliding_window=256
    ),
    "gemma4_text": gemma4,
    "gemma4_text with experts": replace(
        gemma4,
        config={
            **GEMMA4,
            "num_hidden_layers": 2,
            "layer_types": [SLIDING, FULL],
            "hidden_size_per_layer_input": 0,
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
            "enable_moe_block": True,
            "num_experts": 4,
            "top_k_experts": 2,
            "moe_intermediate_size": 64,
        },
        shows=({"top_k_experts": 3},),
    ),
    "gemma4": replace(variant(gemma4), model_type="gemma4", make=multimodal_gemma4),
    "phi3": phi3,
    "phi3 beyond its first context": replace(
        variant(phi3, **longrope(32, 32)), settings={"context_length": 1024}
    ),
    "phi3 as Phi-4-mini": variant(
        phi3, **longrope(24, 512), partial_rotary_factor=0.75, tie_word_embeddings=True
    ),
    "olmo2": Row("olmo2", SIZES),
    "olmo3": olmo3,
    "olmo3 tied": variant(olmo3, tie_word_embeddings=True),
    "smollm3": Row(
        "smollm3",
        {**SIZES, "num_hidden_layers": 4, "rope_theta": 500.0},
        shows=({"no_rope_layers": [1] * 4},),
    ),
}
