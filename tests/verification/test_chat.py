"""What a chat user depends on: special tokens, the template, the context and sampling."""

import json

import pytest
from gguf_files import fields_of
from models import tiny_model
from planting import (
    TEMPLATE,
    check,
    edited,
    failed,
    judge,
    rewrite_gguf,
    statuses,
    verified,
)
from support import VECTORS, build, require

from weightmill.formats.gguf import tokenizer as gguf_tokenizer
from weightmill.sources.checkpoints import names
from weightmill.sources.tokenizers import declarations

SMALL = {"verify_memory": "1MB"}  # so that nothing but the tokenizer runs
ID = "tokenizer.ggml.{}_token_id".format


@pytest.mark.parametrize("target", ["model.gguf", "model.pap"])
def test_a_conversation_is_among_the_prompts(tmp_path, chat, target):
    require("llama-results")
    document = verified(tmp_path, target, source=chat)
    assert set(statuses(document).values()) == {"passed"}
    figures = check(document, "token_ids")["figures"]
    assert (figures["reference"], figures["same_ids"]) == ("transformers", 10)


def as_normal(fields):
    return {"tokenizer.ggml.token_type": [1 if t == 3 else t for t in fields["token_type"]]}


FAULTS = {
    "eos": ({ID("eos"): 321}, "vocabulary token_ids", "eos_token_id is 321"),
    "bos": ({ID("bos"): 323}, "vocabulary token_ids", "prompt 'conversation'"),
    "eot": ({ID("eot"): 321}, "vocabulary", "would not stop at token 322"),
    "Ollama's stops": ({"tokenizer.ggml.eos_token_ids": [0]}, "vocabulary", "eos_token_ids"),
    "dropped template": ({"tokenizer.chat_template": None}, "vocabulary token_ids", "absent"),
    "other template": (
        {"tokenizer.chat_template": TEMPLATE.replace("<|done|>", "")},
        *("vocabulary token_ids", "from character"),
    ),
    "normal types": (as_normal, "vocabulary token_ids", "normal for control"),
    "short context": ({"llama.context_length": 128}, "configuration", "lowered on purpose"),
    "long context": ({"llama.context_length": 512}, "configuration", "is 512"),
    "temperature": ({"general.sampling.temp": None}, "configuration", "temp is absent"),
    "added sampling": ({"general.sampling.mirostat": 2}, "configuration", "source has none"),
    "added scaling": ({"llama.rope.scaling.factor": 4.0}, "configuration", "factor is 4.0"),
    "added stop": ({ID("fim_pad"): 5}, "vocabulary", "fim_pad_token_id is 5"),
    "named Phi-3": ({"general.name": "phi3"}, "configuration token_ids", "says Phi-3"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_faults_in_a_gguf(tmp_path, chat, fault):
    require("llama-tokenize")
    changes, checks, words = FAULTS[fault]
    path = build(tmp_path, "model.gguf", source=chat)
    honest = path.rename(tmp_path / "honest.gguf")
    if callable(changes):
        changes = changes({"token_type": fields_of(honest)["tokenizer.ggml.token_type"]})
    rewrite_gguf(honest, path, **changes)
    document = judge(tmp_path, "model.gguf", source=chat, **SMALL)
    assert failed(document) - {"logits"} == set(checks.split())
    assert words in document["failure"]


@pytest.mark.parametrize("target", ["model.gguf", "model.pap"])
def test_a_template_that_our_reader_loses(tmp_path, chat, monkeypatch, target):
    monkeypatch.setattr(declarations, "_template_files", lambda checkpoint: {})
    document = verified(tmp_path, target, source=chat, **SMALL)
    assert "the chat template is absent" in check(document, "vocabulary")["reason"]


def test_sampling_and_stops_that_our_writer_loses(tmp_path, chat, monkeypatch):
    monkeypatch.setattr(gguf_tokenizer, "_add_sampling", lambda *_: None)
    monkeypatch.setattr(gguf_tokenizer, "_add_stops", lambda *_: None)
    document = verified(tmp_path, "model.gguf", source=chat, **SMALL)
    assert "general.sampling.temp is absent" in check(document, "configuration")["reason"]
    assert "would not stop at token 322" in check(document, "vocabulary")["reason"]


def test_the_space_that_llama_cpp_adds_is_a_note(tmp_path, capsys):
    require("llama-tokenize")
    source = edited(VECTORS / "llama-gqa/source", tmp_path / "source")
    template = "{{ bos_token }}{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}"
    roles = {"bos_token": "<s>", "eos_token": "</s>", "add_bos_token": True, "legacy": False}
    (source / "tokenizer_config.json").write_text(json.dumps({**roles, "chat_template": template}))
    document = verified(tmp_path, "model.gguf", source=source, **SMALL)
    assert failed(document) == set()
    assert check(document, "token_ids")["figures"]["same_ids"] == 9
    assert "puts a space after each special token" in capsys.readouterr().err


def test_the_reference_is_what_transformers_finds_by_itself(tmp_path, tiny, monkeypatch):
    """Here our reader takes model.safetensors, and transformers the file that the config names."""
    source = edited(tiny("llama"), tmp_path / "source")
    other = edited(source, tmp_path / "other", lambda t: t["model.norm.weight"].neg_())
    (other / "model.safetensors").rename(source / "tuned.safetensors")
    config = json.loads((source / "config.json").read_bytes())
    config["transformers_weights"] = "tuned.safetensors"
    (source / "config.json").write_text(json.dumps(config))
    assert failed(verified(tmp_path, "model.pap", source=source)) == set()
    monkeypatch.setattr(names, "WEIGHTS_KEY", "ignored")
    assert failed(verified(tmp_path / "again", "model.pap", source=source)) == {"logits"}


def test_a_step_that_transformers_loses_is_still_required(tmp_path):
    require("llama-tokenize")

    def split_digits(tokenizer):
        digits = {"type": "Digits", "individual_digits": True}
        steps = [digits, tokenizer["pre_tokenizer"]]
        tokenizer["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": steps}
        tokenizer["model"]["vocab"]["18"] = 320
        tokenizer["model"]["merges"].insert(0, ["1", "8"])

    source = edited(
        tiny_model("llama", tmp_path / "plain", vocab_size=324, num_hidden_layers=1),
        tmp_path / "source",
        tokenizer=split_digits,
        tokenizer_config=lambda options: options.update(tokenizer_class="GPT2Tokenizer"),
    )
    document = verified(tmp_path, "model.gguf", source=source)
    assert (failed(document), check(document, "token_ids")["figures"]["reference"]) == (
        set(),
        "tokenizers",
    )
    document = verified(tmp_path, "model.gguf", source=source, gguf_pre_tokenizer="gpt-2")
    assert "token_ids" in failed(document)
