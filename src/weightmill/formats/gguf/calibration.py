"""A text that a target is measured on, as one of its inputs."""

from pathlib import Path

from weightmill.errors import WeightmillError
from weightmill.formats.inputs import Sources
from weightmill.sources.checkpoints.checkpoint import Checkpoint
from weightmill.store.digests import digest_of_file


def open_text(sources: Sources, role: str, name: str) -> str:
    """Have a text file watched and recorded in provenance, and return its digest."""
    path = Path(name)
    if not path.is_file():
        raise WeightmillError(f"{role}={name} is not a file. It names a text in UTF-8.")
    sources.opened[role] = Checkpoint(name, path.parent, {}, {}, {}, {"text": path}, (path,))
    return digest_of_file(path)
