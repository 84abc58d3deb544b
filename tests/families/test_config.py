"""Reading config.json: what an absent field means, and what is refused."""

import random
from pathlib import Path

import pytest
from models import CONFIGS, FAMILIES, NATIVE

from weightmill.errors import WeightmillError
from weightmill.models.reading.registry import read_config
from weightmill.sources.checkpoints.checkpoint import Checkpoint


def read(config):
    return read_config(Checkpoint("my-model", Path("my-model"), config, {}, {}, {}, ())).entries()


def config_of(family, **changes):
    return {"model_type": family, "vocab_size": 320, **CONFIGS[family], **changes}


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("llama", {"model_type": "opt"}, '"opt", which is not a supported .* qwen3_moe'),
        ("llama", {"model_type": None}, "has no model_type"),
        ("llama", {"hidden_size": "64"}, 'hidden_size is "64". It must be a whole number'),
        ("llama", {"num_hidden_layers": 10**9}, "num_hidden_layers .* from 1 to 4096"),
        ("llama", {"num_key_value_heads": 3}, "4 attention heads cannot share 3"),
        ("llama", {"head_dim": 7}, "even head size, not 7"),
        ("llama", {"hidden_act": "mish"}, 'hidden_act is "mish". It must be one of silu'),
        ("llama", {"rms_norm_eps": -1}, "rms_norm_eps is -1"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor is not supported"),
        ("llama", {"rope_scaling": {"type": "ntk", "factor": 2}}, '"ntk" rotary scaling'),
        ("llama", {"rope_scaling": {"factor": 2}}, "because a factor is given"),
        ("llama", {"rope_scaling": {"type": "linear"}}, "factor is missing"),
        ("qwen2", {"rope_parameters": {"full_attention": {}}}, "differs by layer type"),
        ("qwen2", {"layer_types": ["linear_attention"] * 2}, "layer_types is"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "inverse_layer_idx is true"),
        ("gpt2", {"n_head": 5}, "64 does not divide among 5 heads"),
        ("mixtral", {"num_experts_per_tok": 5}, "cannot use 5 of 4 experts"),
        ("mixtral", {"num_local_experts": 9000, "num_hidden_layers": 99}, "over the limit"),
        (NATIVE, {"moe_mask": [1]}, "moe_mask .* a list of 2 whole numbers"),
    ],
)
def test_refusal(family, changes, message):
    with pytest.raises(WeightmillError, match=f"my-model.*{message}"):
        read(config_of(family, **changes))


def test_bad_fields_are_reported_together():
    with pytest.raises(WeightmillError, match=r"(?s)2 problems.*hidden_size.*hidden_act"):
        read(config_of("llama", hidden_size=0, hidden_act=3))


@pytest.mark.parametrize("family", FAMILIES)
def test_any_value_in_any_field_is_read_or_refused(family):
    values = [None, True, 0, -1, 3, 1.5, 1e300, float("nan"), 10**400, "", "yarn", [], [[1]], {}]
    rope_keys = ["factor", "original_max_position_embeddings", "beta_fast", "mscale", "rope_theta"]
    keys = [*config_of(family), "layer_types", "sliding_window", "head_dim", "mlp_only_layers"]
    rng, refused = random.Random(0), 0
    for _ in range(400):
        config = config_of(family)
        config["rope_scaling"] = {"type": rng.choice(["yarn", "llama3"]), "factor": 2}
        holder, choices = rng.choice([(config, keys), (config["rope_scaling"], rope_keys)])
        holder.update({key: rng.choice(values) for key in rng.sample(choices, rng.randint(1, 2))})
        try:
            read(config)
        except WeightmillError:
            refused += 1
    assert 0 < refused < 400
