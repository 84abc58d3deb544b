"""Gemma 4 Unified, which embeds pictures and sound without towers of layers."""

from dataclasses import replace

from weightmill.models import gemma4

FAMILY = replace(
    gemma4.FAMILY,
    title="Gemma 4 Unified",
    text_type="gemma4_unified_text",
    towers=("vision_embedder", "embed_vision", "embed_audio"),
    mlx=("gemma4_unified_text",),
)
