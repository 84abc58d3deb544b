"""Verification can fail: each fault is caught, and the failure says where it is."""

import re
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from planting import check, edit_bytes, edited, failed, in_fp8, judge, verified
from support import VECTORS, build, require

from weightmill.formats.ncnn import model as ncnn_model
from weightmill.formats.ncnn import read as ncnn_reader
from weightmill.models import llama
from weightmill.models.gguf import tensors as gguf_tensors
from weightmill.tensors.recipes import fp8

O_PROJ = "model.layers.1.self_attn.o_proj.weight"
DECODERS = [
    ("model.pap", "f32"),
    ("model.pap", "q8"),
    ("model.ncnn.bin", "f16"),
    ("model.gguf", "q8"),
]


def needs_runtime(target):
    if target == "model.gguf":
        require("llama-results")


@pytest.mark.parametrize(("target", "dtype"), [*DECODERS, ("bf16", "f16")])
def test_transposed_matrix(tmp_path, tiny, target, dtype):
    needs_runtime(target)
    wrong = edited(tiny("llama"), tmp_path / "wrong", lambda t: t.update({O_PROJ: t[O_PROJ].T}))
    document = verified(tmp_path, target, wrong, source=tiny("llama"), dtype=dtype)
    assert failed(document) == {"tensors", "logits"}
    assert O_PROJ in document["failure"]
    assert check(document, "tensors")["figures"]["faulty_tensors"] == 1
    assert f"'{check(document, 'logits')['figures']['worst_prompt']}'" in document["failure"]


@pytest.mark.parametrize("dtype", ["q4_0", "q4_k_m", "q2_k"])
def test_transposed_matrix_at_few_bits(tmp_path, tiny, dtype):
    require("llama-quantize")
    wrong = edited(tiny("llama"), tmp_path / "wrong", lambda t: t.update({O_PROJ: t[O_PROJ].T}))
    document = verified(tmp_path, "model.gguf", wrong, source=tiny("llama"), dtype=dtype)
    assert "tensors" in failed(document)
    assert check(document, "tensors")["figures"]["worst"][0]["name"] == "blk.1.attn_output.weight"


def test_missing_qk_permutation_in_ncnn(tmp_path, tiny, monkeypatch):
    target, unrotated = "model.ncnn.bin", partial(ncnn_model.head_rows, rotated=False)
    monkeypatch.setattr(ncnn_model, "head_rows", lambda *sizes, rotated: unrotated(*sizes))
    document = verified(tmp_path, target, source=tiny("llama"))
    assert failed(document) == {"tensors", "logits"}
    assert check(document, "tensors")["figures"]["worst"][0]["name"].endswith(("wq", "wk"))

    # A reader that shares the writer's mistake fools the tensor check, and not the runtime.
    monkeypatch.setattr(ncnn_reader, "head_rows", ncnn_model.head_rows)
    assert failed(judge(tmp_path, target, source=tiny("llama"))) == {"logits"}


def test_missing_qk_permutation_in_gguf(tmp_path, tiny, monkeypatch):
    require("llama-results")
    settings = {"source": tiny("llama"), "dtype": "q8"}
    with monkeypatch.context() as mistaken:
        mistaken.setattr(gguf_tensors, "adjacent_pair_order", lambda n, size: np.arange(n * size))
        # While the mapping has the mistake, only the runtime can tell.
        assert failed(verified(tmp_path, "model.gguf", **settings)) == {"logits"}
    document = judge(tmp_path, "model.gguf", **settings)
    assert failed(document) == {"tensors", "logits"}
    assert re.search(r"attn_[qk]\.", check(document, "tensors")["figures"]["worst"][0]["name"])


@pytest.mark.parametrize(("target", "dtype"), DECODERS)
def test_wrong_theta(tmp_path, tiny, target, dtype):
    needs_runtime(target)
    wrong = edited(
        tiny("llama"),
        tmp_path / "wrong",
        config=lambda c: c["rope_parameters"].update(rope_theta=5e5),
    )
    document = verified(tmp_path, target, wrong, source=tiny("llama"), dtype=dtype)
    assert failed(document) == {"configuration", "logits"}
    assert "prompt '" in document["failure"]
    named = "departs from theta 10000" if "ncnn" in target else "500000.0, and the source has 10000"
    assert named in document["failure"]


@pytest.mark.parametrize("target", ["model.pap", "model.gguf", "model.ncnn.bin"])
@pytest.mark.parametrize(
    "scaling",
    [
        {"rope_type": "linear"},
        {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0},
        {"rope_type": "yarn"},
        {"rope_type": "yarn", "beta_fast": 8.0, "attention_factor": 1.5},
    ],
    ids=lambda scaling: "-".join(map(str, scaling.values())),
)
def test_dropped_rotary_scaling_is_caught_without_running(tmp_path, tiny, target, scaling):
    scaling = {**scaling, "factor": 2.0, "original_max_position_embeddings": 128}
    source = edited(
        tiny("llama"), tmp_path / "scaled", config=lambda c: c["rope_parameters"].update(scaling)
    )
    settings = {"source": source, "verify_memory": "1MB"}
    assert failed(verified(tmp_path, target, **settings)) == set()
    document = verified(tmp_path, target, tiny("llama"), **settings)
    assert failed(document) - {"tensors"} == {"configuration"}  # a GGUF may hold it as a tensor
    assert "scaling" in document["failure"]


def test_damage_to_a_rotary_table_beyond_the_prompts(tmp_path):
    settings = {"source": VECTORS / "llama-gqa/source", "verify_memory": "1MB"}
    assert verified(tmp_path, "model.ncnn.bin", **settings)["passed"]

    def zero_the_last_row(content):  # the file ends with the table of sines
        content[-8:] = bytes(8)

    edit_bytes(tmp_path / "output/model.ncnn.bin", zero_the_last_row)
    assert "rope_sin departs" in judge(tmp_path, "model.ncnn.bin", **settings)["failure"]


def swapping(first, second):
    def swap(tensors):
        for name in [name for name in tensors if first in name]:
            other = name.replace(first, second)
            tensors[name], tensors[other] = tensors[other], tensors[name]

    return swap


@pytest.mark.parametrize("target", ["model.pap", "model.gguf", "experts"])
def test_swapped_experts(tmp_path, tiny, target):
    needs_runtime(target)
    block = "layers.1.block_sparse_moe.experts"
    wrong = edited(tiny("mixtral"), tmp_path / "wrong", swapping(f"{block}.0.", f"{block}.3."))
    settings = {"source": tiny("mixtral"), "dtype": "q8", "expert_group_size": 32}
    document = verified(tmp_path, target, wrong, **settings)
    assert failed(document) == ({"tensors"} if target == "experts" else {"tensors", "logits"})
    figures = check(document, "tensors")["figures"]
    assert figures["faulty_tensors"] == 6
    assert re.match(r"l1\.moe\.exp[03]\.|blk\.1\..*\[[03]\]", figures["worst"][0]["name"])
    assert figures["worst"][0]["name"] in document["failure"]


def test_a_mistake_in_a_family_file_shows_in_the_logits(tmp_path, tiny, monkeypatch):
    family = llama.FAMILY
    names = {**family.names, "ffn.w1": family.names["ffn.wg"], "ffn.wg": family.names["ffn.w1"]}
    monkeypatch.setattr(llama, "FAMILY", replace(family, names=names))
    assert failed(verified(tmp_path, "model.pap", source=tiny("llama"))) == {"logits"}


@pytest.mark.parametrize(
    ("target", "family"),
    [
        *((target, "llama") for target in ("model.pap", "model.gguf", "model.ncnn.bin", "bf16")),
        ("experts", "mixtral"),
        ("merged", None),
    ],
)
def test_dropped_fp8_scale(tmp_path, tiny, monkeypatch, target, family):
    """The fault is in the build's own step, and is still there while verification runs."""
    settings = {"source": VECTORS / "fp8-mtp/source", "quantized": VECTORS / "fp8-mtp/quantized"}
    if family:
        settings = {"source": in_fp8(tiny(family), tmp_path / "fp8"), "expert_group_size": 32}
    assert verified(tmp_path / "honest", target, **settings)["passed"]
    monkeypatch.setattr(fp8, "_as_float32", lambda scales: np.ones(scales.shape, np.float32))
    document = verified(tmp_path / "planted", target, **settings)
    assert "tensors" in failed(document)
    assert check(document, "tensors")["figures"]["worst"][0]["name"] in document["failure"]


def shift(tokenizer):
    ids = tokenizer["model"]["vocab"]
    ids.update({token: number % (len(ids) - 1) + 1 for token, number in ids.items() if number})


@pytest.mark.parametrize("target", ["model.pap", "model.gguf", "model_tokenizer.bin"])
def test_shifted_vocabulary(tmp_path, tiny, target):
    needs_runtime(target)
    wrong = edited(tiny("llama"), tmp_path / "wrong", tokenizer=shift)
    document = verified(tmp_path, target, wrong, source=tiny("llama"))
    assert failed(document) >= {"vocabulary", "token_ids"}
    assert "the first is token 1:" in document["failure"]
    assert "prompt 'english' has the ids" in document["failure"]


def test_shifted_vocabulary_in_version_1_moves_the_rows(tmp_path, tiny):
    source = tiny("parlz_gpt_moe")
    wrong = edited(source, tmp_path / "wrong", tokenizer=shift)
    document = verified(tmp_path, "model.pap", wrong, source=source, pap_version=1)
    assert failed(document) == {"tensors", "logits"}
    worst = check(document, "tensors")["figures"]["worst"]
    assert {row["name"] for row in worst[:2]} == {"wte", "lm_head"}


def test_lost_merges(tmp_path, tiny):
    wrong = edited(
        tiny("llama"), tmp_path / "wrong", tokenizer=lambda t: t["model"]["merges"].pop(0)
    )
    document = verified(tmp_path, "model.pap", wrong, source=tiny("llama"))
    assert failed(document) == {"configuration", "vocabulary", "token_ids"}


def test_missing_and_extra_tensors(tmp_path, tiny):
    tied = edited(
        tiny("llama"),
        tmp_path / "tied",
        lambda tensors: tensors.pop("lm_head.weight"),
        config=lambda config: config.update(tie_word_embeddings=True),
    )
    document = verified(tmp_path, "model.pap", tied, source=tiny("llama"))
    assert "lm_head is missing from the output" in document["failure"]
    document = verified(tmp_path, "model.pap", tiny("llama"), source=tied)
    assert "lm_head is in the output but not in the source" in document["failure"]


@pytest.mark.parametrize(("dtype", "bit"), [("f32", 0), ("f16", 1), ("q8", 1)])
def test_one_value_just_beyond_its_bound(tmp_path, dtype, bit):
    settings = {"source": VECTORS / "pap-native/source", "dtype": dtype}
    path = build(tmp_path, "model.pap", **settings)

    def flip(content):  # the file ends with wte
        content[-{"f32": 4, "f16": 2, "q8": 1}[dtype]] ^= 1 << bit

    edit_bytes(path, flip)
    document = judge(tmp_path, "model.pap", **settings)
    assert failed(document) == {"tensors"}
    assert "wte" in document["failure"]
    assert "with 1 of 9600 values beyond" in document["failure"]


def test_nan_fails_and_the_document_stays_json(tmp_path):
    settings = {"source": VECTORS / "llama-mha/source"}
    assert verified(tmp_path, "model.ncnn.bin", **settings)["passed"]

    def poison(content):
        content[-4:] = np.float32("nan").tobytes()

    edit_bytes(tmp_path / "output/model.ncnn.bin", poison)
    document = judge(tmp_path, "model.ncnn.bin", **settings)
    assert failed(document) == {"tensors", "logits"}
    assert check(document, "tensors")["figures"]["worst"][0]["relative_error"] is None
    assert "NaN or infinite" in document["failure"]


@pytest.mark.parametrize("target", ["model.pap", "model.gguf", "model_tokenizer.bin"])
def test_a_truncated_file_fails_without_naming_its_path(tmp_path, tiny, target):
    path = build(tmp_path, target, source=tiny("llama"))
    edit_bytes(path, lambda content: content.__delitem__(slice(-101, None)))
    document = judge(tmp_path, target, source=tiny("llama"))
    assert "vocabulary" in failed(document)
    assert tmp_path.name not in str(document)
