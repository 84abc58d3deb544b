"""keep_source=false, against a stand-in for the hub."""

import json
import os
import signal
import subprocess
import threading
from collections import Counter

import fp8_models as fp8
import pytest
import torch
from checkpoint_forms import weights_of, with_weights
from mock_hub import serving
from models import tiny_model
from packed_models import PACKINGS, repacked
from projects import assert_published, refusal
from safetensors.torch import save_file
from support import build, command, finish, plan, sha256, snakemake, start

from weightmill.errors import WeightmillError
from weightmill.sources.hub.cache import hub_cache
from weightmill.store.collect import size_of

REPO, SHARDS = "acme/tiny", 40
STREAMED = {"source": REPO, "keep_source": False}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with serving(tmp_path, monkeypatch) as hub:
        yield hub


def sharded(source, count):
    """The same checkpoint in shards of about one size, whose ends fall inside layers."""
    tensors = weights_of(source)
    (source / "model.safetensors").unlink()
    total, before, shards = sum(t.nbytes for t in tensors.values()), 0, {}
    for name, tensor in tensors.items():
        file = f"model-{before * count // total + 1:05}-of-{count:05}.safetensors"
        shards.setdefault(file, {})[name] = tensor
        before += tensor.nbytes
    for file, members in shards.items():
        save_file(members, source / file, {"format": "pt"})
    index = {"weight_map": {name: file for file in shards for name in shards[file]}}
    (source / "model.safetensors.index.json").write_text(json.dumps(index))
    return source


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 14}
    return sharded(tiny_model("llama", tmp_path_factory.mktemp("many") / "model", **sizes), SHARDS)


def fetched(hub):
    return Counter(name for name in hub.downloads if name.endswith(".safetensors"))


def once_each(source):
    return {path.name: 1 for path in source.glob("*.safetensors")}


def tensors_of(output):
    return json.loads(output.with_name(f"{output.name}.provenance.json").read_text())["inputs"][
        "source"
    ]["tensors"]


def test_forty_shards_pass_through_a_small_disk(hub, source, tmp_path):
    hub.publish(REPO, source)
    settings = {"dtype": "q4_k_m", "model_name": "tiny"}
    sizes, done = [], threading.Event()

    def watch():
        while not done.wait(0.002):
            sizes.append(size_of(tmp_path))

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        output = build(tmp_path, "model.gguf", keep_parts=False, **STREAMED, **settings)
    finally:
        done.set()
        watcher.join()
    assert len(once_each(source)) == SHARDS and fetched(hub) == once_each(source)
    assert output.stat().st_size < max(sizes) < 0.45 * size_of(source)
    assert not list(tmp_path.rglob("*.safetensors"))
    local = build(tmp_path / "local", "model.gguf", source=source, **settings)
    assert sha256(output) == sha256(local) and tensors_of(output) == tensors_of(local)

    hub.requests.clear()
    build(tmp_path, "model.gguf", keep_parts=False, **STREAMED, **settings)
    assert not hub.requests


def test_a_run_fetches_each_shard_once_for_all_its_targets_and_resumes(hub, tmp_path):
    source = sharded(tiny_model("llama", tmp_path / "source", num_hidden_layers=4), 8)
    hub.publish(REPO, source)
    targets = ["output/model.pap", "output/bf16", "output/mlx"]
    names = sorted(once_each(source))
    hub.held[names[5]] = threading.Event()
    line = command(tmp_path, *targets, **STREAMED)
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(line, start_new_session=True, **quiet) as process:
        while not hub.is_holding.wait(0.1):
            assert process.poll() is None
        os.killpg(process.pid, signal.SIGKILL)
    hub.downloads.clear()
    hub.held.pop(names[5]).set()

    jobs = snakemake(tmp_path, *targets, **STREAMED).jobs
    assert set(names[6:]) <= set(fetched(hub)) <= set(names[3:])
    assert all(fetched(hub)[name] == 1 for name in names[6:])
    assert jobs["stream_source"] == 3 and not jobs["serialize_weights"]
    assert not list(hub_cache().rglob("*.safetensors")) and not list(tmp_path.glob("*/*/shards"))
    for name in ("model.pap", "bf16"):
        local = build(tmp_path / "local", name, source=source)
        assert assert_published(tmp_path / "output" / name) == assert_published(local)
    hub.requests.clear()
    assert "Nothing to be done" in snakemake(tmp_path, *targets, **STREAMED).text
    assert not hub.requests


@pytest.mark.parametrize("target", ["bf16", "experts"])
def test_tensors_whose_parts_lie_in_several_shards(hub, tmp_path, target):
    tensors = fp8.load(fp8.deepseek_checkpoint(tmp_path / "source"))
    for path in (tmp_path / "source").glob("model*"):
        path.unlink()
    save_file(dict(sorted(tensors.items())), tmp_path / "source/model.safetensors")
    hub.publish(REPO, source := sharded(tmp_path / "source", 23))
    output = build(tmp_path, target, **STREAMED)
    assert set(fetched(hub).values()) == {1}
    local = build(tmp_path / "local", target, source=source)
    assert assert_published(output) == assert_published(local)


@pytest.mark.parametrize("kind", ["nf4-double", "gptq4-sym", "w4a16"])
def test_packed_weights_whose_parts_lie_in_several_shards(hub, tmp_path, kind):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1}
    repacked(tiny_model("llama", tmp_path / "clean", **sizes), tmp_path / "source", *PACKINGS[kind])
    hub.publish(REPO, source := sharded(tmp_path / "source", 9))
    settings = {"dtype": "q4_0", "model_name": "tiny"}
    output = build(tmp_path, "model.gguf", **settings, **STREAMED)
    assert set(fetched(hub).values()) == {1}
    assert sha256(output) == sha256(
        build(tmp_path / "local", "model.gguf", source=source, **settings)
    )


def test_an_adapter_and_every_type_of_a_release_take_one_pass(hub, source, tmp_path):
    hub.publish(REPO, source)
    stem = "base_model.model.model.layers.3.mlp.up_proj"
    (adapter := tmp_path / "adapter").mkdir()
    factors = {"lora_A": torch.full((2, 256), 0.1), "lora_B": torch.full((256, 2), 0.1)}
    save_file(
        {f"{stem}.{k}.weight": v for k, v in factors.items()}, adapter / "adapter_model.safetensors"
    )
    (adapter / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 2}))
    output = build(tmp_path, "model.pap", adapter=adapter, **STREAMED)
    assert sha256(output) == sha256(
        build(tmp_path / "local", "model.pap", source=source, adapter=adapter)
    )
    hub.downloads.clear()
    release = build(tmp_path, "release", quants="q8,q4_0", evaluation="none", **STREAMED)
    assert fetched(hub) == once_each(source) and len(list(release.glob("*.gguf"))) == 2


def test_a_head_that_differs_from_its_tied_embedding_is_kept(hub, tmp_path):
    tied = tiny_model("llama", tmp_path / "tied", tie_word_embeddings=True)
    weights = weights_of(tied)
    weights["lm_head.weight"] = -weights["model.embed_tokens.weight"]
    hub.publish(REPO, source := sharded(with_weights(tied, tmp_path / "source", weights), 3))
    local = build(tmp_path / "local", "model.pap", source=source)
    assert sha256(build(tmp_path, "model.pap", **STREAMED)) == sha256(local)


def test_a_shard_without_the_hubs_hash_is_refused_and_nothing_is_made_of_it(hub, source, tmp_path):
    hub.publish(REPO, source)
    name = sorted(once_each(source))[3]
    data = (source / name).read_bytes()
    hub.garbled[name] = data[:-1] + bytes([data[-1] ^ 1])
    with pytest.raises(WeightmillError, match=f"{name} .* does not have the hash"):
        build(tmp_path, "model.pap", **STREAMED)
    del hub.garbled[name]
    local = build(tmp_path / "local", "model.pap", source=source)
    assert sha256(build(tmp_path, "model.pap", **STREAMED)) == sha256(local)


def test_a_part_that_is_lost_before_the_link_fetches_only_its_shard(hub, source, tmp_path):
    hub.publish(REPO, source)
    job = start(tmp_path, "model.pap", **STREAMED)
    plan(job)
    next(job.steps.glob("serialize_weights-*00007*.part")).resolve().unlink()
    hub.downloads.clear()
    local = build(tmp_path / "local", "model.pap", source=source)
    assert sha256(finish(job, [])) == sha256(local) and len(fetched(hub)) == 1


def test_what_needs_the_whole_source_says_so_before_any_download(hub, source, tmp_path):
    hub.publish(REPO, source)
    (text := tmp_path / "text.txt").write_text("Once upon a time. " * 500)
    result = snakemake(tmp_path, "output/model.pap.verify.json", check=False, **STREAMED)
    assert "Verification needs the whole source" in refusal(result)
    for target, settings in (("calibration", {}), ("model.gguf", {"dtype": "q4_k_m"})):
        with pytest.raises(WeightmillError, match="needs the whole source"):
            build(tmp_path, target, calibration=text, **STREAMED, **settings)
    assert not fetched(hub)
