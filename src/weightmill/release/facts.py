"""What a release's documents need to know of its source and its files."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from weightmill.formats.gguf.imatrix import FILE_NAME
from weightmill.release.ollama.modelfile import Modelfile

Task = Literal["generate", "embed", "rerank", "translate"]
TABLE, PLOT, CARD, MODELFILE = "quality.tsv", "quality.svg", "README.md", "Modelfile"
MATRIX, TEMPLATE, PROVENANCE = FILE_NAME, "chat_template.jinja", "provenance.json"


@dataclass(frozen=True)
class Model:
    """The model in one type."""

    label: str
    files: tuple[str, ...]  # its pieces. None are published of one that is only compared with
    nbytes: int  # of all pieces
    bits_per_weight: float  # without the header, as llama.cpp counts them
    peer: str | None = None  # of a fitted model: the label of the named type of its size


@dataclass(frozen=True)
class Facts:
    name: str
    task: Task
    opening: str  # the card, as far as its introduction
    limits: tuple[str, ...]  # sentences of Markdown
    models: tuple[Model, ...]  # in the order of `quants`, and then their peers
    projector: str | None
    has_matrix: bool
    has_template: bool
    context: int  # the tokens for which `working_bytes` is
    working_bytes: int  # the memory that running takes, beside the model's file
    modelfile: Modelfile
    local: tuple[str, ...]  # the roles of the inputs that `reproduce` must be given
    rebuild: Mapping[str, str]  # the settings, with words in place of local paths
    has_own_text: bool
    is_calibration: bool  # whether the files were made with the text that they are measured on
    unmeasured: str | None  # why there are no figures
    max_kl: float | None
    hint: str | None = None  # for the publisher, at the end of the run
