"""adapter.gguf: with it, llama.cpp's --lora gives the logits of PEFT's unmerged model."""

import functools
import shutil

import numpy as np
import pytest
import torch
from adapters import tiny_adapter
from family_rows import PROMPT, all_rows, use_judge
from gguf_files import fields_of, tensors_of, write_gguf, write_pieces
from models import tiny_model
from planting import failed, judge, rewrite_gguf, statuses, verified
from support import build, require, settings_for, sha256, weightmill
from tokenizer_files import edit_json

from weightmill.comparison.summary import summarise
from weightmill.errors import WeightmillError
from weightmill.formats.gguf.adapter import describe
from weightmill.formats.inputs import Sources
from weightmill.runtime import llama_cpp

TARGET, ROWS = "adapter.gguf", all_rows()
ATTENTION, ENDS = ["q_proj", "k_proj", "v_proj", "o_proj"], ["embed_tokens", "lm_head"]
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
PATTERNS = {"rank_pattern": {"k_proj": 2, "1.mlp.up_proj": 7}, "alpha_pattern": {"v_proj": 40}}


@pytest.fixture(scope="module")
def base_of(tmp_path_factory):
    """A row of the families' proof, or a family of `models`, beside its GGUF file."""

    @functools.cache
    def made(name, **config):
        folder, row = tmp_path_factory.mktemp("base") / "base", ROWS.get(name)
        base = tiny_model(name, folder, **config) if config or not row else row.make(row, folder)
        write_gguf(base)
        return base

    return made


def written(base, lora, dtype="f32"):
    settings = settings_for(lora.parent, source=base, adapter=lora, dtype=dtype)
    return write_pieces(lora.parent / TARGET, describe(Sources(settings), settings))


def errors(base, path, peft_model):
    """From PEFT's logits, in their spreads: llama.cpp's with the adapter, and PEFT's without."""
    ids, ours = llama_cpp.evaluate(base.with_name("model.gguf"), PROMPT, lora=path)
    with torch.no_grad():
        theirs = peft_model(torch.tensor([ids])).logits[0].numpy()
        with peft_model.disable_adapter():
            bare = peft_model(torch.tensor([ids])).logits[0].numpy()
    return [np.abs(each - theirs).max() / theirs.std() for each in (ours, bare)]


@pytest.mark.parametrize(
    ("name", "lora"),
    [
        ("llama", {"target_modules": "all-linear", "use_rslora": True, **PATTERNS}),
        ("llama", {"target_modules": ENDS}),
        ("llama", {"target_modules": ["embed_tokens"], "lora_alpha": 11}),
        ("gpt2", {"target_modules": ["c_attn", "c_proj", "c_fc"], "fan_in_fan_out": True}),
        ("gpt_neox", {"target_modules": "all-linear"}),  # Q, K and V by head
        ("phi3", {"target_modules": "all-linear"}),  # fused
        ("gemma2", {"target_modules": "all-linear"}),
        ("qwen3_next", {"target_modules": ["in_proj_qkvz", "in_proj_ba", "out_proj"]}),  # split
        ("qwen3_5_text", {"target_modules": "all-linear"}),  # columns permuted too
        ("mixtral", {"target_modules": ATTENTION, "target_parameters": [*EXPERTS, "gate.weight"]}),
        ("gpt_oss", {"target_modules": ATTENTION, "target_parameters": EXPERTS}),  # interleaved
    ],
)
def test_llama_cpp_gives_pefts_logits(tmp_path, monkeypatch, base_of, name, lora):
    base = base_of(name)
    model, path = tiny_adapter(base, tmp_path / "lora", **lora), written(base, tmp_path / "lora")
    for build_of_llama_cpp in ("9222", "current"):
        use_judge(monkeypatch, build_of_llama_cpp)
        error, change = errors(base, path, model)
        assert error < (ROWS[name].tolerance if name in ROWS else 0.01) < change / 10


def test_a_plain_lora_keeps_its_factors_and_needs_only_the_bases_config(tmp_path, base_of):
    base, lora, bare = base_of("llama"), tmp_path / "lora", tmp_path / "bare"
    model = tiny_adapter(base, lora, target_modules=["v_proj"])
    path = build(tmp_path, TARGET, source=lora, dtype="f32")
    fields, layer = fields_of(path), model.base_model.model.model.layers[1].self_attn.v_proj
    assert (fields["general.type"], fields["adapter.type"]) == ("adapter", "lora")
    assert fields["adapter.lora.alpha"] == 6
    for letter, factor in (("a", layer.lora_A), ("b", layer.lora_B)):
        stored = tensors_of(path)[f"blk.1.attn_v.weight.lora_{letter}"].data
        assert np.array_equal(stored, factor["default"].weight.detach())
    bare.mkdir()
    shutil.copy(base / "config.json", bare)
    again = build(tmp_path / "again", TARGET, source=bare, adapter=lora, dtype="f32")
    assert sha256(again) == sha256(path)
    document = judge(tmp_path / "again", TARGET, source=bare, adapter=lora)
    assert statuses(document) == {
        "tensors": "passed",
        "configuration": "passed",
        "logits": "not run",
    }
    assert summarise(str(path), tmp_path, with_targets=False)["format"] == "gguf"


def test_an_adapter_of_mlx_lm_gives_the_logits_of_its_merge(tmp_path):
    from readers.test_lora_mlx import train

    require(llama_cpp.EVALUATE)
    base, lora = tiny_model("mixtral", tmp_path / "base"), tmp_path / "lora"
    edit_json(base / "config.json", lambda config: config.update(rope_theta=1e4))
    train(base, lora)
    merged = llama_cpp.evaluate(write_gguf(base, "merged.gguf", adapter=lora), PROMPT)[1]
    ours, bare = (
        llama_cpp.evaluate(write_gguf(base), PROMPT, lora=path)[1]
        for path in (written(base, lora), None)
    )
    assert np.abs(ours - merged).max() < 1e-3 < np.abs(bare - merged).max() / 100


@pytest.mark.parametrize("dtype", ["f16", "q8"])
def test_verification_passes_it_and_fails_another_alpha_or_adapter(tmp_path, base_of, dtype):
    require(llama_cpp.EVALUATE)
    base, lora, other = base_of("llama"), tmp_path / "lora", tmp_path / "other"
    tiny_adapter(base, lora, target_modules="all-linear")
    tiny_adapter(base, other, target_modules="all-linear", seed=1)
    document = verified(tmp_path, TARGET, source=lora, dtype=dtype)
    assert set(statuses(document).values()) == {"passed"}
    assert "tensors" in failed(judge(tmp_path, TARGET, source=other, verify_memory="1MB"))
    path = tmp_path / "output" / TARGET
    rewrite_gguf(path.rename(tmp_path / "honest.gguf"), path, **{"adapter.lora.alpha": 5.0})
    assert failed(judge(tmp_path, TARGET, source=lora)) == {"configuration", "logits"}


def test_it_is_built_and_reproduced_from_the_command_line(tmp_path, base_of):
    base = base_of("llama")
    tiny_adapter(base, tmp_path / "lora", target_modules=["q_proj"])
    build(tmp_path, TARGET, source=tmp_path / "lora")
    inputs = ("--source", base, "--adapter", tmp_path / "lora", "-j1")
    said = weightmill(tmp_path, "reproduce", f"output/{TARGET}.provenance.json", *inputs).text
    assert "Same bytes" in said


@pytest.mark.parametrize(
    ("base", "lora", "words"),
    [
        ({}, {"use_dora": True}, "DoRA"),
        ({}, {"modules_to_save": ["lm_head"]}, "holds lm_head.weight whole"),
        ({}, {"trainable_token_indices": [3]}, "trained rows"),
        ({}, {"target_modules": ENDS, "rows": 330}, "whole"),
        ({"attention_bias": True}, {"lora_bias": True}, "no adapter to blk.0.attn_q.bias"),
        ({"tie_word_embeddings": True}, {"target_modules": ["embed_tokens"]}, "also the head"),
        ({"tie_word_embeddings": True}, {"target_modules": ["lm_head"]}, "also the head"),
    ],
)
def test_what_the_format_cannot_hold_is_refused(tmp_path, base_of, base, lora, words):
    source = base_of("llama", **base)
    tiny_adapter(source, tmp_path / "lora", **{"target_modules": ["q_proj"], **lora})
    with pytest.raises(WeightmillError, match=f"{words}.*Merge it"):
        written(source, tmp_path / "lora")


def test_a_matrix_to_which_llama_cpp_applies_no_adapter_is_refused(tmp_path, base_of):
    base = base_of("deepseek_v3")
    tiny_adapter(base, tmp_path / "lora", target_modules=["kv_a_proj_with_mqa"])
    with pytest.raises(WeightmillError, match=r"applies no adapter to blk\.0\.attn_kv_a_mqa"):
        written(base, tmp_path / "lora")


def test_factors_of_a_vision_tower_are_left_out_only_if_untrained(tmp_path):
    import peft
    from transformers import AutoModelForImageTextToText
    from vision_models import seeing_model

    base, lora = seeing_model("gemma3", tmp_path / "base"), tmp_path / "lora"
    whole = AutoModelForImageTextToText.from_pretrained(base)
    model = peft.get_peft_model(whole, peft.LoraConfig(target_modules=["q_proj"]))
    model.save_pretrained(lora)
    names = [f"blk.{n}.attn_q.weight.lora_{letter}" for n in (0, 1) for letter in "ab"]
    assert list(tensors_of(written(base, lora))) == names
    for parameter in model.parameters():
        parameter.data += 0.01
    model.save_pretrained(lora)
    with pytest.raises(WeightmillError, match=r"vision_tower.*merge it"):
        written(base, lora)
