"""Checkpoints on the Hugging Face hub. huggingface_hub is imported only for a hub source."""

import hashlib
import os
import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from weightmill.errors import WeightmillError, warn
from weightmill.progress import Progress
from weightmill.sources.checkpoints.checkpoint import HubOrigin
from weightmill.sources.hub.cache import Note, hub_cache, repo_folder, snapshot
from weightmill.sources.hub.errors import Unreachable, requesting
from weightmill.sources.hub.listing import as_hash, ask_hub, endpoint, listed_hashes
from weightmill.sources.hub.records import hold_to_file
from weightmill.store.signatures import settle, signature

PARALLEL_REQUESTS = 8
DOWNLOADS_OF_A_FILE = 2

_HUB_ID = re.compile(r"(\w([\w.-]{0,94}\w)?/)?\w([\w.-]{0,94}\w)?", re.ASCII)
_FILE_SUFFIXES = (".pap", ".gguf", ".safetensors", ".json", ".git")


def is_hub_id(text: str) -> bool:
    """Whether the text has the form of a hub id. A path that exists takes precedence."""
    if "--" in text or ".." in text or text.endswith(_FILE_SUFFIXES):
        return False
    return _HUB_ID.fullmatch(text) is not None


def absent(origin: HubOrigin, filenames: Iterable[str]) -> list[str]:
    folder = snapshot(origin)
    return [name for name in filenames if not os.path.exists(folder / name)]


def download(origin: HubOrigin, filenames: Iterable[str], progress: Progress | None = None) -> None:
    """Fetch shards, and refuse any whose header was read otherwise when it was on the hub."""
    names = list(filenames)
    fetch(origin, names, progress)
    for name in names:
        hold_to_file(origin, name, snapshot(origin) / name)


def fetch(origin: HubOrigin, filenames: Iterable[str], progress: Progress | None = None) -> None:
    """Leave each file in the snapshot, whole and with the hub's hash, whoever downloaded it."""
    if pending := [name for name in filenames if not _is_checked(origin, name)]:
        with ThreadPoolExecutor(PARALLEL_REQUESTS) as pool:
            list(pool.map(partial(_fetch, origin, progress=progress), pending))


def fetch_into(origin: HubOrigin, name: str, folder: Path, progress: Progress | None) -> Path:
    """A shard in a folder that the caller removes, unless the hub's cache has it already."""
    if not absent(origin, [name]):
        download(origin, [name], progress)
        return snapshot(origin) / name
    path, expected = folder / name, listed_hashes(origin).get(name) or _etag(origin, name)
    for attempt in range(DOWNLOADS_OF_A_FILE + 1):  # A killed run may have left it whole.
        if attempt:
            ask = partial(_download, origin, name, path.exists(), progress, folder)
            requesting(ask, origin.repo, origin.commit, name)
        if path.exists() and (expected is None or _has_hash(path, expected)):
            if expected is None:
                warn(f"The hub gives no hash for {name} of {origin.repo}, so it is used unchecked.")
            hold_to_file(origin, name, path)
            return path
    path.unlink(missing_ok=True)
    raise _wrong_hash(origin, name)


def _wrong_hash(origin: HubOrigin, name: str) -> WeightmillError:
    return WeightmillError(
        f"The download of {name} from {origin.repo} does not have the hash that the hub gives for "
        "it, and was removed. Check HF_ENDPOINT and any proxy, and run again."
    )


def _checked(origin: HubOrigin, name: str) -> Note:
    """The signature that the file had when it passed, which spares hashing it again."""
    return Note(origin.repo, ("checked", origin.commit, name))


def _is_checked(origin: HubOrigin, name: str) -> bool:
    known = signature(snapshot(origin) / name)
    return known is not None and _checked(origin, name).read() == known


def _fetch(origin: HubOrigin, name: str, progress: Progress | None) -> None:
    path = snapshot(origin) / name
    with _checked(origin, name).alone():
        if _is_checked(origin, name):
            return
        is_bad = os.path.exists(path)
        if is_bad:
            if _cached_passes(origin, name):
                return
            warn(f"{path} does not have the hub's hash, so it has to be downloaded again.")
        for _ in range(DOWNLOADS_OF_A_FILE):
            # This comes first, so that nothing is removed while the hub is out of reach.
            etag = _etag(origin, name)
            if is_bad:
                _discard(origin, path)
            attempt = partial(_download, origin, name, is_bad, progress)
            requesting(attempt, origin.repo, origin.commit, name)
            if _passes(origin, name, etag):
                return
            is_bad = True
        _discard(origin, path)
    raise _wrong_hash(origin, name)


def _cached_passes(origin: HubOrigin, name: str) -> bool:
    """huggingface_hub names each blob by its ETag, so there is seldom a need to ask."""
    path = snapshot(origin) / name
    etag = as_hash(path.readlink().name) if path.is_symlink() else None
    if etag is None and not listed_hashes(origin).get(name):
        try:
            etag = _etag(origin, name)
        except Unreachable:
            warn(f"{path} is used unchecked: the hub is unreachable, and its hash is not known.")
            return True
    return _passes(origin, name, etag)


def _passes(origin: HubOrigin, name: str, etag: str | None) -> bool:
    path, listed = snapshot(origin) / name, listed_hashes(origin).get(name)
    if (known := signature(path)) is None:
        return False
    settle(known)
    if (expected := listed or etag) is None:
        warn(f"The hub gives no hash for {name} of {origin.repo}, so it is used unchecked.")
    elif not _has_hash(path, expected):
        if listed is None:
            return False
        with suppress(Unreachable):  # the listing may be what was wrong
            ask_hub(origin.repo, origin.commit)
        return listed_hashes(origin).get(name) != listed and _passes(origin, name, etag)
    with suppress(WeightmillError):  # with nowhere to note it, it is hashed again next time
        _checked(origin, name).write(known)
    return True


def _has_hash(path: Path, expected: str) -> bool:
    as_git_blob = partial(hashlib.sha1, b"blob %d\0" % path.stat().st_size, usedforsecurity=False)
    with open(path, "rb") as file:
        digest = hashlib.file_digest(file, as_git_blob if len(expected) == 40 else hashlib.sha256)
    return digest.hexdigest() == expected


def _etag(origin: HubOrigin, name: str) -> str | None:
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    url = hf_hub_url(origin.repo, name, revision=origin.commit, endpoint=endpoint())
    ask = partial(get_hf_file_metadata, url, endpoint=endpoint())
    return as_hash(requesting(ask, origin.repo, origin.commit, name).etag)


def _download(
    origin: HubOrigin,
    name: str,
    afresh: bool,
    progress: Progress | None,
    folder: Path | None = None,
) -> None:
    from huggingface_hub import hf_hub_download

    hf_hub_download(
        origin.repo,
        name,
        revision=origin.commit,
        cache_dir=hub_cache(),
        local_dir=folder,
        endpoint=endpoint(),
        force_download=afresh,
        tqdm_class=counter(progress),
    )


def counter(progress: Progress | None) -> type[Any]:
    """The class that the hub's client reports to, in place of bars of its own."""
    from tqdm import tqdm

    class Counter(tqdm):  # type: ignore[misc]
        def __init__(self, **options: Any) -> None:
            super().__init__(**options | {"disable": True})

        def update(self, n: float | None = 1) -> None:
            if progress:
                progress.advance(int(n or 0))

        def update_transfer(self, n: float) -> None:
            """Xet reports each byte as it arrives, and again to `update` as it is written."""

        def set_transfer_postfix_str(self, text: str, refresh: bool = True) -> None:
            """Xet calls this on a class that has `update_transfer`."""

    return Counter


def _discard(origin: HubOrigin, path: Path) -> None:
    """With its blob, to which huggingface_hub would link again."""
    try:
        if path.is_symlink():
            blob = hub_cache() / repo_folder(origin.repo) / "blobs" / path.readlink().name
            blob.unlink(missing_ok=True)
        path.unlink(missing_ok=True)
    except OSError as error:
        raise WeightmillError(
            f"{path} does not have the hub's hash, and cannot be replaced: {error.strerror}. Have "
            "its owner remove it, or set HF_HUB_CACHE to another folder."
        ) from None
