"""`weightmill run`."""

import os
import re
import subprocess
import sys
from argparse import ArgumentParser

import numpy as np
import pytest
from models import NATIVE, tiny_model
from pap_files import STORED, edited
from support import ROOT, VECTORS, build
from tokenizers import Tokenizer

from weightmill.cli import run as command
from weightmill.errors import WeightmillError
from weightmill.runtime.generation import TextModel, as_text, generate, load
from weightmill.settings import EXAMPLE


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    return build(tmp_path_factory.mktemp("example"), "model.pap")


@pytest.fixture
def run(capsys):
    def printed(*arguments):
        parser = ArgumentParser()
        command.add_arguments(parser)
        capsys.readouterr()
        assert command.main(parser.parse_args(map(str, arguments))) == 0
        return capsys.readouterr()

    return printed


def process(*arguments, python=()):
    line = [sys.executable, *python, "-m", "weightmill", "run", *map(str, arguments)]
    return subprocess.run(line, capture_output=True, text=True, stdin=subprocess.DEVNULL)


def test_the_example_is_a_small_native_model_in_version_1(example):
    assert sum(path.stat().st_size for path in EXAMPLE.iterdir()) <= 2_000_000
    data = example.read_bytes()
    assert data[:12] == b"PAP1\1\0\0\0\1\0\0\0"
    assert set(data[64 : 64 + data[16]]) == {0, 1}
    assert NATIVE in (EXAMPLE / "config.json").read_text()


@pytest.mark.parametrize("dtype", ["f16", "q8"])
@pytest.mark.parametrize("prompt", ["Once upon a time", "Hello"])
def test_the_example_prints_english(tmp_path, run, dtype, prompt):
    out = run(build(tmp_path, "model.pap", dtype=dtype), "--prompt", prompt).out
    assert out.startswith(prompt)
    known = set(re.findall(r"[a-z]+", (ROOT / "examples" / "stories.txt").read_text().lower()))
    *words, _ = re.findall(r"[a-z]+", out.removeprefix(prompt).lower())
    assert len(set(words)) >= 15
    assert known.issuperset(words)


@pytest.mark.parametrize("name", ["version-1.pap", "version-2.pap", "version-2-sentencepiece.pap"])
def test_the_command_imports_neither_torch_nor_snakemake(run, name):
    arguments = (STORED / name, "--prompt", "the mill", "-n", 5)
    result = process(*arguments, python=["-X", "importtime"])
    assert result.returncode == 0, result.stderr
    assert result.stdout.splitlines() == run(*arguments).out.splitlines()
    imported = set(re.findall(r"\| +(\w+)", result.stderr))
    assert "numpy" in imported
    assert not imported & {"torch", "transformers", "snakemake", "pandas", "huggingface_hub"}


def test_the_output_is_the_prompt_and_transformers_greedy_continuation(tmp_path, run):
    import torch
    from transformers import AutoModelForCausalLM

    source, prompt = tiny_model("qwen3_moe", tmp_path / "source"), "The miller, café"
    tokenizer = Tokenizer.from_file(str(source / "tokenizer.json"))
    ids = tokenizer.encode(prompt).ids
    reference = AutoModelForCausalLM.from_pretrained(source)
    [expected] = reference.generate(torch.tensor([ids]), max_new_tokens=24, do_sample=False)
    assert len(expected) == len(ids) + 24
    path = build(tmp_path, "model.pap", source=source, dtype="f32")
    printed = run(path, "--prompt", prompt, "-n", 24)
    assert printed == (tokenizer.decode(expected.tolist()) + "\n", "")
    assert run(path, "--prompt", prompt, "-n", 0).out == prompt + "\n"


def test_sampling_follows_its_seed(example, run):
    def sampled(seed):
        return run(example, "--prompt", "The", "--temperature", 3, "--seed", seed, "-n", 20).out

    assert sampled(1) == sampled(1) != sampled(2)


def scripted(tokens, fed):
    """A model whose tokens are bytes, and which says these whatever it is fed."""
    script = iter(tokens)

    def feed(ids):
        fed.append(list(ids))
        return np.eye(256)[[next(script)]]

    return TextModel(feed, 99, None, lambda ids: bytes(ids).decode(errors="replace"), {0})


def test_each_token_is_fed_once_and_a_stop_token_ends_the_text():
    fed = []
    assert list(generate(scripted([7, 8, 0, 9], fed), [1, 2, 3], 10)) == [7, 8]
    assert fed == [[1, 2, 3], [7], [8]]


def test_a_character_is_printed_only_when_it_is_whole():
    pieces = as_text(scripted([], []), list(b"a"), "水é!".encode() + b"\xe6")
    assert list(pieces) == ["水", "é", "!", "\ufffd"]


def test_a_space_piece_after_the_prompt_keeps_its_space():
    model = load(STORED / "version-2-sentencepiece.pap")
    prompt, whole = model.encode("The miller"), model.encode("The miller weighs")
    assert "".join(as_text(model, prompt, whole[len(prompt) :])) == " weighs"


def test_a_full_context_stops_with_a_warning(example, run):
    printed = run(example, "--prompt", "Once upon a time", "-n", 999)
    assert "the context of 256 is full" in printed.err
    assert len(printed.out) > 256


def test_an_empty_prompt_starts_from_bos_if_there_is_one(example, run):
    assert len(run(STORED / "version-2.pap", "-n", 4).out) > 1
    with pytest.raises(WeightmillError, match="Give some text with --prompt"):
        run(example)


def test_a_terminal_gets_no_escape_sequence(example, run, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert run(example, "--prompt", "é\x1b[2J\tb", "-n", 0).out == "é\\x1b[2J\tb\n"


def test_refusals(tmp_path, example, run):
    def spoil(pap):
        pap.tensors["norm_final"].data = b"\xff" * len(pap.tensors["norm_final"].data)

    gguf = build(tmp_path, "model.gguf", source=VECTORS / "llama-mha" / "source")
    for path, prompt, message in [
        (tmp_path / "absent.pap", "a", r"absent\.pap is missing"),
        (EXAMPLE, "a", "is a checkpoint.* weightmill build output/model.pap"),
        (gguf, "a", "llama-cli -m FILE"),
        (ROOT / "pyproject.toml", "a", "none of the formats"),
        (example, "~" * 257, "has 257 tokens, and the model's context holds 256"),
        (example, os.fsdecode(b"\xff"), "not valid UTF-8"),
        (edited(example, tmp_path, spoil), "a", "computes NaN"),
    ]:
        with pytest.raises(WeightmillError, match=message):
            run(path, "--prompt", prompt)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--prompt", "~" * 300], "The prompt has 300 tokens"),
        (["-n", "-1"], "'-1' is not a whole number"),
        (["--temperature", "nan"], "'nan' is not a number"),
    ],
)
def test_an_error_is_a_plain_message_on_standard_error(example, arguments, message):
    result = process(example, *arguments)
    assert result.returncode != 0
    assert result.stdout == ""
    assert message in result.stderr
    assert "Traceback" not in result.stderr
