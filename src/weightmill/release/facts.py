"""What a release's documents and measurements need to know of its source."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from weightmill.formats.cards.front import Card

Task = Literal["generate", "embed", "rerank", "translate"]
TABLE, PLOT, CARD, MODELFILE = "quality.tsv", "quality.svg", "README.md", "Modelfile"


@dataclass(frozen=True)
class Facts:
    name: str
    architecture: str
    task: Task
    context: int
    card: Card
    quantises: str | None  # the hub id of the model, if the files are that model unchanged
    files: Mapping[str, tuple[str, ...]]  # the pieces of each model, by the label of its type
    projector: str | None
    matrix: str | None
    has_template: bool
    stops: tuple[str, ...]
    sampling: Mapping[str, float]  # by Ollama's names
    rebuild: Mapping[str, str]  # the settings, with words in place of local paths
    evaluation: str | None  # the path of the user's text, which no document may hold
    is_calibration: bool  # whether that text is also the one that the matrix was computed on
    unmeasurable: str | None  # why llama.cpp cannot measure this kind of model

    @property
    def suggested(self) -> str:
        """The type that the examples use."""
        return "Q4_K_M" if "Q4_K_M" in self.files else next(iter(self.files))
