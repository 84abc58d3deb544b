"""Qwen2-MoE: Qwen2 with routed experts and a shared one, in some or all layers."""

from dataclasses import replace

from weightmill.models import llama, qwen2
from weightmill.models.decoder.model import DecoderConfig, Experts
from weightmill.models.gguf.names import Architecture
from weightmill.models.reading.family import Family, Names, expert_names
from weightmill.models.reading.fields import MOST_EXPERTS, MOST_LAYERS, Fields

DEFAULTS = {
    **qwen2.DEFAULTS,
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "qkv_bias": True,
    "decoder_sparse_step": 1,
    "moe_intermediate_size": 1408,
    "shared_expert_intermediate_size": 5632,
    "num_experts": 60,
    "num_experts_per_tok": 4,
}

ROUTED: Names = {
    "moe.router": "layers.{layer}.mlp.gate",
    **expert_names("layers.{layer}.mlp", "gate_proj", "up_proj", "down_proj"),
}

NAMES: Names = {
    **llama.NAMES,
    **ROUTED,
    "moe.shared.router": "layers.{layer}.mlp.shared_expert_gate",
    "moe.shared.wg": "layers.{layer}.mlp.shared_expert.gate_proj",
    "moe.shared.w1": "layers.{layer}.mlp.shared_expert.up_proj",
    "moe.shared.w2": "layers.{layer}.mlp.shared_expert.down_proj",
}


def read_experts(fields: Fields, n_layer: int, count_key: str, d_shared: int) -> Experts | None:
    count = fields.size(count_key, least=0, most=MOST_EXPERTS)
    step = fields.size("decoder_sparse_step")
    dense = fields.whole_numbers("mlp_only_layers", most=MOST_LAYERS)
    experts = Experts(
        count=count,
        top_k=fields.size("num_experts_per_tok", least=0, most=MOST_EXPERTS),
        d_expert=fields.size("moe_intermediate_size"),
        mask=tuple(layer not in dense and (layer + 1) % step == 0 for layer in range(n_layer)),
        renormalise=fields.flag("norm_topk_prob"),
        d_shared=d_shared,
    )
    return experts if count and any(experts.mask) else None


def read_config(fields: Fields) -> DecoderConfig:
    config, window = llama.read_base(fields), qwen2.sliding_window(fields)
    # Unlike Qwen2, this family has the window in every other layer below max_window_layers.
    limit = fields.size("max_window_layers", least=0)
    usual = [layer % 2 == 0 and layer < limit for layer in range(config.n_layer)]
    d_shared = fields.size("shared_expert_intermediate_size")
    return replace(
        config,
        biases=qwen2.QKV if fields.flag("qkv_bias") else (),
        sliding_windows=tuple(window * slides for slides in llama.sliding_layers(fields, usual)),
        experts=read_experts(fields, config.n_layer, "num_experts", d_shared),
    )


ARCHITECTURE = Architecture(
    "qwen2moe",
    frozenset(qwen2.QKV),
    renormalises=False,
    own_expert_width=True,
    any_head_size=False,
    head="always",
)
FAMILY = Family("Qwen2-MoE", read_config, DEFAULTS, NAMES, architecture=ARCHITECTURE)
