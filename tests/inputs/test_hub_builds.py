"""Builds from a stand-in for the hub: what they download, and when they ask for nothing."""

import shutil

import fp8_models as fp8
import pytest
import torch
from checkpoint_forms import weights_of, with_weights
from input_forms import GRAPH, PAP, TOKENIZER, digests, for_targets
from mock_hub import serving
from support import build, weightmill

from weightmill.errors import WeightmillError

REPO, WEIGHTS = "acme/tiny", "model.safetensors"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with serving(tmp_path, monkeypatch) as hub:
        yield hub


def shards_downloaded(hub):
    return sorted(name for name in hub.downloads if name.endswith((".safetensors", ".bin")))


@for_targets()
def test_the_same_bytes_the_fewest_files_and_no_request_again(mill, hub, tmp_path, target):
    source = mill.copy_for(target, tmp_path)
    for name in ("pytorch_model.bin", "flax_model.msgpack", "README.md"):
        (source / name).write_text(name)
    commit = hub.publish(REPO, source)
    # A GGUF file is named after a hub id.
    expected = digests(mill.build(tmp_path / "local", target, source, model_name="tiny"))
    output = mill.build(tmp_path, target, REPO)
    assert digests(output) == expected
    assert commit in output.with_name(f"{target}.provenance.json").read_text()
    weights = [] if target in (GRAPH, TOKENIZER) else [WEIGHTS]
    assert [name for name in hub.downloads if not name.endswith(".json")] == weights

    hub.requests.clear()
    shutil.rmtree(output.parent)
    assert digests(mill.build(tmp_path, target, REPO)) == expected
    assert not hub.requests


def test_a_new_commit_is_built_only_after_a_refresh(mill, hub, tmp_path):
    old = mill.source("llama")
    new = with_weights(old, tmp_path / "new", {n: -t for n, t in weights_of(old).items()})
    first = hub.publish(REPO, old)
    before = digests(build(tmp_path, PAP, source=REPO))
    second = hub.publish(REPO, new)
    assert digests(build(tmp_path, PAP, source=REPO)) == before
    assert f"commit {second}, and was {first}" in weightmill(tmp_path, "refresh", REPO).text
    assert digests(build(tmp_path, PAP, source=REPO)) == digests(build(tmp_path, PAP, source=new))
    assert digests(build(tmp_path, PAP, source=REPO, revision=first)) == before


def test_a_refusal_downloads_no_weights(mill, hub, tmp_path):
    clean, extra = mill.source("llama"), {"score.weight": torch.ones(2, 64)}
    hub.publish(REPO, with_weights(clean, tmp_path / "source", weights_of(clean) | extra))
    with pytest.raises(WeightmillError, match=r"score\.weight"):
        build(tmp_path, PAP, source=REPO)
    assert shards_downloaded(hub) == []


def test_the_run_after_an_interrupted_download_finishes(mill, hub, tmp_path, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    hub.publish(REPO, mill.source("llama"))
    hub.cut.add(WEIGHTS)
    with pytest.raises(WeightmillError, match=r"download of model\.safetensors .* run again"):
        build(tmp_path, PAP, source=REPO)
    assert not (tmp_path / "output" / PAP).exists()
    hub.cut.clear()
    assert digests(build(tmp_path, PAP, source=REPO)) == digests(mill.clean(PAP))


def test_merged_and_experts_download_only_their_shards(hub, tmp_path):
    source = fp8.deepseek_checkpoint(tmp_path / "source")
    hub.publish(REPO, source)
    build(tmp_path, "merged", source=REPO, quantized=fp8.dropped_mtp(tmp_path / "int8", source))
    assert shards_downloaded(hub) == ["model-00005-of-00005.safetensors"]
    hub.downloads.clear()
    build(tmp_path, "experts", source=REPO, expert_layers="1")
    assert shards_downloaded(hub) == ["model-00003-of-00005.safetensors"]
