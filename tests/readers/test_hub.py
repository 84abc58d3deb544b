"""Hub sources, against a stand-in on the loopback interface."""

import os
import shutil
from types import SimpleNamespace

import huggingface_hub.constants
import numpy as np
import pytest
import torch
from checkpoint_forms import save_shards
from mock_hub import serving

from weightmill.errors import WeightmillError
from weightmill.progress import Progress
from weightmill.sources.checkpoints.open import open_checkpoint
from weightmill.sources.checkpoints.safetensors import read_header
from weightmill.sources.hub.cache import hub_cache
from weightmill.sources.hub.client import counter, download
from weightmill.sources.hub.headers import small_values
from weightmill.sources.lora.base import base_of, is_adapter

REPO = "acme/tiny"
STATE = {f"layers.{n}.weight": torch.rand(128, 128) for n in range(6)}
SHARDS = ["a.safetensors", "b.safetensors", "c.safetensors"]
SMALL = ["config.json", "model.safetensors.index.json", "tokenizer.json"]


@pytest.fixture
def files(tmp_path):
    folder = tmp_path / "published"
    (folder / "onnx").mkdir(parents=True)
    for name in (*SMALL, "pytorch_model.bin", "onnx/model.onnx", "onnx/config.json", "README.md"):
        (folder / name).write_text("{}" + " " * len(name))  # files alike would share one download
    return save_shards(STATE, folder, SHARDS)


@pytest.fixture
def hub(tmp_path, monkeypatch, files):
    monkeypatch.chdir(tmp_path)
    with serving(tmp_path, monkeypatch) as hub:
        hub.commit = hub.publish(REPO, files)
        yield hub


@pytest.fixture
def open_hub(hub, tmp_path):
    def open_hub(repo=REPO, revision="main", **options):
        return open_checkpoint(repo, revision=revision, pins=tmp_path / "pins", **options)

    return open_hub


def assert_holds_the_weights(checkpoint):
    download(checkpoint.hub, checkpoint.remote.values())
    assert checkpoint.tensors.keys() == STATE.keys()
    for name, expected in STATE.items():
        np.testing.assert_array_equal(checkpoint.tensors[name].load(), expected)


def test_opening_fetches_small_files_and_headers_only(hub, open_hub, files):
    checkpoint = open_hub()
    assert (checkpoint.hub.repo, checkpoint.hub.commit) == (REPO, hub.commit)
    assert sorted(hub.downloads) == SMALL
    assert sorted(checkpoint.remote.values()) == SHARDS
    assert checkpoint.shard_sizes == {name: (files / name).stat().st_size for name in SHARDS}
    assert_holds_the_weights(checkpoint)
    assert sorted(hub.downloads) == SHARDS + SMALL
    assert (open_hub().remote, open_hub().watched) == ({}, checkpoint.watched)


def test_unwanted_shards_are_never_asked_for(hub, open_hub):
    (shard,) = open_hub(wanted=lambda config, names: names[:1]).shards
    asked = {request.path.rpartition("/")[2] for request in hub.requests}
    assert asked & set(SHARDS) == {shard}


@pytest.mark.parametrize("downloaded", [False, True])
def test_opening_again_needs_no_request(hub, open_hub, downloaded):
    checkpoint = open_hub()
    download(checkpoint.hub, SHARDS if downloaded else [])
    hub.requests.clear()
    assert len(open_hub().tensors) == 6
    assert not hub.requests


def test_the_revision_stays_pinned_while_its_pin_stands(hub, open_hub, files):
    pin = open_hub().watched[0]
    (files / "config.json").write_text('{"newer": true}')
    newer = hub.publish(REPO, files)
    shutil.rmtree(hub_cache())
    assert (open_hub().hub.commit, open_hub().config) == (hub.commit, {})
    pin.unlink()
    assert (open_hub().hub.commit, open_hub().config) == (newer, {"newer": True})
    assert open_hub(revision=hub.commit).config == {}


def test_pins_are_open_to_whoever_may_use_their_folder(hub, open_hub, tmp_path):
    (tmp_path / "pins").mkdir()
    (tmp_path / "pins").chmod(0o775)
    umask = os.umask(0o077)
    try:
        open_hub()
    finally:
        os.umask(umask)
    modes = {(p.is_dir(), p.stat().st_mode & 0o777) for p in (tmp_path / "pins").rglob("*")}
    assert modes == {(True, 0o775), (False, 0o444)}


def test_a_branch_with_a_slash(hub, open_hub, files):
    (files / "config.json").write_text('{"proposed": true}')
    commit = hub.publish(REPO, files, "refs/pr/1")
    assert open_hub(revision="refs/pr/1").hub.commit == commit


@pytest.mark.parametrize("zipped", [True, False], ids=["zip", "legacy"])
def test_pickles_are_opened_by_range_too(hub, open_hub, tmp_path, zipped):
    (tmp_path / "old").mkdir()
    torch.save(STATE, tmp_path / "old/pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    hub.publish("acme/old", tmp_path / "old")
    checkpoint = open_hub("acme/old")
    assert not hub.downloads
    assert_holds_the_weights(checkpoint)


def test_a_long_header(hub, open_hub, tmp_path):
    (tmp_path / "many").mkdir()
    save_shards({f"t{n}": torch.ones(1) for n in range(3000)}, tmp_path / "many", SHARDS[:1])
    hub.publish("acme/many", tmp_path / "many")
    assert len(open_hub("acme/many").tensors) == 3000


def test_a_mirror_without_ranges_sends_whole_shards(hub, open_hub):
    hub.honours_ranges = False
    checkpoint = open_hub()
    assert not checkpoint.remote
    assert_holds_the_weights(checkpoint)


def test_a_damaged_pin_is_refused_and_a_damaged_header_is_fetched_again(hub, open_hub, tmp_path):
    pin, records = open_hub().watched[0], list(hub_cache().glob("*/weightmill/header-*"))
    assert len(records) == len(SHARDS)
    for record in records:
        record.chmod(0o644)
        record.write_text(record.read_text().replace("A", "B"))
    assert_holds_the_weights(open_hub())
    pin.write_text('{"commit": "../.."}')
    with pytest.raises(WeightmillError, match="weightmill refresh acme/tiny"):
        open_hub()


def test_bad_shards_are_reported_together_without_a_download(hub, open_hub, files):
    (files / SHARDS[0]).unlink()
    (files / SHARDS[1]).write_bytes((files / SHARDS[1]).read_bytes()[:-1])
    hub.publish(REPO, files)
    with pytest.raises(WeightmillError, match=r"a\.safetensors is missing.*\n.*b\..* truncated"):
        open_hub()
    assert sorted(hub.downloads) == SMALL


def test_an_interrupted_download_leaves_no_partial_file(hub, open_hub, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    checkpoint = open_hub()
    hub.cut.add(SHARDS[1])
    with pytest.raises(WeightmillError, match=r"download of b\.safetensors .* run again"):
        download(checkpoint.hub, SHARDS)
    assert list(open_hub().remote.values()) == [SHARDS[1]]
    hub.cut.clear()
    assert_holds_the_weights(open_hub())
    assert sorted(hub.downloads) == SHARDS + SMALL


def test_a_broken_connection_resumes_where_it_stopped(hub, open_hub, files, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    monkeypatch.setattr(huggingface_hub.constants, "DOWNLOAD_CHUNK_SIZE", 4096)
    checkpoint = open_hub()
    hub.flaky.add(SHARDS[1])
    hub.requests.clear()
    download(checkpoint.hub, SHARDS[1:2])
    assert [request.ranged for request in hub.requests if request.method == "GET"] == [False, True]
    assert (checkpoint.folder / SHARDS[1]).read_bytes() == (files / SHARDS[1]).read_bytes()


def test_each_failure_says_which_it_is(hub, open_hub, tmp_path, monkeypatch):
    with pytest.raises(WeightmillError, match="acme/nothing is unknown"):
        open_hub("acme/nothing")
    with pytest.raises(WeightmillError, match="has no revision v9"):
        open_hub(revision="v9")
    with pytest.raises(WeightmillError, match=r"no folder publsihed.* Did you mean published\?"):
        open_hub("publsihed")
    hub.down = True
    with pytest.raises(WeightmillError, match="the hub is unreachable"):
        open_hub()
    hub.down = False
    hub.gated.add(REPO)
    with pytest.raises(WeightmillError, match=r"acme/tiny is gated.*HF_TOKEN"):
        open_hub()
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(WeightmillError, match="HF_HUB_OFFLINE is set"):
        open_hub("acme/other")


def test_what_another_program_downloaded_serves_when_the_hub_is_down(hub, open_hub, capsys):
    for name in SMALL + SHARDS:
        huggingface_hub.hf_hub_download(REPO, name, endpoint=hub.url, cache_dir=hub_cache())
    hub.down = True
    assert_holds_the_weights(open_hub())
    assert hub.commit in capsys.readouterr().err


def test_xet_reports_each_byte_once():
    from huggingface_hub.utils._xet_progress_reporting import XetDownloadProgressReporter

    progress = Progress("", 100)
    report = SimpleNamespace(total_bytes=100, total_bytes_completion_rate=1)
    report.total_transfer_bytes_completion_rate = 1
    bars = {"reconstruction_desc": "", "total": 100, "log_level": 0}
    with XetDownloadProgressReporter(**bars, tqdm_class=counter(progress)) as reporter:
        for arrived, written in ((60, 0), (100, 40), (100, 100)):
            report.total_transfer_bytes_completed, report.total_bytes_completed = arrived, written
            reporter.update_progress(report)
    assert progress.done == 100


def test_a_few_values_are_read_without_a_download(hub, open_hub, files):
    checkpoint = open_hub()
    name = checkpoint.shards[SHARDS[0]][0]
    expected = read_header(files / SHARDS[0])[name].load()
    assert (small_values(checkpoint, checkpoint.tensors[name]) == expected).all()
    hub.requests.clear()
    assert (small_values(checkpoint, checkpoint.tensors[name]) == expected).all()
    assert not hub.requests and not set(SHARDS) & set(hub.downloads)


def test_an_adapter_on_the_hub_cannot_name_a_local_base(hub, open_hub, files, tmp_path):
    adapter = tmp_path / "adapter"
    adapter.mkdir()
    shutil.copyfile(files / SHARDS[0], adapter / "adapter_model.safetensors")
    (adapter / "adapter_config.json").write_text(f'{{"base_model_name_or_path": "{files}"}}')
    hub.publish("acme/lora", adapter)
    assert is_adapter("acme/lora", revision="main", pins=tmp_path / "pins")
    assert not is_adapter(REPO, revision="main", pins=tmp_path / "pins")
    with pytest.raises(WeightmillError, match="source=BASE adapter=acme/lora"):
        base_of(open_hub("acme/lora"))


@pytest.mark.hub
def test_a_real_model_opens_by_range(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "empty"))
    checkpoint = open_checkpoint("openai-community/gpt2", revision="main", pins=tmp_path / "pins")
    assert checkpoint.tensors["wte.weight"].shape == (50257, 768)
    assert list(checkpoint.remote.values()) == ["model.safetensors"]
