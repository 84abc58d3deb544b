"""Fitted files, as the workflow builds them and as llama.cpp runs them."""

import json
import re
import shutil

import numpy as np
import pytest
from calibrating import shuffled_text
from family_rows import SIZES
from gguf import GGUFReader
from models import reference_logits, tiny_model
from support import build, require, sha256, weightmill

from weightmill.errors import WeightmillError
from weightmill.runtime import llama_cpp


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A source, and the folder in which the command has built a fitted file from a text."""
    folder = tmp_path_factory.mktemp("fitted")
    tiny_model("llama", folder / "source", spread=0.06, tie_word_embeddings=True, **SIZES)
    lines = (json.dumps({"text": shuffled_text(100, seed)}) for seed in range(12))
    (folder / "texts.jsonl").write_text("\n".join(lines))
    settings = ("source=source", "dtype=fit-q4_k_m", "calibration=texts.jsonl")
    weightmill(folder, "build", "output/model.gguf", "--config", *settings)
    return folder


def fitted(made, folder, dtype, **settings):
    settings = {"source": made / "source", "calibration": made / "output/calibration", **settings}
    return build(folder, "model.gguf", dtype=dtype, **settings)


def types_of(path):
    return {tensor.name: tensor.tensor_type.name for tensor in GGUFReader(path).tensors}


def divergence(source, path):
    ids, logits = llama_cpp.evaluate(path, shuffled_text(45, seed=99))
    ours, true = (
        each - np.logaddexp.reduce(each, axis=1, keepdims=True)
        for each in (logits, reference_logits(source, ids))
    )
    return (np.exp(true) * (true - ours)).sum(axis=1).mean()


def test_it_is_no_larger_than_the_named_type_and_nearer_the_source(made, tmp_path):
    require("llama-results")
    source, ours = made / "source", made / "output/model.gguf"
    named = build(tmp_path, "model.gguf", source=source, dtype="q4_k_m")
    assert 0.98 * named.stat().st_size < ours.stat().st_size <= named.stat().st_size
    assert divergence(source, ours) < 0.7 * divergence(source, named)


def test_the_statistics_given_back_make_the_same_file(made, tmp_path):
    shutil.copytree(made / "output/calibration", tmp_path / "copy")
    again = fitted(made, tmp_path, "fit-q4_k_m", calibration=tmp_path / "copy")
    assert sha256(again) == sha256(made / "output/model.gguf")


@pytest.mark.parametrize("dtype", ["fit-2.6bpw", "fit-5bpw", "fit-700kB"])
def test_the_whole_file_is_within_the_size(made, tmp_path, dtype):
    path = fitted(made, tmp_path, dtype)
    weights = sum(int(tensor.n_elements) for tensor in GGUFReader(path).tensors)
    asked = {"fit-2.6bpw": 2.6 * weights / 8, "fit-5bpw": 5 * weights / 8}.get(dtype, 700_000)
    assert 0.97 * asked < path.stat().st_size <= asked


def test_the_least_size_is_named_before_any_work_and_can_be_built(made, tmp_path):
    text = {"source": made / "source", "calibration": made / "texts.jsonl"}
    with pytest.raises(WeightmillError, match="The least that can be reached") as refusal:
        build(tmp_path, "calibration", dtype="fit-1bpw", **text)
    assert not list(tmp_path.rglob("*.safetensors"))
    for least in re.findall(r"fit-[\d.]+(?:kB|bpw)", str(refusal.value))[1:]:
        assert "IQ1_S" in types_of(fitted(made, tmp_path, least)).values()


def test_the_rest_is_fitted_around_pins(made, tmp_path):
    path = fitted(made, tmp_path, "fit-q4_k_m", tensor_types="blk.0.ffn_up=f16,attn_k=q4_1")
    types = types_of(path)
    assert (types["blk.0.ffn_up.weight"], types["blk.1.attn_k.weight"]) == ("F16", "Q4_1")
    assert path.stat().st_size == pytest.approx((made / "output/model.gguf").stat().st_size, 0.02)


@pytest.mark.parametrize("change", [{"seed": 1}, {"intermediate_size": 512}])
def test_another_models_statistics_are_refused(made, tmp_path, change):
    other = tiny_model("llama", tmp_path / "other", tie_word_embeddings=True, **SIZES | change)
    with pytest.raises(WeightmillError, match="of another model"):
        fitted(made, tmp_path, "fit-q4_k_m", source=other)


def test_a_fitted_type_needs_calibration(made, tmp_path):
    with pytest.raises(WeightmillError, match="calibration=TEXT"):
        build(tmp_path, "model.gguf", source=made / "source", dtype="fit-q4_k_m")


def test_inspect_shows_types_and_costs(made):
    path = made / "output/model.gguf"
    found = json.loads(weightmill(made, "inspect", path, "--json").text)
    assert {row["name"]: row["encoding"].upper() for row in found["tensors"]} == types_of(path)
    index = json.loads((made / "output/calibration/statistics.json").read_text())
    for row in found["tensors"]:
        costs = index["entries"].get(row["name"], {"costs": {}})["costs"]
        assert row.get("cost") == pytest.approx(costs.get(row["encoding"]))
    shown = weightmill(made, "inspect", path).text
    assert re.search(r"token_embd.weight +\w+ +\[320, 256\] +cost \d", shown)
