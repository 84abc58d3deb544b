"""GraniteMoE: Granite with Mixtral's routing, and experts saved fused."""

from dataclasses import replace

from weightmill.models import granite, llama, mixtral
from weightmill.models.decoder.anatomy import ATTENTION
from weightmill.models.decoder.model import DecoderConfig
from weightmill.models.reading.family import Family, Saved, either, expert_names
from weightmill.models.reading.fields import Fields

DEFAULTS = {**llama.DEFAULTS, "num_local_experts": 8, "num_experts_per_tok": 2}

BLOCK = "layers.{layer}.block_sparse_moe"
NAMES = either(
    llama.NAMES,
    {
        "moe.router": (f"{BLOCK}.router.layer", f"{BLOCK}.router"),
        "moe.exp.wg": Saved(f"{BLOCK}.input_linear", 0, 2, stacked=True),
        "moe.exp.w1": Saved(f"{BLOCK}.input_linear", 1, 2, stacked=True),
        "moe.exp.w2": Saved(f"{BLOCK}.output_linear", stacked=True),
    },
    expert_names(BLOCK, "gate_proj", "up_proj", "down_proj"),
)


def read_config(fields: Fields) -> DecoderConfig:
    config = granite.read_config(fields)
    # Its softmax over the top k logits is Mixtral's softmax over all of them, renormalised.
    experts = mixtral.read_experts(fields, config)
    biases = tuple(role for role in config.biases if role in ATTENTION)
    return replace(config, experts=experts, biases=biases)


ARCHITECTURE = replace(granite.ARCHITECTURE, name="granitemoe")
FAMILY = Family("GraniteMoE", read_config, DEFAULTS, NAMES, architecture=ARCHITECTURE)
