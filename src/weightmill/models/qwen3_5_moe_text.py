"""Qwen3.5-MoE's text model: Qwen3.5 with Qwen3-Next's experts."""

from dataclasses import replace

from weightmill.models import qwen3_5_text, qwen3_next
from weightmill.models.parts.experts import read_experts
from weightmill.models.reading.config import size

FAMILY = qwen3_5_text.FAMILY.but(
    "Qwen3.5-MoE",
    defaults={
        **qwen3_next.EXPERTS,
        "hidden_size": 2048,
        "num_hidden_layers": 40,
        "num_key_value_heads": 2,
        "num_experts": 256,
        "num_experts_per_tok": 8,
    },
    config={
        "d_ff": size("moe_intermediate_size"),
        "experts": lambda c: read_experts(c, c.d_ff, d_shared=c.shared_expert_intermediate_size),
    },
    gguf=replace(qwen3_5_text.GRAPH, name="qwen35moe"),
    mlx=replace(
        qwen3_5_text.PORT,
        model_type="qwen3_5_moe",
        unread=("partial_rotary_factor", "intermediate_size"),
    ),
)
