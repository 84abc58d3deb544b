"""GLM-4.7-Flash: DeepSeek-V3, with its dense layers listed one by one."""

from dataclasses import replace

from weightmill.models import deepseek_v3
from weightmill.models.parts.experts import Routing, sigmoid_routing, with_listed_layers
from weightmill.models.reading.config import Config


def experts(c: Config) -> Routing:
    usual = tuple(layer > 0 for layer in range(c.n_layer))
    return with_listed_layers(c, replace(sigmoid_routing(c), mask=usual))


FAMILY = deepseek_v3.FAMILY.but(
    "GLM-4 MoE Lite",
    defaults={
        "vocab_size": 154880,
        "hidden_size": 2048,
        "intermediate_size": 10240,
        "rms_norm_eps": 1e-5,
        "num_hidden_layers": 47,
        "num_attention_heads": 20,
        "max_position_embeddings": 202752,
        "q_lora_rank": 768,
        "qk_nope_head_dim": 192,
        "v_head_dim": 256,
        "n_routed_experts": 64,
        "moe_intermediate_size": 1536,
        "num_experts_per_tok": 4,
        "n_group": 1,
        "topk_group": 1,
        "routed_scaling_factor": 1.8,
    },
    config={"experts": experts},
    gguf=deepseek_v3.GRAPH,
    mlx=replace(
        deepseek_v3.PORT,
        config=deepseek_v3.listed_config,
        assumes={"rope_theta": 1e6, "first_k_dense_replace": 1},
    ),
)
