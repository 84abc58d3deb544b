"""Which commit a revision names, which files it has, and the hub's hash of each."""

import os
import re
from contextlib import suppress
from pathlib import Path

from weightmill.errors import WeightmillError, warn
from weightmill.sources.checkpoints.checkpoint import HubOrigin
from weightmill.sources.checkpoints.names import CONFIG, PARAMS, is_inside
from weightmill.sources.hub.cache import Note, hub_cache, repo_folder, snapshot
from weightmill.sources.hub.errors import BadReply, Unreachable, requesting
from weightmill.sources.hub.pins import COMMIT, Pin, read_pin, write_pin

# A git blob id, or the SHA-256 of a file in LFS or Xet.
HASH = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")


def endpoint() -> str | None:
    return os.environ.get("HF_ENDPOINT", "").rstrip("/") or None


def resolve(repo: str, revision: str, pins: Path) -> Pin:
    """The revision's commit and files: from its pin, or else from the hub, and then pinned."""
    pinned = read_pin(repo, revision, pins)
    if pinned and pinned.is_listed:
        return pinned
    if pinned:
        try:
            pin = ask_hub(repo, pinned.commit)
        except WeightmillError:
            return pinned
    else:
        try:
            pin = ask_hub(repo, revision)
        except Unreachable as failure:
            pin = _from_hub_cache(repo, revision, failure)
    if pin.is_listed:
        try:
            write_pin(repo, revision, pins, pin)
        except WeightmillError:
            if pinned is None:  # otherwise the commit is pinned, in a cache that we may only read
                raise
    return pin


def ask_hub(repo: str, revision: str) -> Pin:
    """The commit that the revision names now, whatever is pinned."""
    from huggingface_hub import HfApi, constants

    def ask() -> tuple[str, dict[str, str | None]]:
        info = HfApi(endpoint=endpoint()).model_info(
            repo, revision=revision, files_metadata=True, timeout=constants.HF_HUB_ETAG_TIMEOUT
        )
        if not isinstance(info.sha, str) or not COMMIT.fullmatch(info.sha) or not info.siblings:
            raise BadReply("its answer names no commit, or no files")
        if COMMIT.fullmatch(revision) and info.sha != revision:
            raise BadReply(f"its answer is of another commit, {info.sha}")
        return info.sha, {
            file.rfilename: as_hash(file.lfs.sha256 if file.lfs else file.blob_id)
            for file in info.siblings
            if is_inside(file.rfilename)
        }

    commit, hashes = requesting(ask, repo, revision)
    with suppress(WeightmillError):  # where nothing can be written, the ETags must do
        Note(repo, ("listing", commit)).write(hashes)
        Note(repo, ("revision", revision)).write(commit)
    return Pin(commit, tuple(sorted(hashes)))


def listed_hashes(origin: HubOrigin) -> dict[str, str | None]:
    """By file name. Mirrors may list none, and the hub withholds those of a gated model."""
    return Note(origin.repo, ("listing", origin.commit)).read() or {}


def as_hash(text: object) -> str | None:
    return text if isinstance(text, str) and HASH.fullmatch(text) else None


def _from_hub_cache(repo: str, revision: str, failure: Unreachable) -> Pin:
    """What another project or another program has downloaded."""
    for commit in _cached_commits(repo, revision):
        origin = HubOrigin(repo, commit)
        folder = snapshot(origin)
        files = sorted(str(p.relative_to(folder)) for p in folder.rglob("*") if p.is_file())
        if files and (listed := listed_hashes(origin)):
            warn(
                f"The hub is unreachable, so {repo} is pinned to commit {commit}, which is in "
                f'{hub_cache()}. "weightmill refresh {repo}" asks the hub again.'
            )
            return Pin(commit, tuple(sorted(listed)))
        has_config = any(name.endswith((CONFIG, PARAMS)) for name in files)
        has_weights = any(name.endswith((".safetensors", ".bin")) for name in files)
        # A hub that is merely busy will soon say which files there are.
        if has_config and has_weights and not failure.is_answering:
            return Pin(commit, tuple(files), is_listed=False)
    commits = sorted(path.name for path in (hub_cache() / repo_folder(repo)).glob("snapshots/*"))
    if commits:
        raise Unreachable(
            f"{failure} {hub_cache()} has files of commit {commits[0]}: to make do with those, "
            f"set HF_HUB_OFFLINE=1 and revision={commits[0]}."
        )
    raise failure


def _cached_commits(repo: str, revision: str) -> list[str]:
    """Those that the revision named when we and huggingface_hub last asked, the later first."""
    ours, theirs = Note(repo, ("revision", revision)), hub_cache() / repo_folder(repo) / "refs"
    found = [(0.0, revision)]
    with suppress(OSError, ValueError):
        path = theirs / revision
        found.append((path.stat().st_mtime, path.read_text("latin-1").strip()))
    found += [(path.stat().st_mtime, str(ours.read())) for path in ours.paths if path.is_file()]
    return [commit for _, commit in sorted(found, reverse=True) if COMMIT.fullmatch(commit)]
