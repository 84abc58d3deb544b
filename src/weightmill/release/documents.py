"""The small files of a release, which are written once its models stand and are measured."""

from collections.abc import Mapping
from pathlib import Path

from weightmill.release.card import model_card
from weightmill.release.facts import CARD, MODELFILE, PLOT, TABLE, Facts
from weightmill.release.modelfile import modelfile
from weightmill.release.plot import Point, plot
from weightmill.release.table import Row, rows_of, table

_DISTANCES = {
    "generate": ("kl_divergence", "KL divergence"),
    "embed": ("cosine", "1 - cosine"),
    "rerank": ("score_error", "Score error"),
}


def documents(
    facts: Facts, folder: Path, figures: Mapping[str, Mapping[str, float]]
) -> dict[str, bytes]:
    """`figures` are by the label of each type, and empty if nothing was measured."""
    rows = rows_of(facts, folder, figures)
    texts = {TABLE: table(facts, rows), CARD: model_card(facts, rows), MODELFILE: modelfile(facts)}
    if figures:
        figure, measure = _DISTANCES[facts.task]
        points = [_point(row, figure) for row in rows]
        texts[PLOT] = plot(f"{facts.name}: size against quality", measure, points)
    return {name: text.encode() for name, text in texts.items()}


def _point(row: Row, figure: str) -> Point:
    value, error = row.figures[figure], row.figures[f"{figure}_se"]
    return Point(row.label, row.nbytes, 1 - value if figure == "cosine" else value, error)
