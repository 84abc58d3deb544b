"""The text model of Qwen3-VL-MoE: Qwen3-VL's positions, and Qwen3-MoE's experts."""

from dataclasses import replace

from weightmill.models import qwen2_moe, qwen3_moe, qwen3_vl_text
from weightmill.models.decoder.model import Experts
from weightmill.models.reading.config import Config
from weightmill.models.reading.family import Graph, Values


def experts(c: Config) -> Experts | None:
    """transformers scales their weights to sum to 1, whatever norm_topk_prob says."""
    found = qwen2_moe.experts(c)
    return found and replace(found, renormalise=True)


def mlx_config(c: Config) -> Values:
    return {"head_dim": c.head_dim, "norm_topk_prob": True, "tie_word_embeddings": False}


FAMILY = qwen3_vl_text.FAMILY.but(
    "Qwen3-VL-MoE",
    defaults={
        "hidden_size": 2048,
        "intermediate_size": 5632,
        "num_hidden_layers": 24,
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "head_dim": None,
        "decoder_sparse_step": 1,
        "moe_intermediate_size": 1408,
        "tie_word_embeddings": True,
        "num_experts": 60,
        "num_experts_per_tok": 4,
    },
    config={"experts": experts, "shared_expert_intermediate_size": 0},
    harmless=("sliding_window",),
    layer=qwen2_moe.layer,
    gguf=Graph(
        "qwen3vlmoe", qwen3_vl_text.fields, limits=lambda c: {"dense layers only": not c.experts}
    ),
    mlx=replace(
        qwen3_moe.PORT,
        head="always",
        known_as="qwen3_moe",
        config=mlx_config,
        unread=("deepstack_visual_indexes",),
    ),
)
