"""Kimi K2.5 and later: Kimi K2 beside a vision tower."""

from weightmill.models.reading.wrapper import Nested

FAMILY = Nested(
    "Kimi K2.5 model",
    "deepseek_v3",
    towers=("vision_tower", "mm_projector"),
    tied=True,
    harmless=(
        *("projection_hidden_size", "projection_layer_norm_eps"),
        *("ignore_index", "use_unified_vision_chunk", "video_placeholder"),
    ),
    # transformers saves the tower's layers as blocks, and so the text model's too.
    renames=(("language_model.model.blocks.", "language_model.model.layers."),),
    mlx=("deepseek_v3", "kimi_k2"),
)
