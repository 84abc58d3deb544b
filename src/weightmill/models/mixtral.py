"""Mixtral: Mistral with experts in every layer."""

from dataclasses import replace

from weightmill.models import llama, mistral
from weightmill.models.decoder.model import DecoderConfig, Experts
from weightmill.models.reading.family import Family, either, expert_names
from weightmill.models.reading.fields import MOST_EXPERTS, Fields

DEFAULTS = {
    **mistral.DEFAULTS,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
    "sliding_window": None,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
}

# Published checkpoints say block_sparse_moe, and the state dict of transformers 5 says mlp.
NAMES = either(
    llama.NAMES,
    {"moe.router": ("layers.{layer}.block_sparse_moe.gate", "layers.{layer}.mlp.gate")},
    expert_names("layers.{layer}.block_sparse_moe", "w1", "w3", "w2"),
    expert_names("layers.{layer}.mlp", "w1", "w3", "w2"),
    expert_names("layers.{layer}.mlp", "gate_proj", "up_proj", "down_proj"),
)


def read_experts(fields: Fields, config: DecoderConfig) -> Experts:
    count = fields.spelled("num_experts", "num_local_experts")
    return Experts(
        count=fields.size(count, most=MOST_EXPERTS),
        top_k=fields.size("num_experts_per_tok", most=MOST_EXPERTS),
        d_expert=config.d_ff,
        mask=(True,) * config.n_layer,
        renormalise=True,
    )


def read_config(fields: Fields) -> DecoderConfig:
    config = llama.read_base(fields)
    windows = (llama.sliding_window(fields),) * config.n_layer
    return replace(config, experts=read_experts(fields, config), sliding_windows=windows)


FAMILY = Family("Mixtral", read_config, DEFAULTS, NAMES, architecture=llama.ARCHITECTURE)
