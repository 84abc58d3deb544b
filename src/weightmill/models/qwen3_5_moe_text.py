"""Qwen3.5-MoE's text model: Qwen3.5 with Qwen3-Next's experts."""

from dataclasses import replace

from weightmill.models import mixtral, qwen3_5_text, qwen3_next
from weightmill.models.gguf.delta_net import Config
from weightmill.models.reading.fields import Fields

DEFAULTS = {
    **qwen3_5_text.DEFAULTS,
    **qwen3_next.EXPERTS,
    **{"hidden_size": 2048, "num_hidden_layers": 40, "num_key_value_heads": 2},
    **{"num_experts": 256, "num_experts_per_tok": 8},
}


def read_config(fields: Fields) -> Config:
    config = replace(qwen3_5_text.read_config(fields), d_ff=fields.size("moe_intermediate_size"))
    d_shared = fields.size("shared_expert_intermediate_size")
    return replace(config, experts=replace(mixtral.read_experts(fields, config), d_shared=d_shared))


FAMILY = replace(
    qwen3_5_text.FAMILY,
    title="Qwen3.5-MoE",
    read_config=read_config,
    defaults=DEFAULTS,
    architecture="qwen35moe",
)
