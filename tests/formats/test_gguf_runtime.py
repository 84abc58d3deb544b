"""The real llama.cpp computes from our files what transformers computes from their sources."""

import shutil

import numpy as np
import pytest
from gguf_files import fields_of, write_gguf
from models import FAMILIES, NATIVE, TEXT, reference_logits, tiny_model
from support import VECTORS, build, require
from tokenizers import Tokenizer

from weightmill.errors import WeightmillError
from weightmill.formats.gguf import read as gguf_reader
from weightmill.models.gguf import tensors as gguf_tensors
from weightmill.runtime import llama_cpp

PROMPT = TEXT[:180] + "\\n\n"
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
LINEAR = {"rope_type": "linear", "factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}


@pytest.fixture(autouse=True)
def _llama_cpp():
    require(llama_cpp.EVALUATE)


def both_logits(source, path, prompt=PROMPT):
    ids, logits = llama_cpp.evaluate(path, prompt)
    assert len(ids) >= 24
    return logits, reference_logits(source, ids)


def largest_error(source, path, prompt=PROMPT):
    ours, theirs = both_logits(source, path, prompt)
    return np.abs(ours - theirs).max()


def relative_error(source, path):
    ours, theirs = both_logits(source, path)
    return np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)


@pytest.mark.parametrize("family", [family for family in FAMILIES if family != NATIVE])
def test_every_family_gives_the_logits_of_transformers(tmp_path, family):
    source = tiny_model(family, tmp_path / "source")
    # ggml takes GELU from a table of f16 values.
    bound = 1e-2 if family == "gpt2" else 1e-3
    assert largest_error(source, write_gguf(source)) < bound
    for dtype, bound in {"f16": 0.03, "bf16": 0.1, "q8": 0.15, "q4_0": 0.6}.items():
        assert relative_error(source, write_gguf(source, dtype=dtype)) < bound, dtype


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 24}),
        ("llama", {"tie_word_embeddings": True, "rope_theta": 500.0}),
        ("llama", {"rope_scaling": LLAMA3}),
        ("llama", {"rope_scaling": LINEAR}),
        ("llama", {"rope_scaling": YARN}),
        ("llama", {"rope_scaling": YARN | {"beta_fast": 4, "beta_slow": 2, "truncate": False}}),
        ("llama", {"rope_scaling": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}}),
        ("mixtral", {"rope_scaling": LLAMA3}),
        ("granite", {"rope_scaling": LLAMA3, "attention_bias": True, "mlp_bias": True}),
        ("granitemoe", {"rope_scaling": YARN, "attention_bias": True}),
        ("qwen2", {"rope_scaling": YARN, "tie_word_embeddings": True}),
        ("qwen3", {"rope_scaling": YARN | {"attention_factor": 1.5}}),
        ("qwen3", {"rope_scaling": LINEAR, "tie_word_embeddings": True}),
        ("qwen2_moe", {"tie_word_embeddings": True, "num_experts": 12}),
        ("qwen3_moe", {"tie_word_embeddings": True}),
        ("qwen3_moe", {"norm_topk_prob": False, "num_experts_per_tok": 4}),
        ("qwen2", {"vocab_size": 332}),
    ],
)
def test_variants_are_carried(tmp_path, family, config):
    source = tiny_model(family, tmp_path / "source", **config)
    assert largest_error(source, write_gguf(source)) < 1e-3


def test_gpt2_with_its_own_head_and_a_lower_context(tmp_path):
    source = tiny_model("gpt2", tmp_path / "source", tie_word_embeddings=False, n_inner=96)
    assert largest_error(source, write_gguf(source, context_length=200)) < 1e-2


def test_a_context_inside_a_short_window_is_exact(tmp_path):
    source = tiny_model("mistral", tmp_path / "source", sliding_window=128)
    path = write_gguf(source, context_length=128)
    assert fields_of(path)["llama.context_length"] == 128
    assert largest_error(source, path) < 1e-3


def test_the_grouped_heads_vector(tmp_path):
    source = shutil.copytree(VECTORS / "llama-gqa" / "source", tmp_path / "source")
    assert largest_error(source, write_gguf(source), TEXT[:60]) < 1e-3


def test_logits_are_for_the_text_as_it_is_typed(tmp_path):
    source = tiny_model("llama", tmp_path / "source")
    ids, _ = llama_cpp.evaluate(write_gguf(source), PROMPT)
    assert ids == Tokenizer.from_file(str(source / "tokenizer.json")).encode(PROMPT).ids


def test_a_missing_permutation_would_show(tmp_path, monkeypatch):
    monkeypatch.setattr(gguf_tensors, "take", lambda tensor, order: tensor)
    source = tiny_model("llama", tmp_path / "source")
    assert largest_error(source, write_gguf(source)) > 0.5


def test_rows_that_fall_back_to_f16_load(tmp_path):
    source = tiny_model("llama", tmp_path / "source", intermediate_size=50)
    assert relative_error(source, write_gguf(source, dtype="q8")) < 0.1


def test_k_quants_run_and_hold_no_path(tmp_path):
    source = tiny_model("llama", tmp_path / "source", hidden_size=256, intermediate_size=256)
    path = build(tmp_path / "first", "model.gguf", source=source, dtype="q4_k_m")
    moved = shutil.copytree(source, tmp_path / "moved")
    again = build(tmp_path / "second", "model.gguf", source=moved, dtype="q4_k_m")
    assert path.read_bytes() == again.read_bytes()
    assert tmp_path.name.encode() not in path.read_bytes()
    contents = gguf_reader.read(path)
    assert {entry.encoding for entry in contents.entries} == {"f32", "q4_k", "q6_k"}
    assert relative_error(source, path) < 0.7
    exact = gguf_reader.read(write_gguf(source)).weights
    for name, weight in contents.weights.items():
        values = exact[name].values.load()
        assert np.linalg.norm(weight.values.load() - values) < 0.1 * np.linalg.norm(values), name


def test_a_file_that_does_not_load_is_an_error(tmp_path):
    path = write_gguf(tiny_model("llama", tmp_path / "source"))
    path.write_bytes(path.read_bytes().replace(b"blk.1.ffn_up", b"blk.1.ffn_xx"))
    with pytest.raises(WeightmillError, match=r"llama-results failed on .*model\.gguf"):
        llama_cpp.evaluate(path, "text")
