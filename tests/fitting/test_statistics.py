"""The statistics, against transformers with the whole model in memory."""

import json
import weakref

import numpy as np
import pytest
import torch
import transformers
from adapters import save_merged, tiny_adapter
from calibrating import calibrated, step_and_job
from family_rows import all_rows
from fp8_models import files_of, quantize_to_fp8
from gguf import GGMLQuantizationType, dequantize
from models import tiny_model

from weightmill.errors import WeightmillError
from weightmill.fitting import layers, network, rounds
from weightmill.fitting.watching import PRODUCT, Use
from weightmill.formats import statistics as folders
from weightmill.formats.gguf import allocation
from weightmill.tensors.recipes.fitted import fit


@pytest.fixture(autouse=True)
def few_types(monkeypatch):
    monkeypatch.setattr(allocation, "_LARGE_BLOCKS", ())


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny_model("llama", tmp_path_factory.mktemp("llama"), num_hidden_layers=3)


def ids_of(step):
    return torch.tensor(np.frombuffer(step.ids, np.int32).reshape(-1, step.chunk), dtype=torch.long)


def test_the_sums_are_those_of_plain_autograd(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(network, "_fastest_type", lambda _: torch.float32)
    step, job = step_and_job(tmp_path, llama)
    ids, ours = ids_of(step), network.Network(json.loads(step.config), step.weights, "cpu")
    rounds.Round(ours, job.scratch, 0, 1, lambda _: None).run(ids)
    found = rounds.read_sums(job.scratch, 1, ours.device)

    model, seen = transformers.AutoModelForCausalLM.from_pretrained(llama), []
    module = "model.layers.1.mlp.down_proj"
    model.get_submodule(module).register_forward_hook(lambda _, x, y: seen.extend([x[0], y]))
    logits = model(ids).logits.flatten(0, 1)
    draws = torch.rand(len(logits), 1, generator=torch.Generator().manual_seed(0))
    labels = (logits.softmax(1).cumsum(1) < draws).sum(1)
    loss = torch.nn.functional.cross_entropy(logits, labels, reduction="sum")
    x, g = seen[0].detach().flatten(0, 1), torch.autograd.grad(loss, seen[1])[0].flatten(0, 1)
    sums = found[Use(f"{module}.weight", PRODUCT)]
    expected = torch.einsum("tr,ti,tj->ij", g * g, x, x)
    assert (sums.products[0, 0] - expected).tril().norm() < 1e-3 * expected.norm()
    assert torch.allclose(sums.rows[0], torch.einsum("tr,ti->r", g * g, x * x), rtol=1e-2)


def test_a_cost_foretells_the_divergence(llama, tmp_path):
    step, job = step_and_job(tmp_path, llama, words=800)
    step.run(job)
    statistics = folders.read_statistics(job.folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(llama).requires_grad_(False)
    before = model(ids_of(step)).logits.log_softmax(2)
    modules = {"token_embd": "model.embed_tokens", "output": "lm_head"}
    modules |= {"blk.0.attn_output": "model.layers.0.self_attn.o_proj"}
    modules |= {"blk.2.ffn_gate": "model.layers.2.mlp.gate_proj"}
    for name, module in modules.items():
        weight = model.get_submodule(module).weight
        [(_, feedback)], kept = statistics.runs(f"{name}.weight"), weight.clone()
        data = fit(kept.numpy(), "q5_0", feedback)
        weight.copy_(torch.from_numpy(dequantize(data, GGMLQuantizationType.Q5_0)))
        after = model(ids_of(step)).logits.log_softmax(2)
        weight.copy_(kept)
        divergence = (before.exp() * (before - after)).sum(2).mean().item()
        assert 0.4 < divergence / statistics.index.entries[f"{name}.weight"].costs["q5_0"] < 1.6


@pytest.mark.parametrize(
    "name",
    [
        *("gemma3 nested", "mistral_consolidated", "deepseek_v3", "gpt_oss"),
        *("qwen3_5_moe_text", "granitemoehybrid", "lfm2", "llama4_text"),
    ],
)
def test_every_matrix_of_the_file_is_found(name, tmp_path):
    row = all_rows()[name]
    index = calibrated(tmp_path, row.make(row, tmp_path / "source")).index
    # llama.cpp multiplies by this one from the other side.
    assert {name for name in index.shapes if "attn_k_b" not in name} == index.entries.keys()
    assert all(0 < e.costs["q8_0"] < e.costs["iq4_nl"] for e in index.entries.values())


def test_transposed_weights_and_a_tied_head(tmp_path):
    index = calibrated(tmp_path, tiny_model("gpt2", tmp_path / "source")).index
    assert index.shapes.keys() == index.entries.keys()


@pytest.mark.parametrize(("needed", "factors"), [(0.01, 4), (100, 1)])
def test_experts_that_see_few_tokens_share_a_factor(tmp_path, monkeypatch, needed, factors):
    monkeypatch.setattr(rounds, "_TOKENS_FOR_A_COLUMN", needed)
    index = calibrated(tmp_path, tiny_model("mixtral", tmp_path / "source")).index
    runs = index.entries["blk.1.ffn_down_exps.weight"].runs
    assert (len({run.factor for run in runs}), len({run.weights for run in runs})) == (factors, 4)


def test_an_adapter_and_fp8_give_the_statistics_of_their_values(llama, tmp_path):
    def cost(name, source, **given):
        entries = calibrated(tmp_path / name, source, **given).index.entries
        return sum(entry.costs["q5_0"] for entry in entries.values())

    adapted = tiny_adapter(llama, tmp_path / "adapter", target_modules="all-linear")
    merged = save_merged(adapted, llama, tmp_path / "merged")
    base, tuned = cost("a", llama), cost("b", llama, adapter=tmp_path / "adapter")
    assert tuned == pytest.approx(cost("c", merged), rel=0.02)
    assert tuned != pytest.approx(base, rel=0.02)
    assert cost("d", quantize_to_fp8(llama, tmp_path / "fp8")) == pytest.approx(base, rel=0.2)


def test_no_two_layers_are_in_memory_together(llama, tmp_path, monkeypatch):
    read, held, most = network.Network.read, [], []

    def counting(self, number):
        most.append(sum(each() is not None for each in held))
        weights = read(self, number)
        if number != network.ENDS:
            held.append(weakref.ref(max(weights.values(), key=torch.numel).untyped_storage()))
        return weights

    monkeypatch.setattr(network.Network, "read", counting)
    calibrated(tmp_path, llama)
    assert len(held) >= 9
    assert max(most) == 0


@pytest.mark.parametrize(
    ("owner", "method", "calls"), [(rounds._Sums, "save", 6), (layers.Layer, "entry", 12)]
)
def test_a_killed_run_goes_on_to_the_same_files(llama, tmp_path, monkeypatch, owner, method, calls):
    monkeypatch.setattr(rounds, "CPU_ROUND_TOKENS", 256)
    whole, real, made = calibrated(tmp_path / "whole", llama), getattr(owner, method), []

    def dying(*args):
        made.append(None)
        if len(made) == calls:
            raise KeyboardInterrupt
        return real(*args)

    monkeypatch.setattr(owner, method, dying)
    with pytest.raises(KeyboardInterrupt):
        calibrated(tmp_path / "killed", llama)
    resumed = calibrated(tmp_path / "killed", llama)
    again = len(made) - calls
    assert files_of(resumed.folder) == files_of(whole.folder)
    calibrated(tmp_path / "counted", llama)
    assert again < len(made) - calls - again


@pytest.mark.parametrize(
    ("given", "message"),
    [({"words": 20}, "too short"), ({"device": "cuda:7"}, "cannot compute on device=cuda:7")],
)
def test_refusals(llama, tmp_path, given, message):
    with pytest.raises(WeightmillError, match=message):
        calibrated(tmp_path, llama, **given)
