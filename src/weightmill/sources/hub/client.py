"""Checkpoints on the Hugging Face hub. huggingface_hub is imported only to make a request."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from weightmill.errors import WeightmillError, warn
from weightmill.sources.checkpoints.checkpoint import HubOrigin
from weightmill.sources.checkpoints.names import CONFIG, is_inside
from weightmill.sources.hub.errors import Unreachable, explaining
from weightmill.sources.hub.pins import COMMIT, Pin, read_pin, repo_folder, write_pin

PARALLEL_REQUESTS = 8

_HUB_ID = re.compile(r"(\w([\w.-]{0,94}\w)?/)?\w([\w.-]{0,94}\w)?", re.ASCII)
_FILE_SUFFIXES = (".pap", ".gguf", ".safetensors", ".json", ".git")


def is_hub_id(text: str) -> bool:
    """Whether the text has the form of a hub id. A path that exists takes precedence."""
    if "--" in text or ".." in text or text.endswith(_FILE_SUFFIXES):
        return False
    return _HUB_ID.fullmatch(text) is not None


def endpoint() -> str | None:
    return os.environ.get("HF_ENDPOINT", "").rstrip("/") or None


def hub_cache() -> Path:
    """huggingface_hub's cache, by its documented variables, without the cost of importing it."""
    user_cache = os.environ.get("XDG_CACHE_HOME", "~/.cache")
    home = os.environ.get("HF_HOME", os.path.join(user_cache, "huggingface"))
    cache = os.environ.get("HUGGINGFACE_HUB_CACHE", os.path.join(home, "hub"))
    cache = os.environ.get("HF_HUB_CACHE", cache)
    return Path(os.path.expandvars(os.path.expanduser(cache))).absolute()


def snapshot(origin: HubOrigin) -> Path:
    """The folder where the commit's files are, or will be."""
    return hub_cache() / repo_folder(origin.repo) / "snapshots" / origin.commit


def absent(origin: HubOrigin, filenames: Iterable[str]) -> list[str]:
    folder = snapshot(origin)
    return [name for name in filenames if not os.path.exists(folder / name)]


def resolve(repo: str, revision: str, pins: Path) -> Pin:
    """The revision's commit and files: from its pin, or else from the hub, and then pinned."""
    pin = read_pin(repo, revision, pins)
    if pin is None:
        try:
            pin = ask_hub(repo, revision)
        except Unreachable:
            pin = _from_hub_cache(repo, revision)
            if pin is None:
                raise
            warn(
                f"The hub is unreachable, so {repo} is pinned to the files of commit {pin.commit} "
                f'in {hub_cache()}. "weightmill refresh {repo}" asks the hub again.'
            )
        write_pin(repo, revision, pins, pin)
    return pin


def download(origin: HubOrigin, filenames: Iterable[str]) -> None:
    """Bring into the snapshot those files that it lacks. Each appears whole or not at all."""
    missing = absent(origin, filenames)
    if not missing:
        return
    from concurrent.futures import ThreadPoolExecutor

    from huggingface_hub import hf_hub_download

    def fetch(name: str) -> None:
        with explaining(origin.repo, origin.commit, name):
            hf_hub_download(
                origin.repo,
                name,
                revision=origin.commit,
                cache_dir=hub_cache(),
                endpoint=endpoint(),
            )

    with ThreadPoolExecutor(PARALLEL_REQUESTS) as pool:
        list(pool.map(fetch, missing))


def ask_hub(repo: str, revision: str) -> Pin:
    """The commit that the revision names now, whatever is pinned."""
    from huggingface_hub import HfApi, constants

    with explaining(repo, revision):
        api = HfApi(endpoint=endpoint())
        info = api.model_info(repo, revision=revision, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    if not isinstance(info.sha, str) or not COMMIT.fullmatch(info.sha):
        raise WeightmillError(f"{api.endpoint} names no commit for {repo}. Check HF_ENDPOINT.")
    names = (sibling.rfilename for sibling in info.siblings or ())
    return Pin(info.sha, tuple(sorted(filter(is_inside, names))))


def _from_hub_cache(repo: str, revision: str) -> Pin | None:
    """What another program has downloaded, if that amounts to a checkpoint."""
    reference = hub_cache() / repo_folder(repo) / "refs" / revision
    commit = reference.read_text("latin-1").strip() if os.path.isfile(reference) else revision
    if not COMMIT.fullmatch(commit):
        return None
    folder = snapshot(HubOrigin(repo, commit))
    files = sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())
    has_config = any(name.endswith(CONFIG) for name in files)
    has_weights = any(name.endswith((".safetensors", ".bin")) for name in files)
    return Pin(commit, tuple(files)) if has_config and has_weights else None
