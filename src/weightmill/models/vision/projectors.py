"""The projectors, by the model_type of the whole model."""

from dataclasses import replace

from weightmill.models.vision import gemma4, pixtral, qwen, siglip

PROJECTORS = {
    "gemma3": siglip.GEMMA3,
    "gemma4": gemma4.GEMMA4,
    "gemma4_unified": gemma4.UNIFIED,
    "idefics3": siglip.SMOLVLM,
    "mistral3": pixtral.MISTRAL3,
    "qwen2_5_vl": qwen.QWEN2_5,
    "qwen3_5": qwen.QWEN3_5,
    "qwen3_5_moe": replace(qwen.QWEN3_5, width=2048),
    "qwen3_vl": qwen.QWEN3,
    "qwen3_vl_moe": replace(qwen.QWEN3, width=2048),
    "qwen4_exp": replace(qwen.QWEN3_5, title="Qwen4-Exp", width=2048),
    "smolvlm": siglip.SMOLVLM,
}
