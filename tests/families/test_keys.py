"""Each table is held to every field of its class in transformers. Other keys may be refused."""

import json
from pathlib import Path

import pytest
import transformers

from weightmill import losses
from weightmill.errors import WeightmillError
from weightmill.models.reading import keys, registry
from weightmill.sources.checkpoints.checkpoint import Checkpoint

CLASSES = [
    name for name in transformers.CONFIG_MAPPING if name.replace("-", "_") in registry.FAMILIES
]
OWN_CODE = {"auto_map": {"AutoModel": "modeling_own.Own"}}


def read(config):
    return registry.read_config(Checkpoint("my-model", Path("my-model"), config, {}, {}, {}, ()))


def spelled_out(family):
    return json.loads(transformers.AutoConfig.for_model(family).to_json_string(use_diff=False))


def sound(config):
    """Some classes' defaults lack a size that every real model has."""
    lacking = {"num_experts_per_tok": 2} if config.get("num_experts_per_tok", 0) is None else {}
    return config | lacking | ({"head_dim": 128} if config["model_type"] == "glm4_moe" else {})


def test_the_known_release_is_the_one_under_test():
    assert transformers.__version__.startswith("{}.{}.".format(*keys.TRANSFORMERS))


@pytest.mark.parametrize("family", CLASSES)
def test_every_field_of_the_class_is_read_or_harmless(family, capsys):
    read(sound(spelled_out(family)) | OWN_CODE)  # with which an unknown key is refused
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("family", CLASSES)
def test_absent_fields_have_transformers_defaults(family):
    whole = spelled_out(family)
    given = {key: value for key, value in sound(whole).items() if value != whole.get(key)}
    if "text_config" in whole:  # whose own family has this test
        given["text_config"] = whole["text_config"]
    ours, theirs = read({"model_type": family, **given}), read(sound(whole))
    assert ours.entries() == theirs.entries()
    if "text_config" in whole:
        return
    numbers = {k: v for k, v in ours.table.defaults.items() if isinstance(v, int | float)}
    found = {key: theirs.fields.values[key] or value for key, value in numbers.items()}
    assert {k: v[0] if isinstance(v, list) else v for k, v in found.items()} == numbers


@pytest.mark.parametrize(
    "extra",
    [
        {"clip_qkv": 8.0},
        {"rope_scaling": {"rope_type": "linear", "factor": 2.0, "wobble": 3}},
        {"model_type": "gemma3", "text_config": {}, "logit_scale": 0.5},
    ],
)
def test_an_unknown_key_matters_only_if_some_code_may_read_it(extra, capsys):
    config = {"model_type": "llama", "transformers_version": "4.51.3", "unused": None} | extra
    read(config)
    assert capsys.readouterr().err == ""
    for reader in (OWN_CODE, {"transformers_version": "5.100.0.dev0"}):
        with pytest.raises(WeightmillError, match=r"(qkv|wobble|scale)\": .*accept=unknown_keys"):
            read(config | reader)
        with losses.accepting(["unknown_keys"]):
            read(config | reader)
            assert list(losses.taken()) == ["unknown_keys"]


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "llama", "unsloth_fixed": True, "unsloth_version": "1", "use_liger": True},
        {"model_type": "qwen3_5_text", "output_gate_type": "swish", "language_model_only": False},
    ],
)
def test_marks_that_change_nothing_pass_under_a_newer_transformers(config, capsys):
    read(config | {"transformers_version": "6.0.0"})
    assert capsys.readouterr().err == ""
