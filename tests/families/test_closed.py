"""What a source says about its computation is carried or refused."""

import json
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest
from checkpoint_forms import opened, weights_of, with_weights
from family_rows import PROMPT
from family_rows.dense import ROWS
from gguf_files import fields_of, write_gguf
from mock_hub import serving
from models import NATIVE, TEXT, reference_logits, tiny_model
from support import build, require, run

from weightmill.errors import WeightmillError, WrongTarget
from weightmill.formats.ncnn import model as ncnn
from weightmill.formats.pap import write as pap
from weightmill.formats.pap.read import read_decoder as read_pap
from weightmill.models import llama
from weightmill.models.decoder.model import DecoderConfig
from weightmill.models.reading.registry import read_config, read_decoder
from weightmill.models.reading.view import table_config
from weightmill.runtime import llama_cpp
from weightmill.sources.checkpoints.checkpoint import Checkpoint

YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}


def read(config):
    return read_config(Checkpoint("my-model", Path("my-model"), config, {}, {}, {}, ())).entries()


def configured(source, **changes):
    path = source / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return source


def gguf_error(source, path, prompt=PROMPT):
    require(llama_cpp.EVALUATE)
    ids, logits = llama_cpp.evaluate(path, prompt)
    return np.abs(logits - reference_logits(source, ids)).max()


def test_attention_in_both_directions_is_carried_by_gguf_alone(tmp_path):
    source = tiny_model("qwen2", tmp_path / "source")
    causal = write_gguf(source, "causal.gguf")
    configured(source, is_causal=False)
    assert gguf_error(source, write_gguf(source)) < 1e-3 < 0.1 < gguf_error(source, causal)
    for target in ("model.pap", "model.ncnn.param", "model.ncnn.bin"):
        with pytest.raises(WrongTarget, match=r"(?s)both directions.*can give: model\.gguf"):
            build(tmp_path, target, source=source)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("gpt_neox", {"is_causal": False}),
        ("gemma3_text", {"is_causal": False}),
        ("gemma3_text", {"use_bidirectional_attention": True}),
        ("gemma4_text", {"use_bidirectional_attention": "all"}),
    ],
)
def test_both_directions_are_refused_where_llama_cpp_cannot_follow(tmp_path, name, changes):
    source = configured(ROWS[name].make(ROWS[name], tmp_path / "source"), **changes)
    with pytest.raises(WrongTarget, match=r"is_causal|both directions"):
        write_gguf(source)


def test_each_format_refuses_a_field_that_it_does_not_name(tmp_path):
    @dataclass(frozen=True)
    class Later(DecoderConfig):
        sinks: bool = False

    checkpoint = opened(tiny_model("llama", tmp_path))
    model = read_decoder(checkpoint, checkpoint.tensors)
    unset = replace(model, config=Later(**vars(model.config)))
    assert pap.choose_version(unset, "2") == 2
    ncnn.check(unset)
    model = replace(model, config=replace(unset.config, sinks=True))
    for attempt in (
        ncnn.check,
        lambda model: pap.choose_version(model, "2"),
        lambda model: table_config(llama.FAMILY, model.config, checkpoint),
    ):
        with pytest.raises(WrongTarget, match="sinks"):
            attempt(model)


@pytest.mark.parametrize(("family", "head"), [("llama", "lm_head"), ("gpt_neox", "embed_out")])
def test_a_tied_head_that_differs_is_kept(tmp_path, family, head):
    sizes = ROWS["gpt_neox"].config | {"spread": 0.06} if family == "gpt_neox" else {}
    tied = tiny_model(family, tmp_path / "tied", tie_word_embeddings=True, **sizes)
    state = weights_of(tied)
    (embedding,) = (tensor for name, tensor in state.items() if ".embed_" in name)
    state[f"{head}.weight"] = embedding.clone()
    same = with_weights(tied, tmp_path / "same", state)
    assert write_gguf(same, "same.gguf").read_bytes() == write_gguf(tied).read_bytes()

    state[f"{head}.weight"][-1] += 1  # as after training one added token
    source = with_weights(tied, tmp_path / "source", state)
    assert gguf_error(source, write_gguf(source)) < 1e-2
    if family == "llama":
        assert not read_pap(build(tmp_path, "model.pap", source=source)).config.tied


def test_a_tie_that_is_planned_before_a_download_is_checked(tmp_path):
    tied = tiny_model("llama", tmp_path / "tied", tie_word_embeddings=True)
    state = weights_of(tied)
    state["lm_head.weight"] = state["model.embed_tokens.weight"].clone()
    state["lm_head.weight"][5] += 1  # The first and the last row are compared before the download.
    checkpoint = opened(with_weights(tied, tmp_path / "source", state))
    checkpoint = replace(checkpoint, remote={"model.safetensors": "model.safetensors"})
    (check,) = read_decoder(checkpoint, checkpoint.tensors).checks
    with pytest.raises(WeightmillError, match=r"lm_head\.weight differs"):
        list(check.chunks())


def test_a_hub_models_differing_head_is_kept_by_the_first_build(tmp_path, monkeypatch):
    tied = tiny_model("llama", tmp_path / "tied", tie_word_embeddings=True)
    state = weights_of(tied)
    state["lm_head.weight"] = state["model.embed_tokens.weight"] + 1
    with serving(tmp_path, monkeypatch) as hub:
        hub.publish("acme/tiny", with_weights(tied, tmp_path / "source", state))
        assert not read_pap(build(tmp_path, "model.pap", source="acme/tiny")).config.tied


def test_dynamic_scaling_converts_for_the_unscaled_context(tmp_path):
    source = tiny_model("llama", tmp_path / "source")
    configured(source, rope_scaling={"type": "dynamic", "factor": 8.0})
    path = write_gguf(source)
    assert fields_of(path)["llama.context_length"] == 256
    assert gguf_error(source, path) < 1e-3
    with pytest.raises(WeightmillError, match="more than the model's 256"):
        write_gguf(source, context_length=512)


@pytest.mark.parametrize("scaling", [YARN, {"type": "linear", "factor": 4.0}])
def test_the_context_may_reach_as_far_as_the_scaling(tmp_path, capsys, scaling):
    source = tiny_model("qwen2", tmp_path / "source", max_position_embeddings=64)
    configured(source, rope_scaling=scaling)
    assert fields_of(write_gguf(source))["qwen2.context_length"] == 64
    assert ("set context_length=256" in capsys.readouterr().err) == (scaling is YARN)
    path = write_gguf(source, context_length=256)
    assert fields_of(path)["qwen2.context_length"] == 256
    assert gguf_error(source, path, TEXT[:270]) < 1e-3
    model = read_pap(build(tmp_path, "model.pap", source=source, context_length=256))
    assert model.config.max_seq_len == 256
    with pytest.raises(WeightmillError, match="more than the model's 256"):
        write_gguf(source, context_length=257)


def test_a_window_counts_once_the_context_is_raised_past_it(tmp_path):
    source = tiny_model("mistral", tmp_path / "s", max_position_embeddings=64, sliding_window=64)
    configured(source, rope_scaling=YARN)
    with pytest.raises(WrongTarget, match="a sliding window of 64"):
        write_gguf(source, context_length=256)


@pytest.mark.hub
@pytest.mark.parametrize(
    "repo",
    [
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "HuggingFaceTB/SmolVLM-256M-Instruct",
        "openai-community/gpt2",
        "distilbert/distilgpt2",
        "ibm-granite/granite-3.1-1b-a400m-instruct",
        "ibm-granite/granite-4.0-350m",
        "EleutherAI/pythia-70m",
        "google-t5/t5-small",
        "sentence-transformers/all-MiniLM-L6-v2",
        "cross-encoder/ms-marco-MiniLM-L6-v2",
        "FacebookAI/xlm-roberta-base",
    ],
)
def test_published_configs_are_read_without_a_warning(capsys, repo):
    from huggingface_hub import hf_hub_download

    config = json.loads(Path(hf_hub_download(repo, "config.json")).read_bytes())
    capsys.readouterr()
    read(config)
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    "old",
    [
        {"model_type": "gemma", "hidden_act": "gelu", "hidden_activation": None},
        {
            "model_type": "gemma3_text",
            "rope_theta": 5e5,
            "rope_local_base_freq": 50.0,
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
            "sliding_window_pattern": 3,
        },
        {"model_type": "olmo3", "rope_theta": 1e5, "rope_scaling": YARN | {"rope_type": "yarn"}},
        {
            "model_type": "phi3",
            "max_position_embeddings": 131072,
            "rope_scaling": {"type": "su", "short_factor": [1.0] * 48, "long_factor": [2.0] * 48},
        },
        {"model_type": "gpt_neox", "rotary_pct": 0.5, "rotary_emb_base": 500},
        {
            "model_type": "gemma4_text",
            "global_head_dim": 128,
            "num_global_key_value_heads": 2,
            "attention_k_eq_v": True,
        },
    ],
    ids=lambda old: old["model_type"],
)
def test_older_spellings_mean_what_transformers_takes_them_to(old):
    from transformers import AutoConfig

    saved_again = AutoConfig.for_model(**json.loads(json.dumps(old))).to_json_string(use_diff=False)
    assert read(old) == read(json.loads(saved_again))


def test_a_task_that_the_family_lacks_is_refused(tmp_path):
    source = tiny_model(NATIVE, tmp_path / "source")
    with pytest.raises(WeightmillError, match=r"task=rerank is not for .* generate"):
        build(tmp_path, "model.pap", source=source, task="rerank")


def test_only_the_family_that_is_asked_for_is_imported():
    import sys

    program = (
        "import sys; from weightmill.models.reading import registry; registry.load_family('phi3');"
        "print([n for n in registry.FAMILIES if f'weightmill.models.{n}' in sys.modules],"
        " 'gguf' in sys.modules)"
    )
    assert run([sys.executable, "-c", program]).text == "['llama', 'phi3'] False\n"
