"""Qwen3-VL-MoE with its vision tower."""

from dataclasses import replace

from weightmill.models import qwen3_vl

FAMILY = replace(
    qwen3_vl.FAMILY,
    title="Qwen3-VL-MoE model",
    text_type="qwen3_vl_moe_text",
    mlx=("qwen3_vl_moe_text",),
)
