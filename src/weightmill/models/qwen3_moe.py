"""Qwen3-MoE: Qwen3's attention and Qwen2-MoE's routed experts, with no shared one."""

from dataclasses import replace

from weightmill.models import llama, qwen2, qwen2_moe, qwen3
from weightmill.models.decoder.model import DecoderConfig
from weightmill.models.gguf.names import Architecture
from weightmill.models.reading.family import Family
from weightmill.models.reading.fields import Fields

DEFAULTS = {
    **qwen2_moe.DEFAULTS,
    "intermediate_size": 6144,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
}


def read_config(fields: Fields) -> DecoderConfig:
    config = llama.read_base(fields)
    # transformers 5 saves num_experts under Mixtral's name for it.
    count = fields.spelled("num_local_experts", "num_experts")
    return replace(
        config,
        qk_norm=True,
        biases=llama.attention_biases(fields),
        sliding_windows=(qwen2.sliding_window(fields),) * config.n_layer,
        experts=qwen2_moe.read_experts(fields, config.n_layer, count, d_shared=0),
    )


ARCHITECTURE = Architecture("qwen3moe", own_expert_width=True)
FAMILY = Family(
    "Qwen3-MoE",
    read_config,
    DEFAULTS,
    {**qwen3.NAMES, **qwen2_moe.ROUTED},
    architecture=ARCHITECTURE,
)
