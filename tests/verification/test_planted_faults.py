"""Verification can fail: each fault is caught, and the failure says where it is."""

import re
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from adapters import tiny_adapter
from models import tiny_model
from planting import check, checked, edit_bytes, edit_shard, edited, failed, in_fp8, judge, verified
from support import VECTORS, build, require

from weightmill.formats.ncnn import model as ncnn_model
from weightmill.formats.ncnn import read as ncnn_reader
from weightmill.models import llama
from weightmill.models.gguf import tensors as gguf_tensors
from weightmill.targets import verified_with
from weightmill.tensors.recipes import fp8

O_PROJ = "model.layers.1.self_attn.o_proj.weight"
DECODERS = [("model.pap", "q8"), ("model.ncnn.bin", "f16"), ("model.gguf", "q4_0")]


def needs_runtime(target):
    if target == "model.gguf":
        require("llama-results")


@pytest.mark.parametrize("target", ["model.pap", "model.gguf", "model.ncnn.bin", "bf16"])
def test_transposed_matrix(tmp_path, tiny, target):
    needs_runtime(target)
    wrong = edited(tiny("llama"), tmp_path / "wrong", lambda t: t.update({O_PROJ: t[O_PROJ].T}))
    document = verified(tmp_path, target, wrong, source=tiny("llama"), dtype="f16")
    assert failed(document) == {"tensors", "logits"}
    assert O_PROJ in document["failure"]
    assert check(document, "tensors")["figures"]["faulty_tensors"] == 1
    assert f"'{check(document, 'logits')['figures']['worst_prompt']}'" in document["failure"]


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """A model wide enough for K-quants, and a LoRA that changes it by far less than they do."""
    folder = tmp_path_factory.mktemp("tuned")
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}
    source = tiny_model("llama", folder / "source", **sizes)
    adapter = folder / "adapter"
    tiny_adapter(source, adapter, target_modules=["q_proj", "down_proj"])
    weights = adapter / "adapter_model.safetensors"
    edit_shard(weights, lambda factors: [t.mul_(0.2) for t in factors.values()])
    return source, adapter


@pytest.mark.parametrize(
    ("target", "settings"),
    [
        ("model.gguf", {"dtype": "q4_k_m"}),
        ("model.gguf", {"dtype": "q4_0"}),
        ("model.pap", {"dtype": "q8"}),
        ("mlx", {"mlx_bits": 4}),
    ],
)
def test_slight_faults_in_a_quantised_file(tmp_path, tuned, target, settings):
    source, adapter = tuned
    torch.manual_seed(0)

    def plant(tensors):
        q, k, v = (tensors[f"model.layers.0.self_attn.{n}_proj.weight"] for n in "qkv")
        q *= 0.93
        k += torch.randn_like(k) * k.std() / 20
        v[5] = 0

    build(tmp_path, target, source=edited(source, tmp_path / "wrong", plant), **settings)
    found = checked(tmp_path, target, "tensors", source=source, **settings)
    assert found.figures["faulty_tensors"] == 3
    assert all(f"{name}_proj" in found.reason for name in "qkv")

    build(tmp_path, target, source=source, adapter=adapter, **settings)
    found = checked(tmp_path, target, "tensors", source=source, adapter=adapter, **settings)
    assert found.status == "passed"
    assert abs(found.figures["adapter_slope"] - 1) < 4 * found.figures["adapter_slope_error"] < 1
    build(tmp_path, target, source=source, **settings)
    found = checked(tmp_path, target, "tensors", source=source, adapter=adapter, **settings)
    assert found.figures["faulty_tensors"] == 2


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
    assert re.match(
        r"blk.\d.attn_[qk]\.", checked(tmp_path, "model.gguf", "tensors", **settings).reason
    )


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
    for built_from, status in ((source, "passed"), (tiny("llama"), "failed")):
        for name in verified_with(target):
            build(tmp_path, name, source=built_from)
        found = checked(tmp_path, target, "configuration", source=source)
        assert found.status == status
    assert "scaling" in found.reason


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
    block = "layers.1.block_sparse_moe.experts"
    wrong = edited(tiny("mixtral"), tmp_path / "wrong", swapping(f"{block}.0.", f"{block}.3."))
    settings = {"source": tiny("mixtral"), "dtype": "q8", "expert_group_size": 32}
    build(tmp_path, target, **settings | {"source": wrong})
    found = checked(tmp_path, target, "tensors", **settings)
    assert found.figures["faulty_tensors"] == 6
    assert re.match(r"l1\.moe\.exp[03]\.|blk\.1\..*\[[03]\]", found.figures["worst"][0]["name"])
    assert found.figures["worst"][0]["name"] in found.reason


def test_a_mistake_in_a_family_file_shows_in_the_logits(tmp_path, tiny, monkeypatch):
    def layer(c, number):
        other = {"ffn_gate": "ffn_up", "ffn_up": "ffn_gate"}
        return [replace(row, name=other.get(row.name, row.name)) for row in llama.layer(c, number)]

    monkeypatch.setattr(llama, "FAMILY", replace(llama.FAMILY, layer=layer))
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

    def tensor_check(folder):
        for name in verified_with(target):
            build(folder, name, **settings)
        return checked(folder, target, "tensors", **settings)

    assert tensor_check(tmp_path / "honest").status == "passed"
    monkeypatch.setattr(fp8, "_as_float32", lambda scales: np.ones(scales.shape, np.float32))
    found = tensor_check(tmp_path / "planted")
    assert found.figures["worst"][0]["name"] in found.reason


def shift(tokenizer):
    ids = tokenizer["model"]["vocab"]
    ids.update({token: number % (len(ids) - 1) + 1 for token, number in ids.items() if number})


@pytest.mark.parametrize("target", ["model.pap", "model.gguf", "model_tokenizer.bin"])
def test_shifted_vocabulary(tmp_path, tiny, target):
    needs_runtime(target)
    wrong = edited(tiny("llama"), tmp_path / "wrong", tokenizer=shift)
    document = verified(tmp_path, target, wrong, source=tiny("llama"), verify_memory="1MB")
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
    assert "has 1 of 9600 values beyond" in document["failure"]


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
