"""The proof of each family: a small model of transformers' own class, judged by llama.cpp."""

import copy
import functools
import json
import shutil
import subprocess
import warnings
from dataclasses import replace

import numpy as np
import pytest
from checkpoint_forms import opened
from family_rows import all_rows, use_judge
from gguf_files import tensors_of, write_gguf
from models import FAMILIES, TEXT
from planting import failed, judge, statuses
from safetensors.torch import load_file, save_file
from support import build, require, settings_for

from weightmill import losses
from weightmill.cli.main import main
from weightmill.comparison.changes import compare
from weightmill.comparison.summary import summarise
from weightmill.errors import WeightmillError
from weightmill.formats.gguf.mapping import draft_of, gguf_model
from weightmill.formats.inputs import Sources
from weightmill.models.reading import registry, weights

ROWS = all_rows()
WHOLE = [name for name, row in ROWS.items() if not row.variant]
BLOCK = 32


@pytest.fixture(scope="module")
def source_of(tmp_path_factory):
    """Each row's checkpoint, which the tests share and must not change."""

    @functools.cache
    def make(name):
        return ROWS[name].make(ROWS[name], tmp_path_factory.mktemp("family") / "source")

    return make


@pytest.fixture(scope="module")
def exact_of(source_of):
    """Each row's GGUF file at f32, shared likewise."""
    return functools.cache(lambda name: write_gguf(source_of(name), **ROWS[name].settings))


def error(row, source, path, **changes):
    ours, theirs = row.results(row, source, path, **changes)
    return np.abs(ours - theirs).max() / theirs.std()


def test_every_family_has_a_row():
    proved = {*FAMILIES, *(row.model_type.replace("-", "_") for row in ROWS.values())}
    assert proved >= set(registry.FAMILIES)


@pytest.mark.parametrize(
    ("name", "build_name"), [(name, each) for name, row in ROWS.items() for each in row.judges]
)
def test_llama_cpp_computes_what_transformers_does(
    source_of, exact_of, name, build_name, monkeypatch
):
    use_judge(monkeypatch, build_name)
    row, source, path = ROWS[name], source_of(name), exact_of(name)
    assert error(row, source, path) < row.tolerance
    for changes in row.shows if build_name == row.judges[0] else ():
        assert error(row, source, path, **changes) > 5 * row.tolerance, changes


@pytest.mark.parametrize("name", WHOLE)
def test_a_file_that_needs_a_newer_llama_cpp_says_so(source_of, name, capsys):
    row, source = ROWS[name], source_of(name)
    settings = settings_for(source.parent, source=source, **row.settings)
    with losses.accepting(losses.LOSSES):
        model = gguf_model(Sources(settings), settings)
    is_said = "newer than build 9222" in capsys.readouterr().err
    assert model.newer == is_said == ("9222" not in row.judges)


@pytest.mark.parametrize("name", WHOLE)
def test_the_config_alone_gives_the_files_tensors(source_of, name):
    checkpoint = opened(source_of(name))
    bare = replace(checkpoint, tensors={})
    with losses.accepting(losses.LOSSES):
        real = draft_of(checkpoint, checkpoint.tensors, task=ROWS[name].settings.get("task"))
        tasks = registry.family_of(checkpoint)[0].tasks
        task = "embed" if real.task == "embed" or "generate" not in tasks else "generate"
        expected = draft_of(bare, registry.expected_tensors(bare, task), task=task)
    layers = [{n: t.shape for n, t in f.tensors.items() if "blk." in n} for f in (real, expected)]
    assert layers[0] and layers[0] == layers[1]


@pytest.mark.parametrize("name", WHOLE)
def test_q4_k_m_has_the_tensors_of_llama_quantize(source_of, exact_of, name, tmp_path, monkeypatch):
    row, source, theirs = ROWS[name], source_of(name), tmp_path / "theirs.gguf"
    use_judge(monkeypatch, row.judges[0])
    exact = exact_of(name)
    command = [require("llama-quantize"), exact, theirs, "q4_k_m", "1"]
    subprocess.run(command, check=True, capture_output=True)
    ours = build(tmp_path, "model.gguf", source=source, dtype="q4_k_m", **row.settings)
    expected, found = tensors_of(theirs), tensors_of(ours)
    assert {n: t.tensor_type.name for n, t in found.items()} == {
        n: t.tensor_type.name for n, t in expected.items()
    }
    assert [n for n in found if found[n].data.tobytes() != expected[n].data.tobytes()] == []


def train(row, source, folder):
    """Save an adapter and its merge by PEFT, and return their folders."""
    import peft
    import torch
    import transformers

    if source.with_name("twin").exists():  # PEFT trains on transformers' layout
        source = source.with_name("twin")
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"):
        base = getattr(transformers, row.auto).from_pretrained(source, dtype=torch.float32)
        model = peft.get_peft_model(base, peft.LoraConfig(r=4, lora_alpha=6, **row.lora))
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.data += 0.05 * torch.randn_like(parameter)
        model.save_pretrained(folder / "adapter")
        merged = shutil.copytree(source, folder / "merged")
        model.merge_and_unload().save_pretrained(merged)
    return folder / "adapter", merged


@pytest.mark.parametrize("name", WHOLE)
def test_a_lora_gives_what_peft_merges(source_of, exact_of, name, tmp_path):
    row, source = ROWS[name], source_of(name)
    adapter, merged = train(row, source, tmp_path)
    ours = write_gguf(source, "adapted.gguf", adapter=adapter, **row.settings)
    plain, found = tensors_of(exact_of(name)), tensors_of(ours)
    expected = tensors_of(write_gguf(merged, **row.settings))
    assert found.keys() == expected.keys()
    for key, tensor in found.items():
        np.testing.assert_allclose(tensor.data, expected[key].data, atol=1e-5, err_msg=key)
    assert any(not np.array_equal(found[key].data, plain[key].data) for key in plain)


@pytest.mark.parametrize("name", WHOLE)
def test_fp8_gives_what_its_widened_weights_give(source_of, name, tmp_path):
    import torch

    row, source = ROWS[name], source_of(name)
    narrow, wide = (shutil.copytree(source, tmp_path / form) for form in ("fp8", "widened"))
    (shard,) = source.glob("*.safetensors")
    codes, values = load_file(shard), load_file(shard)
    for key, weight in values.items():
        in_layer = any(step.isdigit() for step in key.split(".")) and key.endswith(".weight")
        if in_layer and weight.ndim == 2 and not any(size % BLOCK for size in weight.shape):
            blocks = weight.unflatten(0, (-1, BLOCK)).unflatten(2, (-1, BLOCK))
            scales = blocks.abs().amax((1, 3), keepdim=True) / 440
            rounded = (blocks / scales).to(torch.float8_e4m3fn)
            codes[key], codes[f"{key}_scale_inv"] = rounded.view(weight.shape), scales[:, 0, :, 0]
            values[key] = (rounded.float() * scales).view(weight.shape).to(torch.bfloat16)
    assert len(codes) > len(values)
    save_file(codes, narrow / shard.name)
    save_file(values, wide / shard.name)
    (config,) = (p for p in (narrow / "config.json", narrow / "params.json") if p.exists())
    scheme = {"quant_method": "fp8", "weight_block_size": [BLOCK, BLOCK]}
    config.write_text(json.dumps(json.loads(config.read_text()) | {"quantization_config": scheme}))
    ours, theirs = (write_gguf(f, f"{f.name}.gguf", **row.settings) for f in (narrow, wide))
    assert ours.read_bytes() == theirs.read_bytes()


@pytest.mark.parametrize("name", WHOLE)
def test_any_value_of_any_key_is_converted_or_refused(source_of, name, monkeypatch):
    checkpoint, refused = opened(source_of(name)), 0
    with losses.accepting(losses.LOSSES):
        file = draft_of(checkpoint, checkpoint.tensors, task=ROWS[name].settings.get("task"))
    vocabulary = file.saved.vocabulary(file.tensors["token_embd.weight"].shape[0])
    monkeypatch.setattr(weights, "read_vocabulary", lambda *_: vocabulary)  # for speed
    values = [None, True, 0, 1, -1, 3, 1.5, 1e300, "", "yarn", [], [[1]], [1, 0], {}, {"0": 1}]
    for path in key_paths(checkpoint.config):
        for value in values:
            config = holder = copy.deepcopy(checkpoint.config)
            for key in path[:-1]:
                holder = holder[key]
            holder[path[-1]] = value
            try:
                with losses.accepting(losses.LOSSES):
                    draft_of(replace(checkpoint, config=config), checkpoint.tensors)
            except WeightmillError:
                refused += 1
            except Exception as crash:
                pytest.fail(f"{'.'.join(path)}={value!r}: {crash!r}")
    assert refused or not checkpoint.config


def key_paths(config):
    for key, value in config.items():
        yield (key,)
        if isinstance(value, dict) and key != "vision_config":
            yield from ((key, *rest) for rest in key_paths(value))


@pytest.mark.parametrize("name", WHOLE)
def test_inspect_and_diff(source_of, exact_of, name, tmp_path):
    row, source, exact = ROWS[name], source_of(name), exact_of(name)
    rounded = write_gguf(source, "q8.gguf", dtype="q8", **row.settings)
    assert summarise(str(exact), tmp_path, with_targets=False)["format"] == "gguf"
    offered = summarise(str(source), tmp_path, with_targets=True)["targets"]
    assert ("model.gguf" in offered) == ("accept" not in row.settings)
    same = compare(str(source), str(exact), tmp_path)
    assert same["same"], same
    assert same["unchanged"] > 0
    for first in (source, exact):
        assert 0 < compare(str(first), str(rounded), tmp_path)["relative_change"] < 0.01


@pytest.mark.parametrize("name", WHOLE)
def test_verification_passes(source_of, name, tmp_path, monkeypatch):
    use_judge(monkeypatch, ROWS[name].judges[0])
    settings = {"source": source_of(name), "dtype": "q8", **ROWS[name].settings}
    build(tmp_path, "model.gguf", **settings)
    document = judge(tmp_path, "model.gguf", **settings)
    assert not failed(document), document
    assert ("not run" in statuses(document).values()) == ("accept" in settings), document


@pytest.mark.parametrize(
    "name",
    ["roberta reranker", "qwen3 reranker", "t5", "smolvlm", "mistral_consolidated", "gpt_oss"],
)
def test_the_release_of_a_lora_passes_the_verify_command(source_of, name, tmp_path, capsys):
    require("llama-perplexity")
    source, text = source_of(name), tmp_path / "held-out.txt"
    text.write_text(TEXT * 2)
    adapter, _ = train(ROWS[name], source, tmp_path)
    given = {"source": source, "adapter": adapter, "quants": "q4_k_m", "evaluation": text}
    release = build(tmp_path, "release", **given, **ROWS[name].settings)
    assert main(["verify", str(release), f"--source={source}", f"--adapter={adapter}"]) == 0
    assert "passed every check" in capsys.readouterr().out
