"""imatrix.gguf: the importance matrix of the source on a text."""

from pathlib import Path

from weightmill.errors import WeightmillError
from weightmill.formats.gguf.write import exact_layout
from weightmill.formats.inputs import Sources
from weightmill.layout import Derived, Layout
from weightmill.settings import Settings
from weightmill.sources.checkpoints.checkpoint import Checkpoint
from weightmill.store.digests import digest_of_file


def describe(sources: Sources, settings: Settings) -> Layout:
    if settings.calibration is None:
        raise WeightmillError(
            "imatrix.gguf is measured on a text. Name one with --config calibration=TEXT."
        )
    text = open_text(sources, "calibration", settings.calibration)
    return [Derived("compute_imatrix", list(exact_layout(sources, settings)), (text,))]


def open_text(sources: Sources, role: str, name: str) -> str:
    """Have a text file watched and recorded in provenance, and return its digest."""
    path = Path(name)
    if not path.is_file():
        raise WeightmillError(f"{role}={name} is not a file. It names a text in UTF-8.")
    sources.opened[role] = Checkpoint(name, path.parent, {}, {}, {}, {"text": path}, (path,))
    return digest_of_file(path)
