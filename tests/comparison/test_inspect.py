import argparse
import json
import os
import shutil

import numpy as np
import pytest
import torch
from adapters import tiny_adapter
from safetensors import safe_open
from safetensors.numpy import save_file
from support import VECTORS, build, weightmill
from whisper_models import tiny_whisper

from weightmill.cli import inspect
from weightmill.errors import WeightmillError

LLAMA = VECTORS / "llama-gqa/source"


@pytest.fixture
def show(capsys):
    def run(*arguments):
        parser = argparse.ArgumentParser()
        inspect.add_arguments(parser)
        capsys.readouterr()
        assert inspect.main(parser.parse_args(list(map(str, arguments)))) == 0
        text = capsys.readouterr().out
        return json.loads(text) if "--json" in arguments else text

    return run


def test_a_checkpoint_as_safetensors_lists_it(show):
    found = show(LLAMA, "--json")
    with safe_open(LLAMA / "model.safetensors", "pt") as file:
        tensors = {name: file.get_tensor(name) for name in file.offset_keys()}
    assert {row["name"]: row["shape"] for row in found["tensors"]} == {
        name: list(tensor.shape) for name, tensor in tensors.items()
    }
    assert found["elements"] == sum(tensor.numel() for tensor in tensors.values())
    assert found["tensor_bytes"] == sum(tensor.nbytes for tensor in tensors.values())
    assert found["metadata"] == json.loads((LLAMA / "config.json").read_bytes())
    assert {"model.pap", "model.gguf", "model.ncnn.bin"} <= set(found["targets"])
    assert not {"ggml-model.bin", "experts", "merged"} & set(found["targets"])
    assert "targets" not in show(LLAMA, "--json", "--no-targets")


def test_an_architecture_without_a_family(show):
    found = show(VECTORS / "fp8-mtp/source", "--json")
    assert (found["targets"], found["mtp_prefixes"]) == (["bf16", "merged"], ["model.layers.2."])
    assert "f8_e4m3" in found["encodings"]


def test_tensors_of_one_kind_share_a_line(show):
    text = show(VECTORS / "pap-native/source")
    line = next(line for line in text.splitlines() if "blocks.*.moe.experts.*.w1.weight" in line)
    assert line.endswith("72 tensors")
    assert "blocks.10.moe.experts.11.w1.weight" in show(VECTORS / "pap-native/source", "--all")


@pytest.mark.parametrize(
    ("target", "kind", "encoding"),
    [
        ("model.pap", "pap", "q8"),
        ("model.gguf", "gguf", "q8_0"),
        ("ggml-model.bin", "whisper", "q8_0"),
    ],
)
def test_a_file_is_known_by_its_content(tmp_path, show, target, kind, encoding):
    source = tiny_whisper(tmp_path / "source") if kind == "whisper" else LLAMA
    path = build(tmp_path, target, source=source, dtype="q8")
    renamed = shutil.copy(path, tmp_path / "model.safetensors")
    found = show(renamed, "--json")
    assert (found["format"], found["size"]) == (kind, path.stat().st_size)
    assert encoding in found["encodings"]
    assert f"{found['tokens']:,}" in show(path)
    assert "99999" not in show(path)  # a float32 is shown as it was meant


def test_the_other_outputs(tmp_path, show):
    names = ("model.ncnn.param", "model.ncnn.bin", "model_tokenizer.bin", "bf16")
    paths = [build(tmp_path, name, source=LLAMA) for name in names]
    paths.append(build(tmp_path, "experts", source=VECTORS / "experts/source"))
    kinds = [show(path).splitlines()[0].rpartition(": ")[2] for path in paths]
    assert kinds == ["ncnn", "ncnn", "ncnn tokenizer", "checkpoint", "experts"]
    on_disk = sum(path.stat().st_size for path in paths[-1].rglob("*") if path.is_file())
    assert show(paths[-1], "--json")["size"] == on_disk


def test_a_pickle_and_an_adapter(tmp_path, show):
    torch.save({"state_dict": {"a.weight": torch.ones(2, 3)}}, tmp_path / "last.pt")
    assert show(tmp_path / "last.pt", "--json")["elements"] == 6
    save_file({"m.lora_A.weight": np.ones((2, 3))}, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text('{"base_model_name_or_path": "/far/away"}')
    assert "/far/away" in show(tmp_path, "--json")["base_error"]


def test_an_adapter_has_the_targets_of_its_base(tmp_path, show):
    tiny_adapter(LLAMA, tmp_path, target_modules=["v_proj"])
    found = show(tmp_path, "--json")
    assert (found["format"], found["metadata"]["r"]) == ("adapter", 4)
    assert set(found["targets"]) == {*show(LLAMA, "--json")["targets"], "adapter.gguf"}
    assert "llama-gqa" in found["base"]


def test_text_from_files_cannot_steer_the_terminal(tmp_path, show):
    save_file({"\x1b]0;title\x07\x9b2J": np.ones(1)}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text('{"\\r": ["\\u202e", "\\ud800"], "eps": NaN}')
    for text in (show(tmp_path), json.dumps(show(tmp_path, "--json"), allow_nan=False)):
        assert text.replace("\n", "").isprintable()
        assert "title" in text


def test_refusals(tmp_path, show):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "empty").touch()
    (tmp_path / "cut.safetensors").write_bytes((LLAMA / "model.safetensors").read_bytes()[:-9])
    causes = {
        "pipe": "not a regular file",
        "empty": "none of the formats",
        "emptx": "Did you mean",
        "cut.safetensors": "truncated",
    }
    for name, cause in causes.items():
        with pytest.raises(WeightmillError, match=cause):
            show(tmp_path / name)


def test_the_command_leaves_nothing_behind(tmp_path):
    assert "can give" in weightmill(tmp_path, "inspect", LLAMA).text
    assert not list(tmp_path.iterdir())
