"""Each family, built to .pap and run from the file, against transformers."""

import json
from dataclasses import replace

import numpy as np
import pytest
from models import FAMILIES, NATIVE, TOKENS, reference_logits, tiny_model
from support import VECTORS, build

from weightmill.formats.pap.read import read_decoder
from weightmill.models.decoder.model import Rope
from weightmill.runtime.decoder import Runner

# Six times the original context of the scaled models, and twelve times the windows.
IDS = np.random.default_rng(0).integers(0, TOKENS, 96).tolist()
TOLERANCE = 1e-3

WINDOW = {"use_sliding_window": True, "sliding_window": 8, "num_hidden_layers": 3}
ALTERNATE = ["full_attention", "sliding_attention", "full_attention"]
OPTIONS = {
    NATIVE: {
        "dense only": {"moe_mask": [0, 0]},
        "12 experts": {"moe_n_experts": 12, "moe_top_k": 3, "moe_mask": [1, 1]},
        "11 layers": {"n_layer": 11, "moe_mask": [0] * 10 + [1]},
        "tied": {"tie_weights": True},
    },
    "llama": {
        "tied": {"tie_word_embeddings": True},
        "a key-value head each": {"num_key_value_heads": 4},
        "one key-value head": {"num_key_value_heads": 1},
        "own head size": {"head_dim": 24},
        "attention biases": {"attention_bias": True},
        "feed-forward biases": {"mlp_bias": True},
        "theta": {"rope_parameters": {"rope_type": "default", "rope_theta": 500000.0}},
        "epsilon": {"rms_norm_eps": 0.01},
        "gelu": {"hidden_act": "gelu"},
        "gelu with tanh": {"hidden_act": "gelu_pytorch_tanh"},
        "relu": {"hidden_act": "relu"},
        "spare rows": {"vocab_size": TOKENS + 13},
    },
    "mistral": {"own head size": {"head_dim": 32}},
    "qwen2": {
        "tied": {"tie_word_embeddings": True},
        "window switched off": {**WINDOW, "use_sliding_window": False, "max_window_layers": 0},
    },
    "qwen3": {"tied, with biases": {"tie_word_embeddings": True, "attention_bias": True}},
    "gpt2": {
        "untied": {"tie_word_embeddings": False},
        "own inner width": {"n_inner": 64},
        "unscaled attention": {"scale_attn_weights": False},
        "gelu_fast": {"activation_function": "gelu_fast", "layer_norm_epsilon": 0.01},
    },
    "mixtral": {"12 experts": {"num_local_experts": 12, "num_experts_per_tok": 3}},
    "qwen2_moe": {
        "12 experts, renormalised": {"num_experts": 12, "norm_topk_prob": True},
        "every other layer": {"decoder_sparse_step": 2, "qkv_bias": False},
        "a dense layer": {"mlp_only_layers": [1]},
    },
    "qwen3_moe": {
        "12 experts, not renormalised": {"num_experts": 12, "norm_topk_prob": False},
        "a dense layer": {"mlp_only_layers": [0], "attention_bias": True},
    },
    "granite": {
        "tied, with biases": {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}
    },
    "granitemoe": {
        "12 experts, tied": {"num_local_experts": 12, "tie_word_embeddings": True},
        "biases": {"attention_bias": True},
    },
}
WINDOWS = {
    "mistral": ("mistral", {"sliding_window": 8}),
    "mistral by layer": ("mistral", {**WINDOW, "layer_types": ALTERNATE}),
    "mixtral": ("mixtral", {"sliding_window": 8}),
    "qwen2": ("qwen2", {**WINDOW, "max_window_layers": 1}),
    "qwen2 by layer": ("qwen2", {**WINDOW, "layer_types": ALTERNATE}),
    "qwen3": ("qwen3", {**WINDOW, "max_window_layers": 2}),
    "qwen2_moe": ("qwen2_moe", {**WINDOW, "max_window_layers": 2}),
    "qwen3_moe": ("qwen3_moe", WINDOW),
}
SCALED = {"rope_theta": 100.0, "factor": 16.0, "original_max_position_embeddings": 16}
YARN = {**SCALED, "rope_type": "yarn"}
SCALINGS = {
    "linear": {"rope_type": "linear", "rope_theta": 100.0, "factor": 4.0},
    "llama3": {**SCALED, "rope_type": "llama3", "low_freq_factor": 0.5, "high_freq_factor": 2.0},
    "yarn": YARN,
    "yarn with betas": {**YARN, "beta_fast": 1.5, "beta_slow": 0.3},
    "yarn untruncated": {**YARN, "beta_fast": 1.5, "beta_slow": 0.3, "truncate": False},
    "yarn with mscale": {**YARN, "mscale": 1.0, "mscale_all_dim": 0.5},
    "yarn with attention_factor": {**YARN, "attention_factor": 0.8},
}


def converted(folder, source):
    return read_decoder(build(folder, "model.pap", source=source, dtype="f32", pap_version=2))


def error(model, expected, **changes):
    runner = Runner(replace(model, config=replace(model.config, **changes)))
    return np.abs(runner.feed(IDS) - expected).max()


@pytest.mark.parametrize("family", FAMILIES)
def test_family(tmp_path, family):
    source = tiny_model(family, tmp_path / "source")
    assert error(converted(tmp_path, source), reference_logits(source, IDS)) < TOLERANCE


@pytest.mark.parametrize(
    ("family", "option"), [(family, option) for family in OPTIONS for option in OPTIONS[family]]
)
def test_option(tmp_path, family, option):
    source = tiny_model(family, tmp_path / "source", **OPTIONS[family][option])
    assert error(converted(tmp_path, source), reference_logits(source, IDS)) < TOLERANCE


@pytest.mark.parametrize("case", WINDOWS)
def test_sliding_window(tmp_path, case):
    family, config = WINDOWS[case]
    source = tiny_model(family, tmp_path / "source", **config)
    if "layer_types" not in config:  # as transformers 4 saved it
        saved = json.loads((source / "config.json").read_text())
        saved.pop("layer_types", None)
        (source / "config.json").write_text(json.dumps(saved))
    model, expected = converted(tmp_path, source), reference_logits(source, IDS)
    assert error(model, expected) < TOLERANCE
    one_more = tuple(size and size + 1 for size in model.config.sliding_windows)
    assert error(model, expected, sliding_windows=one_more) > 100 * TOLERANCE


@pytest.mark.parametrize("scaling", SCALINGS)
def test_rotary_scaling(tmp_path, scaling):
    family = "qwen2" if scaling == "yarn" else "llama"
    source = tiny_model(family, tmp_path / "source", rope_parameters=dict(SCALINGS[scaling]))
    model, expected = converted(tmp_path, source), reference_logits(source, IDS)
    assert error(model, expected) < TOLERANCE
    assert error(model, expected, rope=Rope(100.0)) > 100 * TOLERANCE


def test_the_llama_gqa_vector(tmp_path):
    vector = VECTORS / "llama-gqa"
    ids = json.loads((vector / "prompt.json").read_text())["ids"]
    logits = Runner(converted(tmp_path, vector / "source")).feed(ids)
    assert np.abs(logits - np.load(vector / "logits.npy")).max() < TOLERANCE
