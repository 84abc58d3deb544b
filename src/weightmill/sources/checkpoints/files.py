"""Opening a checkpoint's files, with a refusal that names the remedy for each common fault."""

import json
import os
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from weightmill.errors import WeightmillError

# The largest tokenizer.json files and indexes in use are a few tens of megabytes.
MAX_JSON_BYTES = 256 << 20
# A config that lists each module of a large quantised model takes a few megabytes.
MAX_CONFIG_BYTES = 32 << 20
MAX_JSON_DEPTH = 64

_CONFIG = re.compile(r"(?!tokenizer_)(\w*config\w*|params|modules)\.json")
_LFS_SIGNATURE = b"version https://git-lfs"


@contextmanager
def reading(path: Path) -> Iterator[tuple[BinaryIO, int]]:
    """The open file and its size. Refuses what is missing, unreadable or a Git LFS pointer."""
    try:
        status = os.stat(path)
        # Opening a pipe would wait for ever.
        if not stat.S_ISREG(status.st_mode):
            raise WeightmillError(f"{path} is not a regular file.")
        with open(path, "rb") as file:
            if file.read(len(_LFS_SIGNATURE)) == _LFS_SIGNATURE:
                raise WeightmillError(
                    f"{path.name} is a Git LFS pointer, not the file itself. "
                    f'Run "git lfs pull" in {path.parent}.'
                )
            file.seek(0)
            yield file, status.st_size
    except FileNotFoundError:
        fault = "is a link to a file that is gone" if path.is_symlink() else "is missing"
        raise WeightmillError(f"{path} {fault}. Download or copy it again.") from None
    except OSError as error:
        raise WeightmillError(f"{path} cannot be read: {error.strerror}.") from None


def parse_object(data: bytes, label: str) -> dict[str, Any]:
    """A JSON object. `label` names the text in a refusal."""
    return _object(_parse(data, label), label)


def read_json(path: Path) -> dict[str, Any]:
    """The JSON object in a file, within the limits on size and nesting."""
    return _object(read_any_json(path), str(path))


def read_any_json(path: Path) -> Any:
    limit = MAX_CONFIG_BYTES if _CONFIG.fullmatch(path.name) else MAX_JSON_BYTES
    with reading(path) as (file, size):
        if size > limit:
            raise WeightmillError(
                f"{path} has {size:,} bytes; the limit for this JSON file is {limit >> 20} MiB."
            )
        document = _parse(file.read(), str(path))
    level: list[Any] = [[document]]
    for _ in range(MAX_JSON_DEPTH + 1):
        level = [
            child
            for parent in level
            for child in (parent.values() if type(parent) is dict else parent)
            if type(child) is dict or type(child) is list
        ]
        if not level:
            return document
    raise _too_deep(str(path))


def is_unicode(text: str) -> bool:
    """False for text with a lone surrogate, which JSON can spell and no output can hold."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def _parse(data: bytes, label: str) -> Any:
    try:
        return json.loads(data)
    except RecursionError:
        raise _too_deep(label) from None
    except ValueError as error:
        raise WeightmillError(
            f"{label} is not valid JSON ({error}). Mend it, or download it again."
        ) from None


def _object(value: Any, label: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise WeightmillError(f"{label} must hold a JSON object. Mend it, or download it again.")
    return value


def _too_deep(label: str) -> WeightmillError:
    return WeightmillError(f"{label} nests deeper than the limit of {MAX_JSON_DEPTH} levels.")
