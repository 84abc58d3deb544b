import argparse
import json

import numpy as np
import pytest
import torch
from adapters import save_merged, tiny_adapter
from models import tiny_model
from planting import edited, in_fp8
from safetensors.numpy import load_file, save_file
from support import VECTORS, build, weightmill
from whisper_models import tiny_whisper

from weightmill.cli import diff

LLAMA = VECTORS / "llama-gqa/source"
NORM, UP = "model.norm.weight", "model.layers.0.mlp.up_proj.weight"


@pytest.fixture
def compare(capsys):
    def run(*arguments):
        parser = argparse.ArgumentParser()
        diff.add_arguments(parser)
        capsys.readouterr()
        status = diff.main(parser.parse_args(list(map(str, arguments))))
        printed = capsys.readouterr()
        return status, json.loads(printed.out) if "--json" in arguments else "".join(printed)

    return run


def test_added_removed_and_changed(tmp_path, compare):
    def change(tensors):
        tensors["extra.bias"] = torch.zeros(3)
        del tensors[NORM]
        tensors[UP] = tensors[UP].float() * 1.5
        tensors["model.embed_tokens.weight"] = tensors["model.embed_tokens.weight"][:7]
        name = "model.layers.0.input_layernorm.weight"
        tensors[name] = tensors[name].double()

    other = edited(LLAMA, tmp_path / "other", change, config=lambda c: c.update(rms_norm_eps=0.5))
    (other / "generation_config.json").write_text("{}")
    status, found = compare(LLAMA, other, "--json")
    assert (status, found["same"]) == (1, False)
    assert found["added"] == [{"name": "extra.bias", "encoding": "f32", "shape": [3]}]
    assert [row["name"] for row in found["removed"]] == [NORM]
    reshaped, scaled = found["changed"]
    assert reshaped["shapes"][1][0] == 7
    assert (scaled["name"], scaled["relative_change"]) == (UP, pytest.approx(0.5))
    assert [row["encodings"][1] for row in found["retyped"]] == ["f64"]
    assert [(row["name"], row["values"][1]) for row in found["settings"]] == [("rms_norm_eps", 0.5)]
    assert found["files"] == ["generation_config.json"]

    text = compare(LLAMA, other)[1]
    assert "50%" in next(line for line in text.splitlines() if UP in line)
    assert "Tensors: 2 changed, 1 retyped, 1 added, 1 removed" in text
    assert text.endswith("\nDifferent.\n")


@pytest.mark.parametrize("target", ["model.pap", "model.gguf", "model_tokenizer.bin", "bf16"])
def test_a_lossless_output_is_the_same_as_its_source(tmp_path, compare, target):
    output = build(tmp_path, target, source=LLAMA, dtype="f32")
    assert compare(LLAMA, output)[0] == compare(output, LLAMA)[0] == compare(output, output)[0] == 0


def test_across_formats(tmp_path, compare):
    for target in ("model.ncnn.bin", "model_tokenizer.bin", "model.ncnn.param"):
        graph = build(tmp_path, target, source=LLAMA)
    assert compare(graph, build(tmp_path, "model.pap", source=LLAMA, dtype="f32"))[0] == 0
    status, found = compare(
        graph, build(tmp_path, "model.gguf", source=LLAMA, dtype="q8"), "--json"
    )
    assert (status, found["formats"]) == (1, ["ncnn", "gguf"])
    assert not (found["added"] or found["removed"] or found["tokens"])
    assert 0.002 < found["relative_change"] < 0.01


def test_renumbered_tokens_are_no_change(tmp_path, compare):
    source = VECTORS / "pap-odd/source"
    status, found = compare(
        source, build(tmp_path, "model.pap", source=source, dtype="f32"), "--json"
    )
    assert (status, found["renumbered"]) == (0, True)


def test_two_outputs_that_differ_outside_their_tensors(tmp_path, compare):
    first = build(tmp_path / "a", "model.ncnn.param", source=LLAMA)
    other = edited(LLAMA, tmp_path / "other", config=lambda c: c.update(rms_norm_eps=0.5))
    status, text = compare(first, build(tmp_path / "b", "model.ncnn.param", source=other))
    assert status == 1
    assert "Other differences" in text


def test_other_tokens(tmp_path, compare):
    ours = build(tmp_path, "model_tokenizer.bin", source=LLAMA)
    status, text = compare(ours, VECTORS / "pap-odd/source")
    assert status == 1
    assert "the first at id 0" in text
    assert compare(ours, LLAMA)[1].startswith("Tokens: 352 unchanged.\nSame. The formats differ")


def test_nothing_to_compare_is_not_the_same(tmp_path, compare):
    tokenizer = build(tmp_path, "model_tokenizer.bin", source=LLAMA)
    experts = build(tmp_path, "experts", source=VECTORS / "experts/source")
    status, text = compare(tokenizer, experts)
    assert status == 2
    assert "neither tensors nor tokens" in text


def test_fp8_is_compared_by_its_values(tmp_path, compare):
    source = tiny_model("llama", tmp_path / "source")
    _, found = compare(source, in_fp8(source, tmp_path / "fp8"), "--json")
    assert not found["added"]
    assert all(0.01 < row["relative_change"] < 0.05 for row in found["changed"])
    assert {tuple(row["encodings"]) for row in found["changed"]} == {("f32", "f8_e4m3")}


def test_an_adapter_stands_for_its_base_with_it_merged(tmp_path, compare):
    base, adapter = tiny_model("llama", tmp_path / "base"), tmp_path / "adapter"
    merged = save_merged(tiny_adapter(base, adapter, target_modules=["v_proj"]), base, base / "m")
    _, found = compare(base, adapter, "--json")
    assert {row["name"].split(".")[-2] for row in found["changed"]} == {"v_proj"}
    assert not (found["added"] or found["removed"] or found["settings"] or found["files"])
    assert compare(adapter, merged, "--json")[1]["relative_change"] < 1e-6
    for target in ("model.gguf", "model.pap"):
        assert compare(build(tmp_path, target, source=adapter, dtype="f32"), adapter)[0] == 0

    tiny_adapter(base, tmp_path / "other", target_modules=["v_proj"], seed=1)
    base.rename(tmp_path / "gone")
    _, found = compare(adapter, tmp_path / "other", "--json")
    assert {row["name"].split(".")[-2] for row in found["changed"]} == {"lora_A", "lora_B"}
    status, text = compare(adapter, LLAMA)
    assert (status, "names the base" in text) == (2, True)


def test_two_spellings_of_one_checkpoint(tmp_path, compare):
    def strip(tensors):
        for name in list(tensors):
            tensors[name.removeprefix("transformer.")] = tensors.pop(name)

    source = tiny_model("gpt2", tmp_path / "source")
    assert compare(source, edited(source, tmp_path / "bare", strip))[0] == 0


def test_merged_experts_and_whisper(tmp_path, compare):
    source, quantized = VECTORS / "fp8-mtp/source", VECTORS / "fp8-mtp/quantized"
    merged = build(tmp_path, "merged", source=source, quantized=quantized)
    _, found = compare(quantized, merged, "--json")
    assert {row["name"][:15] for row in found["added"]} == {"model.layers.2."}
    assert not (found["changed"] or found["removed"])

    source = VECTORS / "experts/source"
    _, found = compare(source, build(tmp_path, "experts", source=source), "--json")
    assert (len(found["changed"]), found["added"], found["removed"]) == (18, [], [])

    source = tiny_whisper(tmp_path / "whisper")
    assert compare(source, build(tmp_path, "ggml-model.bin", source=source, dtype="f32"))[0] == 0


def test_names_cannot_steer_the_terminal_and_nan_is_json(tmp_path, compare):
    name = "\x1b[2J\u202eevil\nSame."
    first, second = tmp_path / "a.safetensors", tmp_path / "b.safetensors"
    save_file({name: np.ones(2, np.float32)}, first)
    save_file({name: load_file(first)[name] * np.nan}, second)
    assert "\\x1b[2J\\u202eevil\\nSame." in compare(first, second)[1]
    assert compare(first, second, "--json")[1]["changed"][0]["relative_change"] is None


def test_long_lists_are_cut(tmp_path, compare):
    first, second = tmp_path / "a.safetensors", tmp_path / "b.safetensors"
    save_file({}, first)
    save_file({f"t{n:02}": np.ones(1) for n in range(30)}, second)
    assert "and 10 more" in compare(first, second)[1]
    assert "t29" in compare(first, second, "--all")[1]


def test_exit_status_of_the_command(tmp_path):
    (tmp_path / "notes.txt").write_text("no weights")
    assert weightmill(tmp_path, "diff", LLAMA, LLAMA).text.endswith("\nSame.\n")
    other = VECTORS / "llama-mha/source"
    assert weightmill(tmp_path, "diff", LLAMA, other, check=False).returncode == 1
    for name, message in (("notes.txt", "none of the formats"), ("output/model.pap", "no folder")):
        result = weightmill(tmp_path, "diff", LLAMA, name, check=False)
        assert result.returncode == 2
        assert message in result.text
        assert "Traceback" not in result.text
