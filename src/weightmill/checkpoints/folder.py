"""A checkpoint's files on this machine."""

import difflib
import os
from collections.abc import Collection, Mapping
from pathlib import Path

from weightmill.checkpoints.names import is_pickle
from weightmill.checkpoints.safetensors import read_header
from weightmill.errors import Problems, WeightmillError
from weightmill.recipes.tensor import Tensor

Headers = dict[str, Mapping[str, Tensor]]

_TEMPLATES = "additional_chat_templates"


def list_folder(folder: Path) -> frozenset[str]:
    try:
        names = os.listdir(folder)
        if (folder / _TEMPLATES).is_dir():
            names += [f"{_TEMPLATES}/{name}" for name in os.listdir(folder / _TEMPLATES)]
    except OSError as error:
        raise WeightmillError(f"{folder} cannot be read: {error.strerror}.") from None
    return frozenset(names)


def read_shards(folder: Path, names: Collection[str], problems: Problems) -> Headers:
    """The tensors of each sound shard. The faults of the others go to `problems`."""
    headers: Headers = {}
    for name in names:
        with problems.gathering():
            if is_pickle(name):
                raise WeightmillError(f"{name} is a torch pickle, which cannot be read yet.")
            headers[name] = read_header(folder / name)
    return headers


def similar_path(path: Path) -> str:
    """A sentence that suggests what a mistyped path meant, or nothing."""
    missing = path
    while not os.path.lexists(missing.parent):
        missing = missing.parent
    try:
        near = difflib.get_close_matches(missing.name, sorted(os.listdir(missing.parent)), 1, 0.75)
    except OSError:
        return ""
    if not near or near[0] == missing.name:
        return ""
    return f" Did you mean {missing.parent / near[0] / path.relative_to(missing)}?"
