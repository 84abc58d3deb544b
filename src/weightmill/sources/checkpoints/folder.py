"""A checkpoint's files on this machine."""

import os
from collections.abc import Collection
from pathlib import Path

from weightmill.errors import Problems, WeightmillError
from weightmill.sources.checkpoints.files import reading
from weightmill.sources.checkpoints.shard import Headers, read_shard

_TEMPLATES = "additional_chat_templates"


def list_folder(folder: Path) -> frozenset[str]:
    try:
        names = os.listdir(folder)
        if (folder / _TEMPLATES).is_dir():
            names += [f"{_TEMPLATES}/{name}" for name in os.listdir(folder / _TEMPLATES)]
    except OSError as error:
        raise WeightmillError(f"{folder} cannot be read: {error.strerror}.") from None
    return frozenset(names)


def list_below(folder: Path, subfolder: str) -> list[str]:
    """The files at any depth of a subfolder, by their names in `folder`."""
    paths = (folder / subfolder).rglob("*")
    return [str(path.relative_to(folder)) for path in paths if not path.is_dir()]


def read_shards(folder: Path, names: Collection[str], problems: Problems) -> Headers:
    """The tensors of each sound shard. The faults of the others go to `problems`."""
    headers: Headers = {}
    for name in names:
        path = folder / name
        with problems.gathering(), reading(path) as (file, size):
            headers[name] = read_shard(file, size, str(path), str(path))
    return headers
