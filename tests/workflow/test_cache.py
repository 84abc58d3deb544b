"""A cache that is shared, collected, or not kept."""

import fcntl
import hashlib
import os
import random
import stat
import time

import pytest
from projects import FP8, NATIVE, assert_published, cached_parts, native_sha256
from support import build, finish, make_step, plan, sha256, start

from weightmill.cli.main import main
from weightmill.progress import Progress
from weightmill.store.link import Linker
from weightmill.store.segments import Span

DAY = 86400


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path / ".weightmill"


def age(cache, days):
    """Move everything in the cache into the past."""
    for path in cache.glob("*/*"):
        if path.suffix == ".json" or path.name.startswith(".") or path.parent.name != "parts":
            os.utime(path, (path.stat().st_mtime - days * DAY,) * 2)


def missing_parts(folder, dtype):
    (folder / "output" / "model.pap").unlink(missing_ok=True)
    return len(plan(start(folder, "model.pap", source=NATIVE, dtype=dtype)))


@pytest.mark.parametrize("used", [None, lambda position: None], ids=["at once", "gradually"])
def test_a_file_large_enough_to_be_reserved_has_its_own_bytes_and_no_more(tmp_path, used):
    source = tmp_path / "source"
    source.write_bytes(random.Random(0).randbytes(1_000_003) * 75)
    segments = [b"head", Span(str(source), 1, 75_000_000), b"tail"]
    expected = b"head" + source.read_bytes()[1:75_000_001] + b"tail"
    linker = Linker({}.__getitem__, Progress("", len(expected)))
    assert linker.link(tmp_path / "out", segments, used) == hashlib.sha256(expected).hexdigest()
    assert sha256(tmp_path / "out") == hashlib.sha256(expected).hexdigest()


def test_a_python_without_copy_file_range_links_the_same_bytes(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "copy_file_range", raising=False)
    assert sha256(build(tmp_path, "model.pap", source=NATIVE, dtype="q8")) == native_sha256("q8")


def test_gc_removes_by_age_and_a_use_counts(tmp_path, cache, capsys):
    for dtype in ("f32", "q8"):
        build(tmp_path, "model.pap", source=NATIVE, dtype=dtype)
    age(cache, 40)
    assert missing_parts(tmp_path, "q8") == 0
    before = cached_parts(cache)
    assert main(["gc", "--older-than", "30d", "--dry-run"]) == 0
    assert "Would remove" in capsys.readouterr().out and cached_parts(cache) == before
    assert main(["gc", "--older-than", "30d"]) == 0
    assert missing_parts(tmp_path, "q8") == 0 < missing_parts(tmp_path, "f32")


def test_gc_removes_the_least_recently_used_down_to_a_cap(tmp_path, cache):
    build(tmp_path, "model.pap", source=NATIVE, dtype="f32")
    age(cache, 1)
    cap = build(tmp_path, "model.pap", source=NATIVE, dtype="q8").stat().st_size + 20_000
    time.sleep(0.02)
    main(["gc", "--max-size", str(cap)])
    assert sum(path.stat().st_size for path in cache.glob("*/*")) <= cap
    assert missing_parts(tmp_path, "q8") == 0


def test_gc_clears_what_killed_jobs_left_and_nothing_of_the_users(tmp_path, cache):
    output = build(tmp_path, "model.pap", source=NATIVE)
    steps, measuring = output.with_name("model.pap.steps"), cache / "parts" / f".{'0' * 64}.tmp"
    for folder in (measuring, steps / "linked"):
        folder.mkdir()
    left = [
        cache / "parts" / f".{'0' * 16}.tmp",
        measuring / "half",
        steps / "linked" / "model.pap",
    ]
    foreign = [cache / "parts" / "notes.txt", output.with_name(".notes"), steps / "notes.txt"]
    for path in (*left, *foreign):
        path.write_text("x")
    age(cache, 1)
    parts = cached_parts(cache)
    main(["gc"])
    assert not any(path.exists() for path in left) and not list(cache.glob("locks/*"))
    assert all(path.exists() for path in (*foreign, output, *parts) if path not in left)
    main(["gc", "--max-size", "0"])
    assert list((cache / "parts").iterdir()) == foreign[:1]


def test_gc_spares_what_a_running_build_uses(tmp_path, cache, capsys):
    build(tmp_path, "model.pap", source=NATIVE, dtype="f32")
    age(cache, 1)
    job = start(tmp_path, "model.pap", source=NATIVE, dtype="q8")
    job.cache.lease("0123abcd")
    (job.steps / "unkept").mkdir()
    held = os.open(job.output.parent, os.O_RDONLY)
    fcntl.flock(held, fcntl.LOCK_EX)
    planned = plan(job)
    for part in planned:
        make_step(job, part["name"])
    main(["gc", "--max-size", "0"])
    os.close(held)
    assert "Builds are running (1)" in capsys.readouterr().out and (job.steps / "unkept").exists()
    assert missing_parts(tmp_path, "q8") == 0 < missing_parts(tmp_path, "f32")


def test_a_build_outlives_the_loss_of_its_parts(tmp_path, cache):
    job = start(tmp_path, "model.pap", source=NATIVE)
    for part in plan(job):
        make_step(job, part["name"])
    age(cache, 1)
    main(["gc", "--max-size", "0"])
    assert not cached_parts(cache)
    assert sha256(finish(job, [])) == native_sha256("f16")


def test_every_user_of_a_shared_cache_may_use_what_another_wrote(tmp_path, cache):
    cache.mkdir()
    cache.chmod(0o2770)
    umask = os.umask(0o077)
    try:
        build(tmp_path, "model.pap", source=NATIVE)
    finally:
        os.umask(umask)
    for path in cache.rglob("*"):
        needed = stat.S_IRWXG if path.is_dir() else stat.S_IRGRP
        assert path.stat().st_mode & needed == needed, path
    assert not any(path.stat().st_mode & 0o222 for path in cached_parts(cache))


@pytest.mark.parametrize(("target", "source"), [("model.pap", NATIVE), ("bf16", FP8)])
def test_keeping_no_parts_gives_the_same_bytes(tmp_path, cache, target, source):
    output = build(tmp_path, target, source=source, keep_parts=False)
    steps = output.with_name(f"{target}.steps")
    held = [path for path in steps.rglob("*") if path.is_file() and not path.is_symlink()]
    assert not (cache / "parts").exists() and {path.suffix for path in held} <= {".json", ".sha256"}
    kept = build(tmp_path / "kept", target, source=source)
    assert assert_published(output) == assert_published(kept)
