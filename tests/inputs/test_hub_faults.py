"""A hub that sends wrong bytes, is busy or is out of reach, and caches that such a hub has left."""

import json
import re
import shutil
import time
from email.utils import formatdate

import huggingface_hub
import pytest
from input_forms import GRAPH, PAP, digests
from mock_hub import serving
from support import ROOT, build, snakemake

from weightmill.errors import WeightmillError
from weightmill.sources.hub import client
from weightmill.sources.hub.cache import hub_cache

REPO, WEIGHTS, TEMPLATE = "acme/tiny", "model.safetensors", "chat_template.jinja"


@pytest.fixture
def source(mill, tmp_path):
    folder = shutil.copytree(mill.source("llama"), tmp_path / "published")
    (folder / TEMPLATE).write_text("{{ messages }}")
    return folder


@pytest.fixture
def hub(tmp_path, monkeypatch, source):
    with serving(tmp_path, monkeypatch) as hub:
        hub.commit = hub.publish(REPO, source)
        yield hub


@pytest.fixture
def assert_builds(source, tmp_path):
    def assert_builds(project="project"):
        output = build(tmp_path / project, PAP, source=REPO)
        assert digests(output) == digests(build(tmp_path / "clean", PAP, source=source))

    return assert_builds


@pytest.fixture
def pauses(monkeypatch):
    pauses = []
    monkeypatch.setattr("time.sleep", pauses.append)
    return pauses


def garbled(source, name):
    """Wrong bytes of the right length, which still parse."""
    data = (source / name).read_bytes()
    if name == WEIGHTS:
        return data[:-4] + bytes([data[-4] ^ 1]) + data[-3:]
    return re.sub(rb'("rms_norm_eps": )\d', rb"\g<1>7", data)


def swapped(source, first, second):
    data = (source / WEIGHTS).read_bytes()
    return re.sub(first + b"|" + second, lambda m: second if m[0] == first else first, data)


def downloaded_by_another(hub, source, but=()):
    for path in source.iterdir():
        if path.name not in but:
            huggingface_hub.hf_hub_download(
                REPO, path.name, endpoint=hub.url, cache_dir=hub_cache()
            )


def go_offline(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)


@pytest.mark.parametrize("lists_hashes", [True, False], ids=["listed", "etags"])
@pytest.mark.parametrize("name", [WEIGHTS, "config.json"])
def test_wrong_bytes_are_refused_and_gone_by_the_next_run(
    hub, source, assert_builds, tmp_path, name, lists_hashes
):
    hub.lists_hashes, hub.garbled[name] = lists_hashes, garbled(source, name)
    with pytest.raises(WeightmillError, match=f"{name} from {REPO} does not have the hash"):
        build(tmp_path / "project", PAP, source=REPO)
    left = [path.read_bytes() for path in hub_cache().glob("*/blobs/*")]
    assert hub.garbled.pop(name) not in left
    assert not (tmp_path / "project/output" / PAP).exists()
    assert_builds()


@pytest.mark.parametrize("links", [True, False], ids=["links", "copies"])
@pytest.mark.parametrize("name", [WEIGHTS, "config.json"])
def test_a_bad_file_in_the_cache_is_replaced(hub, source, assert_builds, name, links):
    hub.lists_hashes, hub.garbled[name] = False, garbled(source, name)
    downloaded_by_another(hub, source)
    for path in [] if links else list(hub_cache().glob("*/snapshots/*/*")):
        path.resolve().replace(path)
    hub.garbled.clear()
    hub.downloads.clear()
    assert_builds()
    assert hub.downloads == [name]


@pytest.mark.parametrize("takes_notes", [True, False])
def test_a_file_is_hashed_once_until_it_changes(
    hub, source, assert_builds, monkeypatch, takes_notes
):
    if not takes_notes:  # as a read-only cache, but for root too
        downloaded_by_another(hub, source)
        (hub_cache() / "models--acme--tiny/weightmill").touch()
    assert_builds()
    hashed, has_hash = [], client._has_hash
    monkeypatch.setattr(client, "_has_hash", lambda p, h: hashed.append(p.name) or has_hash(p, h))
    assert_builds("second")
    assert not hashed
    next(hub_cache().glob(f"*/snapshots/*/{WEIGHTS}")).write_bytes(garbled(source, WEIGHTS))
    assert_builds("third")
    assert set(hashed) == {WEIGHTS}


def test_offline_a_bad_file_is_refused_and_kept(hub, source, assert_builds, monkeypatch, capsys):
    hub.garbled[WEIGHTS] = garbled(source, WEIGHTS)
    downloaded_by_another(hub, source)
    go_offline(monkeypatch)
    with pytest.raises(WeightmillError, match=f"{WEIGHTS}.*HF_HUB_OFFLINE is set"):
        assert_builds()
    assert "does not have the hub's hash" in capsys.readouterr().err
    assert next(hub_cache().glob(f"*/snapshots/*/{WEIGHTS}")).exists()


def test_a_wrong_header_that_passes_every_check_builds_nothing(
    hub, source, assert_builds, tmp_path
):
    hub.garbled_ranges[WEIGHTS] = swapped(source, b"0.self_attn.k_proj", b"0.self_attn.v_proj")
    build(tmp_path / "project", GRAPH, source=REPO)
    hub.garbled_ranges.clear()
    failed = snakemake(tmp_path / "project", f"output/{PAP}", source=REPO, check=False)
    assert failed.returncode
    assert "is not that of the file" in failed.text
    snakemake(tmp_path / "project", f"output/{PAP}", source=REPO)
    clean = build(tmp_path / "clean", PAP, source=source)
    assert digests(tmp_path / "project/output" / PAP) == digests(clean)


@pytest.mark.parametrize("edit", [(b"q_proj", b"x_proj"), (b"data_offsets", b"data_0ffsets")])
def test_a_wrong_header_that_is_refused_is_asked_for_again(hub, source, assert_builds, edit):
    hub.garbled_ranges[WEIGHTS] = (source / WEIGHTS).read_bytes().replace(*edit, 1)
    with pytest.raises(WeightmillError, match=r"x_proj|damaged"):
        assert_builds()
    hub.garbled_ranges.clear()
    assert_builds()


def test_an_old_pin_keeps_its_commit_and_gains_the_hubs_listing(hub, source, tmp_path):
    """As release 104f3ad left it after one 500: without the template, and with a bad header."""
    folder = tmp_path / "cache/pins/models--acme--tiny"
    (folder / hub.commit).mkdir(parents=True)
    files = sorted(path.name for path in source.iterdir() if path.name != TEMPLATE)
    (folder / "main.json").write_text(json.dumps({"commit": hub.commit, "files": files}))
    (folder / hub.commit / f"{WEIGHTS}.json").write_text('{"size": 9, "ranges": {}}')
    (source / TEMPLATE).write_text("newer")
    hub.publish(REPO, source)
    output = build(tmp_path, "bf16", source=REPO, cache_dir=tmp_path / "cache")
    assert (output / TEMPLATE).read_text() == "{{ messages }}"
    hub.requests.clear()
    build(tmp_path, PAP, source=REPO, cache_dir=tmp_path / "cache")
    assert not hub.requests


@pytest.mark.parametrize("status", [429, 500, 503])
@pytest.mark.parametrize("end", ["revision/main", "/config.json", WEIGHTS])
def test_passing_faults_are_retried(hub, assert_builds, end, status):
    hub.faults[end] = [(status,)] * 3
    assert_builds()
    assert not hub.faults[end]


@pytest.mark.parametrize("end", ["revision/main", "/config.json", WEIGHTS])
def test_the_hub_says_how_long_to_wait(hub, assert_builds, pauses, end):
    hub.faults[end] = [
        (429, {"Retry-After": 17}),
        (503, {"Retry-After": formatdate(time.time() + 100, usegmt=True)}),
        (429, {"RateLimit": '"api";r=0;t=55'}),
    ]
    assert_builds()
    assert [pause for pause in pauses if pause > 5] == [17, pytest.approx(90, abs=10), 55]


@pytest.mark.parametrize("answer", [(500,), (429, {"Retry-After": 86400}), (200, {}, b"<html>")])
def test_a_failing_hub_pins_nothing(hub, source, tmp_path, pauses, answer):
    downloaded_by_another(hub, source, but=[TEMPLATE])
    hub.faults["revision/main"] = [answer] * 99
    with pytest.raises(WeightmillError, match="the hub is unreachable"):
        build(tmp_path, "bf16", source=REPO)
    assert max(pauses, default=0) < 5
    hub.faults.clear()
    assert (build(tmp_path, "bf16", source=REPO) / TEMPLATE).exists()


def test_another_programs_files_serve_offline_and_are_not_pinned(hub, source, tmp_path):
    downloaded_by_another(hub, source, but=[TEMPLATE])
    offline = snakemake(tmp_path, "output/bf16", source=REPO, env={"HF_HUB_OFFLINE": "1"})
    assert "has not confirmed which files" in offline.text
    snakemake(tmp_path, "output/bf16", source=REPO)
    assert (tmp_path / "output/bf16" / TEMPLATE).exists()


def test_a_second_project_builds_offline(hub, assert_builds, monkeypatch):
    assert_builds("first")
    hub.requests.clear()
    go_offline(monkeypatch)
    assert_builds("second")
    assert not hub.requests
    assert not huggingface_hub.scan_cache_dir(hub_cache()).warnings


def test_nothing_private_is_imported_from_the_hubs_library():
    private = re.compile(r"huggingface_hub[\w.]*(\._| import (.*[ (])?_)")
    assert not [path for path in (ROOT / "src").rglob("*.py") if private.search(path.read_text())]
