"""What the hub has told us, kept so that a rebuild asks it nothing."""

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

from weightmill.errors import WeightmillError
from weightmill.sources.checkpoints.files import read_json
from weightmill.sources.checkpoints.names import is_inside
from weightmill.store.atomic import write_bytes
from weightmill.store.cache import Cache

COMMIT = re.compile(r"[0-9a-f]{40}")


@dataclass(frozen=True)
class Pin:
    commit: str
    files: tuple[str, ...]


def repo_folder(repo: str) -> str:
    """The name that huggingface_hub gives the model's folder in its cache."""
    return "models--" + repo.replace("/", "--")


def pin_path(repo: str, revision: str, pins: Path) -> Path:
    return pins / repo_folder(repo) / f"{quote(revision, safe='')}.json"


def read_pin(repo: str, revision: str, pins: Path) -> Pin | None:
    path = pin_path(repo, revision, pins)
    if not os.path.exists(path):
        return None
    try:
        saved = read_json(path)
        if COMMIT.fullmatch(saved["commit"]) and all(map(is_inside, saved["files"])):
            return Pin(saved["commit"], tuple(saved["files"]))
    except (WeightmillError, KeyError, TypeError, AttributeError):
        pass
    # Resolving afresh could move the build to another commit unnoticed.
    raise WeightmillError(
        f'{path}, the pin of {repo}, is damaged. Run "weightmill refresh {repo}", or delete it.'
    )


def write_pin(repo: str, revision: str, pins: Path, pin: Pin) -> None:
    write_json(pins, pin_path(repo, revision, pins), {"commit": pin.commit, "files": pin.files})


def write_json(pins: Path, path: Path, document: dict[str, Any]) -> None:
    """A file under `pins`, open to the same users as that folder whatever our umask."""
    try:
        cache = Cache(pins)
        for folder in reversed(path.relative_to(pins).parents):
            cache.folder(str(folder))
        write_bytes(path, json.dumps(document, indent=1).encode(), cache.file_mode)
    except OSError as error:
        raise WeightmillError(f"{path} cannot be written: {error.strerror}.") from None
