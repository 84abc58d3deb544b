"""Embedders, rerankers, T5 and projectors, and the types that an importance matrix steers."""

import functools
import json

import numpy as np
import pytest
from family_rows import SIZES, all_rows
from gguf_files import tensors_of
from gguf_sources import entries_for, write_matrix
from models import tiny_model
from planting import check, checked, edited, failed, judge, seeing_model, statuses, verified
from support import build, require

from weightmill.models.heads import pooling
from weightmill.verification.document import outcome
from weightmill.verification.logits import LIMITS, UNLIMITED
from weightmill.verification.tasks import check_scores

ROWS = all_rows()


@pytest.fixture(scope="module")
def source_of(tmp_path_factory):
    return functools.cache(lambda name: ROWS[name].make(ROWS[name], tmp_path_factory.mktemp("row")))


def negating(*endings):
    return lambda tensors: [t.neg_() for name, t in tensors.items() if name.endswith(endings)]


@pytest.mark.parametrize(
    ("name", "task", "tensor"),
    [
        ("bert", "embeddings", "1.output.LayerNorm.weight"),
        ("roberta reranker", "scores", "out_proj.weight"),
        ("t5", "generation", "decoder.final_layer_norm.weight"),
    ],
)
def test_the_result_of_the_task_is_checked(tmp_path, source_of, name, task, tensor):
    require("llama-embedding")
    settings = {"source": source_of(name), "dtype": "q8", **ROWS[name].settings}
    build(tmp_path, "model.gguf", **settings)
    assert checked(tmp_path, "model.gguf", task, **settings).status == "passed"
    wrong = edited(source_of(name), tmp_path / "wrong", negating(tensor))
    build(tmp_path, "model.gguf", **settings | {"source": wrong, "dtype": "f16"})
    assert checked(tmp_path, "model.gguf", task, **settings).status == "failed"


def test_a_pooling_that_our_reader_mistakes(tmp_path, source_of, monkeypatch):
    require("llama-embedding")
    source = edited(source_of("bert"), tmp_path / "source")
    (source / "1_Pooling").mkdir(exist_ok=True)
    (source / "1_Pooling/config.json").write_text('{"pooling_mode_cls_token": true}')
    kinds = (("", "Transformer"), ("1_Pooling", "Pooling"))
    modules = [{"path": path, "type": f"sentence_transformers.models.{k}"} for path, k in kinds]
    (source / "modules.json").write_text(json.dumps(modules))
    for status in ("passed", "failed"):
        build(tmp_path / status, "model.gguf", source=source)
        assert (
            checked(tmp_path / status, "model.gguf", "embeddings", source=source).status == status
        )
        monkeypatch.setattr(pooling, "modules_of", lambda checkpoint: [])


def test_scores_keep_their_order_unless_they_are_nearly_tied():
    def faults(expected, found, limits=LIMITS["f16"]):
        return check_scores("abc", np.c_[expected], np.c_[found], limits).faults

    assert not faults([1, 1.004, 3], [1.005, 1, 3])
    assert faults([1, 2, 3], [1, 2, 3.011])
    assert "'a' ranks above 'b'" in faults([1, 1.012, 3], [1.007, 1.005, 3])[0]
    assert not faults([1, 2, 3], [3, 2, 1], UNLIMITED)
    assert faults([1, 2, 3], [1, 2, np.nan], UNLIMITED)


def test_projector(tmp_path):
    source = seeing_model(tmp_path / "source")
    require("llama-mtmd-cli")
    document = verified(tmp_path, "mmproj.gguf", source=source, dtype="q8")
    assert statuses(document) == dict.fromkeys(("tensors", "configuration", "picture"), "passed")
    wrong = edited(
        source,
        tmp_path / "wrong",
        negating("post_layernorm.weight"),
        preprocessor_config=lambda config: config.update(image_std=[0.5, 0.5, 0.25]),
    )
    document = verified(tmp_path, "mmproj.gguf", wrong, source=source)
    assert failed(document) == {"tensors", "configuration", "picture"}
    assert "image_std[2] is 0.25" in document["failure"]


@pytest.fixture(scope="module")
def steered(tmp_path_factory):
    """A model wide enough for K-quants, and a matrix whose columns differ ten thousandfold."""
    folder = tmp_path_factory.mktemp("steered")
    sizes = {**SIZES, "num_hidden_layers": 1, "num_key_value_heads": 1}
    source = tiny_model("llama", folder / "source", spread=0.06, **sizes)
    exact = build(folder, "model.gguf", source=source, dtype="f32")
    shapes = {name: held.data.shape for name, held in tensors_of(exact).items()}
    return {
        "source": source,
        "imatrix": write_matrix(folder / "m.gguf", entries_for(shapes)),
    }, exact


@pytest.mark.parametrize("dtype", ["q4_k_m", "q5_1"])
def test_a_matrix_hides_no_fault(tmp_path, steered, dtype):
    settings = {**steered[0], "dtype": dtype}
    build(tmp_path, "model.gguf", **settings)
    assert checked(tmp_path, "model.gguf", "tensors", **settings).status == "passed"
    up = "model.layers.0.mlp.up_proj.weight"
    wrong = edited(settings["source"], tmp_path / "wrong", lambda tensors: tensors[up].div_(0.93))
    found = checked(tmp_path, "model.gguf", "tensors", **settings | {"source": wrong})
    assert found.figures["faulty_tensors"] == 1


def test_a_gguf_source_is_its_own_reference(tmp_path, steered):
    require("llama-results")
    settings, exact = steered
    document = verified(tmp_path, "model.gguf", source=exact, dtype="q4_k_m")
    assert set(statuses(document).values()) == {"passed"}
    assert check(document, "logits")["figures"]["reference"] == "llama.cpp on the source GGUF"
    wrong = edited(settings["source"], tmp_path / "wrong", negating("model.norm.weight"))
    build(tmp_path, "model.gguf", source=wrong, dtype="f16")
    assert checked(tmp_path, "model.gguf", "logits", source=exact).status == "failed"


def test_a_loss_is_never_passed_in_silence(tmp_path, source_of):
    """llama.cpp gives every token the first type, and the reference does not follow it."""
    require("llama-embedding")
    source = source_of("bert reranker")
    accepted = verified(tmp_path, "model.gguf", source=source, accept="token_types")
    assert outcome(accepted) == "incomplete (not run: scores); accepted: token_types"
    assert "departs from the source" in check(accepted, "scores")["reason"]
    unsaid = judge(tmp_path, "model.gguf", source=source)
    assert (failed(unsaid), unsaid["accepted"]) == ({"scores"}, {})
    assert "accept=token_types" in check(unsaid, "losses")["reason"]
