"""What the hub has told us, kept so that a rebuild asks it nothing."""

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from weightmill.errors import WeightmillError
from weightmill.sources.checkpoints.files import read_json
from weightmill.sources.checkpoints.names import is_inside
from weightmill.sources.hub.cache import repo_folder
from weightmill.store.atomic import write_bytes
from weightmill.store.cache import Cache

COMMIT = re.compile(r"[0-9a-f]{40}")


@dataclass(frozen=True)
class Pin:
    commit: str
    files: tuple[str, ...]
    # False if the files may be only those that some program downloaded. A pin without the field
    # may have been made from those.
    is_listed: bool = True


def pin_path(repo: str, revision: str, pins: Path) -> Path:
    return pins / repo_folder(repo) / f"{quote(revision, safe='')}.json"


def read_pin(repo: str, revision: str, pins: Path) -> Pin | None:
    path = pin_path(repo, revision, pins)
    if not os.path.exists(path):
        return None
    try:
        saved = read_json(path)
        if COMMIT.fullmatch(saved["commit"]) and all(map(is_inside, saved["files"])):
            return Pin(saved["commit"], tuple(saved["files"]), saved.get("is_listed") is True)
    except (WeightmillError, KeyError, TypeError, AttributeError):
        pass
    # Resolving afresh could move the build to another commit unnoticed.
    raise WeightmillError(
        f'{path}, the pin of {repo}, is damaged. Run "weightmill refresh {repo}", or delete it.'
    )


def write_pin(repo: str, revision: str, pins: Path, pin: Pin) -> None:
    """The file is open to the same users as `pins`, whatever our umask."""
    path, cache = pin_path(repo, revision, pins), Cache(pins)
    document = {"commit": pin.commit, "files": pin.files, "is_listed": pin.is_listed}
    try:
        pins.mkdir(parents=True, exist_ok=True)
        cache.folder(path.parent.name)
        write_bytes(path, json.dumps(document, indent=1).encode(), cache.file_mode)
    except OSError as error:
        raise WeightmillError(f"{path} cannot be written: {error.strerror}.") from None
