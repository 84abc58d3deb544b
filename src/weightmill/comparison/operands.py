"""Opens what a command line names: a checkpoint, a hub id or any output."""

import os
from pathlib import Path

from weightmill.errors import WeightmillError
from weightmill.formats.contents import Contents
from weightmill.formats.detect import detect, read_output
from weightmill.formats.inputs import Sources
from weightmill.settings import Settings
from weightmill.sources.checkpoints.suggestions import similar_path
from weightmill.sources.hub.client import is_hub_id
from weightmill.targets import TARGETS


def locate(text: str) -> str:
    """An absolute path or a hub id. A target that is not built yet is not sought on the hub."""
    path = Path(os.path.abspath(os.path.expanduser(text)))
    if os.path.lexists(path):
        return str(path)
    local = path.name in TARGETS or ("/" in text and path.parent.exists())
    if is_hub_id(text) and "/" in text and not local:
        return text
    raise WeightmillError(f"There is no folder or file {text}.{similar_path(path)}")


def open_operand(located: str, scratch: Path) -> Sources | Contents:
    """A checkpoint is opened as a build opens its source, so an adapter brings its base."""
    kind = detect(Path(located)) if os.path.isabs(located) else "checkpoint"
    if kind == "checkpoint":
        return Sources(Settings(source=located, cache_dir=str(scratch)))
    return read_output(Path(located), kind)
