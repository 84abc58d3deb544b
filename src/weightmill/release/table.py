"""quality.tsv: a row for each type of a release."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from weightmill.formats.gguf.source import read_pieces
from weightmill.release.facts import Facts

FIGURES = ("kl_divergence", "top1_agreement", "perplexity")
FIGURES_BY_TASK = {"embed": ("cosine",), "rerank": ("score_error",)}


@dataclass(frozen=True)
class Row:
    label: str
    files: Sequence[str]
    nbytes: int  # of all pieces
    bits_per_weight: float  # without the header, as llama.cpp counts them
    figures: Mapping[str, float]  # empty if it was not measured


def rows_of(facts: Facts, folder: Path, figures: Mapping[str, Mapping[str, float]]) -> list[Row]:
    """The largest first."""
    rows = []
    for label, files in facts.files.items():
        tensors = [i for header in read_pieces(folder / files[0]).values() for i in header.tensors]
        bits = 8 * sum(i.nbytes for i in tensors) / sum(math.prod(i.shape) for i in tensors)
        nbytes = sum((folder / name).stat().st_size for name in files)
        rows.append(Row(label, files, nbytes, bits, figures.get(label, {})))
    return sorted(rows, key=lambda row: (-row.nbytes, row.label))


def table(facts: Facts, rows: Sequence[Row]) -> str:
    """A figure that was not measured is an empty cell."""
    columns = [
        f"{name}{ending}"
        for names in (FIGURES, FIGURES_BY_TASK.get(facts.task, ()))
        for ending in ("", "_se")
        for name in names
    ]
    lines = [["file", "dtype", "bytes", "bits_per_weight", *columns]]
    for row in rows:
        cells = (f"{row.figures[name]:.8g}" if name in row.figures else "" for name in columns)
        sizes = (str(row.nbytes), f"{row.bits_per_weight:.3f}")
        lines.append([row.files[0], row.label.lower(), *sizes, *cells])
    return "".join("\t".join(line) + "\n" for line in lines)
