"""Right outputs pass, and what could not be checked is never counted as passed."""

import json
import os
import sys
from pathlib import Path

import pytest
import torch
from models import FAMILIES, tiny_model
from planting import (
    check,
    checked,
    edit_bytes,
    edited,
    failed,
    in_fp8,
    judge,
    rewrite_gguf,
    statuses,
    verified,
)
from support import VECTORS, build, current_llama_cpp, require, sha256
from whisper_models import tiny_whisper

from weightmill.verification.document import outcome, read_document
from weightmill.verification.gguf import model as gguf_checks
from weightmill.verification.whisper import word_error_rate

STORED = Path(__file__).parent / "stored"


def assert_complete(document):
    assert document["failure"] is None
    assert set(statuses(document).values()) == {"passed"}
    assert document["passed"] is document["complete"] is True
    assert outcome(document, brief=True) == document["status"] == "passed"


@pytest.mark.parametrize("family", FAMILIES)
def test_pap_of_every_family(tmp_path, tiny, family):
    document = verified(tmp_path, "model.pap", source=tiny(family), dtype="q8")
    assert check(document, "logits")["figures"]["limits"]["typical_error"] == 2e-4
    assert_complete(document)
    assert document["sha256"] == sha256(tmp_path / "output/model.pap")
    reference = check(document, "logits")["figures"]["reference"]
    assert reference == ("torch" if family == "parlz_gpt_moe" else "transformers")


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("pap-native", "q8"), ("pap-odd", "f16"), ("llama-gqa", "f32"), (None, "q8")],
)
def test_pap_of_the_vectors_and_the_example(tmp_path, name, dtype):
    source = {"source": VECTORS / name / "source"} if name else {}
    assert_complete(verified(tmp_path, "model.pap", dtype=dtype, **source))


@pytest.mark.parametrize(
    ("family", "dtype"),
    [("gpt2", "f32"), ("llama", "f16"), ("qwen3_moe", "bf16"), ("granitemoe", "q4_0")],
)
def test_gguf_in_llama_cpp(tmp_path, tiny, family, dtype):
    require("llama-results")
    document = verified(tmp_path, "model.gguf", source=tiny(family), dtype=dtype)
    assert_complete(document)
    assert check(document, "logits")["figures"]["runtime"] == "llama.cpp"


@pytest.mark.parametrize("judge_of_gguf", ["9222", "current"])
def test_k_quants_are_proved_on_the_unquantised_model(tmp_path, monkeypatch, judge_of_gguf):
    require("llama-results")
    if judge_of_gguf == "current":
        monkeypatch.setenv("PATH", str(current_llama_cpp()), prepend=os.pathsep)
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}
    source = tiny_model("llama", tmp_path / "source", vocab_size=321, **sizes)
    types = "attn_q=q2_k,attn_k=q3_k,attn_v=q5_k,ffn_up=iq4_xs,ffn_gate=q5_0"
    document = verified(tmp_path, "model.gguf", source=source, dtype="q4_k_m", tensor_types=types)
    assert_complete(document)
    assert len(check(document, "tensors")["figures"]["encodings"]) == 8
    figures = check(document, "logits")["figures"]
    assert figures["unquantised"]["typical_error"] < 2e-4 < 0.02 < figures["typical_error"]


@pytest.mark.parametrize("key", ["general.architecture", "tokenizer.ggml.pre"])
def test_what_this_llama_cpp_does_not_know_is_not_run(tmp_path, tiny, key):
    require("llama-results")
    ours = build(tmp_path / "first", "model.gguf", source=tiny("llama"))
    newer = rewrite_gguf(ours, tmp_path / "newer.gguf", **{key: "of-the-future"})
    wrong = checked(tmp_path, "model.gguf", "token_ids", newer, source=tiny("llama"))
    assert (wrong.status, "does not know" in wrong.reason) == ("failed", True)
    with pytest.MonkeyPatch.context() as patch:  # as if the source mapped to that value
        fields_of = gguf_checks._fields_of
        patch.setattr(gguf_checks, "_fields_of", lambda m: fields_of(m) | {key: "of-the-future"})
        for name in ("token_ids", "logits"):
            right = checked(tmp_path, "model.gguf", name, newer, source=tiny("llama"))
            assert (right.status, "newer llama.cpp" in right.reason) == ("not run", True)


@pytest.mark.parametrize("name", ["llama-mha", "llama-gqa"])
def test_ncnn(tmp_path, name):
    document = verified(tmp_path, "model.ncnn.param", source=VECTORS / name / "source")
    assert_complete(document)
    assert check(document, "token_ids")["figures"]["required"] == "the same ids"
    assert check(document, "logits")["figures"]["largest_logit_error"] < 1e-3


def test_byte_level_tokenizer_alone(tmp_path, tiny):
    document = verified(tmp_path, "model_tokenizer.bin", source=tiny("qwen2"))
    assert statuses(document) == {"vocabulary": "passed", "token_ids": "passed"}
    assert not (tmp_path / "output/model.ncnn.bin").exists()


@pytest.mark.parametrize("target", ["model.pap", "bf16"])
def test_fp8_source(tmp_path, tiny, target):
    source = in_fp8(tiny("mixtral"), tmp_path / "fp8")
    assert_complete(verified(tmp_path, target, source=source, dtype="f32"))


def test_pickled_source_with_a_prefix(tmp_path, tiny):
    from safetensors.torch import load_file

    source = edited(tiny("llama"), tmp_path / "source")
    state = load_file(source / "model.safetensors")
    torch.save({f"module.{n}": t.half() for n, t in state.items()}, source / "pytorch_model.bin")
    (source / "model.safetensors").unlink()
    assert_complete(verified(tmp_path, "model.pap", source=source, dtype="f32"))


@pytest.mark.parametrize("family", ["parlz_gpt_moe", "llama"])
def test_pap_source(tmp_path, tiny, family):
    source = build(tmp_path / "first", "model.pap", source=tiny(family), dtype="f16")
    document = verified(tmp_path, "model.pap", source=source, dtype="q8")
    assert_complete(document)
    assert "source .pap" in check(document, "logits")["figures"]["reference"]


def lora(source, folder, rows=None, **options):
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(source)
    if rows:
        model.resize_token_embeddings(rows)
    config = LoraConfig(r=4, lora_alpha=8, init_lora_weights=False, **options)
    get_peft_model(model, config).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("target", ["model.pap", "bf16"])
def test_adapter_is_held_to_peft(tmp_path, tiny, target):
    source = tiny("llama")
    adapter = lora(source, tmp_path / "adapter", target_modules=["q_proj", "down_proj"])
    before = sha256(source / "model.safetensors")
    document = verified(tmp_path, target, source=source, adapter=adapter, dtype="f32")
    assert_complete(document)
    assert check(document, "logits")["figures"]["reference"] == "transformers with PEFT"
    assert sha256(source / "model.safetensors") == before

    build(tmp_path, target, source=source, dtype="f32")
    forgotten = judge(tmp_path, target, source=source, adapter=adapter, dtype="f32")
    assert failed(forgotten) == {"tensors", "logits"}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["v_proj", "lm_head"]},
        {"target_modules": ["v_proj"], "modules_to_save": ["embed_tokens", "lm_head"], "rows": 328},
    ],
)
def test_adapter_that_changes_the_ends_of_a_tied_model(tmp_path, options):
    source = tiny_model("llama", tmp_path / "source", tie_word_embeddings=True)
    adapter = lora(source, tmp_path / "adapter", **options)
    assert_complete(verified(tmp_path, "model.pap", source=source, adapter=adapter, dtype="f32"))


def test_without_torch(tmp_path, tiny, monkeypatch, capsys):
    source = tiny("llama")
    build(tmp_path, "model.pap", source=source)
    monkeypatch.setitem(sys.modules, "torch", None)
    document = judge(tmp_path, "model.pap", source=source)
    assert (document["passed"], document["complete"]) == (True, False)
    assert outcome(document) == "incomplete (not run: logits)"
    assert statuses(document)["token_ids"] == "passed"
    assert "python -m pip install torch" in check(document, "logits")["reason"]
    assert sys.executable not in json.dumps(document)
    assert f"{sys.executable} -m pip install torch" in capsys.readouterr().err


def test_without_llama_cpp(tmp_path, tiny, monkeypatch, capsys):
    monkeypatch.setenv("PATH", str(tmp_path))
    document = verified(tmp_path, "model.gguf", source=tiny("llama"))
    assert (document["passed"], document["complete"]) == (True, False)
    assert statuses(document)["token_ids"] == statuses(document)["logits"] == "not run"
    assert "llama-tokenize is not on PATH" in capsys.readouterr().err


def test_too_large_for_the_memory(tmp_path, tiny, capsys):
    document = verified(tmp_path, "model.pap", source=tiny("llama"), verify_memory="100MB")
    assert (document["passed"], document["complete"]) == (True, False)
    assert (statuses(document)["tensors"], statuses(document)["logits"]) == ("passed", "not run")
    assert "tensor check alone" in capsys.readouterr().err


def test_a_checkpoints_own_code_is_never_run(tmp_path, tiny):
    own = {"model_type": "own", "auto_map": {"AutoConfig": "configuration_own.Own"}}
    source = edited(tiny("llama"), tmp_path / "source", config=lambda config: config.update(own))
    (source / "configuration_own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    document = verified(tmp_path, "bf16", source=source)
    assert (document["passed"], statuses(document)["logits"]) == (True, "not run")
    assert not (tmp_path / "ran").exists()


def test_a_config_larger_than_its_checkpoint_is_not_loaded(tmp_path, tiny):
    source = edited(tiny("llama"), tmp_path / "s", config=lambda c: c.update(hidden_size=1 << 16))
    document = verified(tmp_path, "bf16", source=source)
    assert "config.json describes" in check(document, "logits")["reason"]


def test_whisper_that_hears_nothing_is_not_counted_as_heard(tmp_path):
    source = tiny_whisper(tmp_path / "source", encoder_layers=1, decoder_layers=1)
    document = verified(tmp_path, "ggml-model.bin", source=source, dtype="q8")
    assert (document["passed"], document["complete"]) == (True, False)
    assert (statuses(document)["tensors"], statuses(document)["transcript"]) == (
        "passed",
        "not run",
    )


@pytest.mark.hub
def test_whisper_tiny_in_whisper_cpp(tmp_path):
    require("whisper-cli")
    require("espeak-ng")
    settings = {"source": "openai/whisper-tiny", "dtype": "q8"}
    assert_complete(verified(tmp_path, "ggml-model.bin", **settings))

    def silence_the_filters(content):  # they are no tensor
        content[56 : 56 + 4 * 80 * 201] = bytes(4 * 80 * 201)

    edit_bytes(tmp_path / "output/ggml-model.bin", silence_the_filters)
    assert failed(judge(tmp_path, "ggml-model.bin", **settings)) == {"configuration", "transcript"}


@pytest.mark.hub
@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "target"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "model.pap"),
        ("openai-community/gpt2", "model.gguf"),
        ("google-t5/t5-small", "model_tokenizer.bin"),
    ],
)
def test_real_models(tmp_path, source, target):
    if target == "model.gguf":
        require("llama-results")
    assert_complete(verified(tmp_path, target, source=source, dtype="q8"))


def test_word_error_rate():
    assert word_error_rate("A small house.", "a small, HOUSE") == 0
    assert word_error_rate("one two three four", "one three for five") == 0.75
    assert word_error_rate("one two", "") == 1


def outline(value):
    if isinstance(value, dict):
        return {key: outline(item) for key, item in value.items()}
    return [outline(item) for item in value] if isinstance(value, list) else type(value).__name__


def test_the_document_keeps_its_stored_form_and_names_no_place(tmp_path):
    source = VECTORS / "pap-odd/source"
    document = verified(tmp_path / "here", "model.pap", source=source, dtype="q8")
    stored = read_document(STORED / "version-2.verify.json")
    assert document["libraries"].keys() >= stored["libraries"].keys()
    assert outline(document | {"libraries": {}}) == outline(stored | {"libraries": {}})
    copy = edited(source, tmp_path / "copy")
    assert verified(tmp_path / "there", "model.pap", source=copy, dtype="q8") == document


def test_a_document_of_version_1_opens_whole(tmp_path):
    old = json.loads((STORED / "version-1.verify.json").read_bytes())
    opened = read_document(STORED / "version-1.verify.json")
    assert opened == old | {"version": 2, "status": "passed", "accepted": {}}
    old["checks"][-1]["status"], old["complete"] = "not run", False
    (tmp_path / "verify.json").write_text(json.dumps(old))
    assert outcome(read_document(tmp_path / "verify.json")) == "incomplete (not run: logits)"
