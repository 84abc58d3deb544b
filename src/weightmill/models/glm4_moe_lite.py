"""GLM-4.7-Flash: DeepSeek-V3, with its dense layers listed one by one."""

from dataclasses import replace

from weightmill.models import deepseek_v3
from weightmill.models.reading.fields import Fields

DEFAULTS = {
    **deepseek_v3.DEFAULTS,
    **{"vocab_size": 154880, "hidden_size": 2048, "intermediate_size": 10240, "rms_norm_eps": 1e-5},
    **{"num_hidden_layers": 47, "num_attention_heads": 20, "max_position_embeddings": 202752},
    **{"q_lora_rank": 768, "qk_nope_head_dim": 192, "v_head_dim": 256},
    **{"n_routed_experts": 64, "moe_intermediate_size": 1536, "num_experts_per_tok": 4},
    **{"n_group": 1, "topk_group": 1, "routed_scaling_factor": 1.8},
}
KINDS = ("dense", "sparse")


def read_config(fields: Fields) -> deepseek_v3.Config:
    config = deepseek_v3.read_config(fields)
    usual = [KINDS[layer > 0] for layer in range(config.n_layer)]
    mask = [kind == "sparse" for kind in fields.choices("mlp_layer_types", KINDS, usual)]
    if mask != sorted(mask):
        fields.unsupported("llama.cpp needs the dense layers of mlp_layer_types to come first.")
    routing = replace(config.routing, mask=tuple(mask))
    return replace(config, routing=routing, experts=routing)


FAMILY = replace(
    deepseek_v3.FAMILY, title="GLM-4 MoE Lite", read_config=read_config, defaults=DEFAULTS
)
