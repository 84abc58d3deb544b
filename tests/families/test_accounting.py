"""Every tensor of a checkpoint is used or knowingly ignored, however the checkpoint spells it."""

import functools
import json
import re

import pytest
import torch
from checkpoint_forms import edit_json, opened, weights_of, with_weights
from models import FAMILIES, NATIVE, tiny_model
from support import build, sha256

from weightmill.errors import WeightmillError
from weightmill.models.reading.registry import read_decoder

TWELVE_EXPERTS = {
    NATIVE: {"moe_n_experts": 12},
    "mixtral": {"num_local_experts": 12},
    "qwen2_moe": {"num_experts": 12},
    "qwen3_moe": {"num_experts": 12},
    "granitemoe": {"num_local_experts": 12},
}


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    @functools.cache
    def make(family, **config):
        folder = tmp_path_factory.mktemp(family)
        return tiny_model(family, folder, **TWELVE_EXPERTS.get(family, {}), **config)

    return make


@pytest.fixture
def digest(tmp_path):
    def of(source, state=None):
        if state is not None:
            state = {name: tensor.contiguous().clone() for name, tensor in state.items()}
            source = with_weights(source, tmp_path / "edited", state)
        return sha256(build(tmp_path, "model.pap", source=source, dtype="f32"))

    return of


def refusal(checkpoint, tensors):
    with pytest.raises(WeightmillError) as caught:
        read_decoder(checkpoint, tensors)
    return str(caught.value)


def stacked(state, into):
    """Separate experts along a first axis. `into` is the new name's end, given the old one's."""
    kept, stacks = {}, {}
    for name, tensor in state.items():
        if found := re.fullmatch(r"(.+)\.experts\.(\d+)\.(\w+)\.weight", name):
            stacks.setdefault(f"{found[1]}.{into(found[3])}", {})[int(found[2])] = tensor
        else:
            kept[name] = tensor
    assert stacks
    return kept | {name: torch.stack([s[e] for e in range(12)]) for name, s in stacks.items()}


@pytest.mark.parametrize("family", FAMILIES)
def test_the_model_has_every_saved_value_once(clean, family):
    checkpoint = opened(clean(family))
    model = read_decoder(checkpoint, checkpoint.tensors)
    ours = torch.cat([torch.tensor(tensor.load()).flatten() for tensor in model.tensors.values()])
    theirs = torch.cat([tensor.flatten() for tensor in weights_of(clean(family)).values()])
    assert torch.equal(ours.sort().values, theirs.sort().values)


@pytest.mark.parametrize("family", FAMILIES)
def test_any_missing_tensor_is_named(clean, family):
    checkpoint = opened(clean(family))
    for name in checkpoint.tensors:
        rest = {key: tensor for key, tensor in checkpoint.tensors.items() if key != name}
        assert f"lacks {name}." in refusal(checkpoint, rest)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_tensor_that_no_rule_accounts_for_is_named(clean, family):
    checkpoint = opened(clean(family))
    last = max(name for name in checkpoint.tensors if ".1." in name)
    for spare in ("score.weight", last.replace(".1.", ".2.", 1), f"{last}_v"):
        message = refusal(checkpoint, {**checkpoint.tensors, spare: checkpoint.tensors[last]})
        assert f"holds {spare}, which" in message


def test_a_bias_that_the_config_does_not_declare_is_named(clean, tmp_path):
    source = clean("llama", attention_bias=True)
    edited = with_weights(source, tmp_path / "edited", weights_of(source))
    edit_json(edited / "config.json", lambda config: config.update(attention_bias=False))
    checkpoint = opened(edited)
    assert "model.layers.0.self_attn.k_proj.bias" in refusal(checkpoint, checkpoint.tensors)


def test_all_faults_are_reported_together(clean, tmp_path):
    state = weights_of(clean("llama"))
    state["model.layers.0.mlp.up_proj.weight"] = torch.zeros(64, 96)
    state["model.layers.1.mlp.up_proj.weight"] = torch.zeros(96, 64, dtype=torch.int8)
    state["model.extra"] = state.pop("model.norm.weight")
    checkpoint = opened(with_weights(clean("llama"), tmp_path / "edited", state))
    message = refusal(checkpoint, checkpoint.tensors)
    assert (
        "0.mlp.up_proj.weight: the shape is [64, 96], and config.json implies [96, 64]" in message
    )
    assert "1.mlp.up_proj.weight: the type is I8" in message
    assert "lacks model.norm.weight" in message
    assert "holds model.extra" in message


@pytest.mark.parametrize(
    ("family", "buffers"),
    [
        ("llama", ["model.layers.1.self_attn.rotary_emb.inv_freq", "model.rotary_emb.inv_freq"]),
        ("gpt2", ["transformer.h.0.attn.bias", "transformer.h.0.attn.masked_bias"]),
    ],
)
def test_old_buffers_are_ignored(clean, digest, family, buffers):
    state = weights_of(clean(family)) | dict.fromkeys(buffers, torch.ones(8))
    assert digest(clean(family), state) == digest(clean(family))


@pytest.mark.parametrize(("family", "prefix"), [("qwen2", "model."), ("gpt2", "transformer.")])
def test_the_prefix_is_optional(clean, digest, family, prefix):
    state = {name.removeprefix(prefix): t for name, t in weights_of(clean(family)).items()}
    assert digest(clean(family), state) == digest(clean(family))


@pytest.mark.parametrize("family", ["mixtral", "qwen2_moe", "qwen3_moe", "granitemoe"])
def test_experts_as_transformers_holds_them_in_memory(clean, digest, family):
    from transformers import AutoModelForCausalLM

    state = AutoModelForCausalLM.from_pretrained(clean(family)).state_dict()
    assert any(tensor.ndim == 3 for tensor in state.values())
    assert digest(clean(family), state) == digest(clean(family))


@pytest.mark.parametrize("family", [NATIVE, "mixtral", "qwen2_moe", "qwen3_moe"])
def test_stacked_experts(clean, digest, family):
    state = stacked(weights_of(clean(family)), lambda matrix: f"experts.{matrix}.weight")
    assert digest(clean(family), state) == digest(clean(family))


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
def test_experts_as_mlx_stacks_them(clean, digest, family):
    names = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
    state = stacked(weights_of(clean(family)), lambda m: f"switch_mlp.{names.get(m, m)}.weight")
    assert digest(clean(family), state) == digest(clean(family))


@pytest.mark.parametrize("embedding_too", [True, False])
def test_a_tied_head_may_be_saved(clean, digest, embedding_too):
    source = clean("llama", tie_word_embeddings=True)
    state = weights_of(source)
    state["lm_head.weight"] = state["model.embed_tokens.weight"]
    if not embedding_too:
        del state["model.embed_tokens.weight"]
    assert digest(source, state) == digest(source)


def test_rotary_scaling_as_transformers_4_spells_it(tmp_path, digest):
    scaling = {"factor": 8.0, "original_max_position_embeddings": 32}
    rope = {"rope_type": "yarn", "rope_theta": 5e5, **scaling}
    source = tiny_model("llama", tmp_path / "source", rope_parameters=rope)
    expected, config = digest(source), json.loads((source / "config.json").read_text())
    for key in ("type", "rope_type"):
        old = {"rope_parameters": None, "rope_theta": 500000, "head_dim": None}
        old["rope_scaling"] = {key: "yarn", **scaling}
        (source / "config.json").write_text(json.dumps(config | old))
        assert digest(source) == expected
