"""Qwen3-Next: gated delta layers and gated attention, with experts in every layer."""

from dataclasses import replace

import numpy as np

from weightmill.models import qwen2_moe
from weightmill.models.gguf import delta_net
from weightmill.models.gguf.delta_net import Config
from weightmill.models.gguf.draft import Draft
from weightmill.models.reading.family import Family
from weightmill.models.reading.fields import Fields
from weightmill.tensors.recipes.arithmetic import add_one
from weightmill.tensors.recipes.views import take

EXPERTS = {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512}
DEFAULTS = {
    **delta_net.DEFAULTS,
    **EXPERTS,
    **{"vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 5632},
    **{"num_hidden_layers": 48, "num_key_value_heads": 2, "decoder_sparse_step": 1},
    **{"num_experts": 512, "num_experts_per_tok": 10, "norm_topk_prob": True},
}


def read_config(fields: Fields) -> Config:
    config, d_shared = delta_net.read_config(fields), fields.size("shared_expert_intermediate_size")
    experts = qwen2_moe.read_experts(fields, config.n_layer, "num_experts", d_shared)
    return replace(config, experts=experts)


def place(config: Config, file: Draft) -> None:
    d, experts = config.d_model, config.experts
    if experts is None or not all(experts.mask):
        file.refuse("dense layers (mlp_only_layers or decoder_sparse_step)")
    if not experts.renormalise and experts.top_k < experts.count:
        file.refuse("norm_topk_prob=false (it always scales the chosen experts to sum to 1)")
    delta_net.add_config(file, config)
    delta_net.place_stack(file, config, _place_linear_attention)
    file.copy("output_norm", "norm", d, step=add_one)


def _place_linear_attention(block: Draft, config: Config) -> None:
    # For each key head in turn, the checkpoint has its query, its key, its values and their gates.
    d, shared = config.d_model, config.value_heads // config.key_heads
    heads = np.arange(config.key_heads * (2 + 2 * shared)).reshape(config.key_heads, -1)
    *mixed, gates = (kind.reshape(-1) for kind in np.split(heads, [1, 2, 2 + shared], axis=1))
    fused = block.take("in_proj_qkvz.weight", heads.size * config.d_state, d)
    block.put("attn_qkv", take(fused, config.channels(np.concatenate(mixed))))
    block.put("attn_gate", take(fused, config.channels(gates)))
    block.copy("ssm_ba", "in_proj_ba", 2 * config.value_heads, d)
    delta_net.place_recurrence(block, config, np.arange(config.value_heads))


FAMILY = Family("Qwen3-Next", read_config, DEFAULTS, architecture="qwen3next", place=place)
