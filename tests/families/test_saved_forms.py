"""The tensors say what a checkpoint is, whoever saved them."""

import functools
import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from checkpoint_forms import edit_json, opened, weights_of, with_weights
from family_rows import PROMPT, all_rows, use_judge
from gguf_files import fields_of, write_gguf
from models import CONFIGS, tiny_model
from support import build

from weightmill.formats.gguf.mapping import draft_of
from weightmill.models.reading.from_mlx import from_mlx
from weightmill.models.reading.linears import linear_layers
from weightmill.runtime import llama_cpp
from weightmill.sources.checkpoints.plain import plain_weights

ROWS = all_rows()
NARROW = {"gpt_neox": {"intermediate_size": 1024}, "granitemoehybrid": {"mamba_n_groups": 1}}


@pytest.fixture(scope="module")
def source_of(tmp_path_factory):
    @functools.cache
    def make(name):
        folder = tmp_path_factory.mktemp("saved") / "source"
        if name in CONFIGS:
            return tiny_model(name, folder)
        row = replace(
            ROWS[name], config={**ROWS[name].config, **NARROW.get(ROWS[name].model_type, {})}
        )
        return row.make(row, folder)

    return make


def placed(checkpoint, tensors):
    file = draft_of(checkpoint, tensors)
    file.saved.finish(320)
    return {n: np.concatenate([p.load().ravel() for p in t.parts]) for n, t in file.tensors.items()}


@pytest.mark.parametrize(
    "name",
    ["qwen3_5", "qwen3_next", "lfm2_moe", "gpt2", "gpt_neox", "granitemoehybrid without either"],
)
def test_floats_that_mlx_holds_are_those_of_the_source(source_of, name, tmp_path):
    source = opened(source_of(name))
    folder = opened(build(tmp_path, "mlx", source=source_of(name), mlx_bits=16))
    expected = placed(source, source.tensors)
    found = placed(folder, from_mlx(folder, plain_weights(folder)))
    assert found.keys() == expected.keys()
    for key, values in expected.items():
        np.testing.assert_allclose(found[key], values, atol=3e-7, err_msg=key)


@pytest.mark.parametrize("target", ["model.gguf", "model.pap", "mlx/model.safetensors"])
def test_a_vocab_size_from_before_a_resize(source_of, target, tmp_path):
    clean = source_of("llama")
    stale = with_weights(clean, tmp_path / "stale", weights_of(clean))
    edit_json(stale / "config.json", lambda config: config.update(vocab_size=300))
    name, *inside = target.split("/")
    ours, theirs = (
        build(tmp_path / f"of-{s.name}", name, source=s, model_name="Tiny") for s in (stale, clean)
    )
    assert ours.joinpath(*inside).read_bytes() == theirs.joinpath(*inside).read_bytes()
    assert not inside or json.loads((ours / "config.json").read_text())["vocab_size"] == 320


@pytest.mark.parametrize(("name", "own"), [("qwen2", "model."), ("bert", "")])
def test_a_model_that_a_trainer_held_in_an_attribute(source_of, name, own, tmp_path):
    clean = source_of(name)
    state = {"net." + key.removeprefix(own): each for key, each in weights_of(clean).items()}
    held = with_weights(clean, tmp_path / "held", state)
    if name == "bert":
        (held / "1_Pooling").mkdir(exist_ok=True)
        (held / "1_Pooling/config.json").write_bytes((clean / "1_Pooling/config.json").read_bytes())
    assert write_gguf(held).read_bytes() == write_gguf(clean).read_bytes()


def test_the_linear_layers_of_a_hybrid_mixture(source_of):
    checkpoint = opened(source_of("qwen3_5_moe"))
    found = linear_layers(checkpoint, checkpoint.tensors)
    plain = {name.split(".")[-2] for name in checkpoint.tensors.keys() - found.kept}
    assert plain == {
        *("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"),
        *("in_proj_qkv", "in_proj_z", "out_proj"),
    }
    assert all(name in found.kept for name in checkpoint.tensors if "visual" in name)


def test_nemotrons_mtp_layer_is_carried_and_changes_no_logit(source_of, tmp_path, monkeypatch):
    plain = source_of("nemotron_h with experts")
    state = weights_of(plain)
    for old, new in (
        ("backbone.layers.2.", "mtp.layers.0."),
        ("backbone.layers.3.", "mtp.layers.1."),
    ):
        state |= {k.replace(old, new): v.clone() for k, v in state.items() if k.startswith(old)}
    for norm in ("0.enorm", "0.hnorm", "1.final_layernorm"):
        state[f"mtp.layers.{norm}.weight"] = torch.ones(256)
    state["mtp.layers.0.eh_proj.weight"] = torch.ones(256, 512)
    path = write_gguf(with_weights(plain, tmp_path / "drafting", state))
    assert fields_of(path)["nemotron_h_moe.nextn_predict_layers"] == 1
    use_judge(monkeypatch, "current")
    ours, without = (llama_cpp.evaluate(each, PROMPT)[1] for each in (path, write_gguf(plain)))
    np.testing.assert_array_equal(ours, without)
