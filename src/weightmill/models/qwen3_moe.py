"""Qwen3-MoE: Qwen3's attention and Qwen2-MoE's routed experts, with no shared one."""

from weightmill.models import qwen2_moe, qwen3
from weightmill.models.reading.family import Graph, Port

PORT = Port(
    eight_bits=qwen2_moe.ROUTERS,
    scalings=(),
    biases=(False,),
    config=lambda c: {"head_dim": c.head_dim},
    needs={"mlp_only_layers": [], "norm_topk_prob": False},
    unread=("sliding_window", "shared_expert_intermediate_size"),
)
FAMILY = qwen2_moe.FAMILY.but(
    "Qwen3-MoE",
    defaults={
        "intermediate_size": 6144,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
    },
    config={
        **qwen3.NORMED,
        "sliding_windows": lambda c: (c.window,) * c.n_layer,
        "shared_expert_intermediate_size": 0,
    },
    gguf=Graph("qwen3moe"),
    mlx=PORT,
    view=True,
)
