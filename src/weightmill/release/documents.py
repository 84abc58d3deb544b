"""The last step of a release: its gate, and the files that are written from its measurements."""

import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from weightmill.errors import WeightmillError, warn
from weightmill.measuring import Documents, Job
from weightmill.release.card import comparison, joining, model_card, whole_name
from weightmill.release.facts import CARD, MODELFILE, PLOT, TABLE, Facts
from weightmill.release.plot import Point, plot
from weightmill.release.quality import Quality, read_figures
from weightmill.release.table import (
    Row,
    fitted_pairs,
    is_better,
    published,
    rows_of,
    suggested,
    table,
)

_MEASURES = {"generate": "KL divergence", "embed": "1 - cosine", "rerank": "Score error"}
LONGEST_REPO_NAME = 96


@dataclass(frozen=True, eq=False)
class ReleaseDocuments(Documents):
    facts: Facts
    qualities: Mapping[str, Quality]  # by the label of each type. Empty if nothing is measured

    def write(self, job: Job) -> dict[str, bytes]:
        return documents(self.facts, self._rows(job))

    def closing(self, job: Job) -> list[str]:
        return list(closing(self.facts, self._rows(job), job.output))

    def _rows(self, job: Job) -> list[Row]:
        steps = self.qualities.items()
        return rows_of(self.facts, {label: read_figures(job.path(step)) for label, step in steps})


def documents(facts: Facts, rows: Sequence[Row]) -> dict[str, bytes]:
    _gate(published(rows), facts.max_kl)
    for fitted, named in fitted_pairs(rows):
        if not is_better(fitted, named):
            warn(comparison(fitted, named))
    texts = {TABLE: table(facts, rows), CARD: model_card(facts, rows)}
    if facts.modelfile.refusal is None:
        model = suggested(rows).model
        files = [whole_name(model)]
        files += [facts.projector] if facts.projector and facts.modelfile.takes_projector else []
        first = f"# First run: {shlex.join(joining(model))}\n" if model.files[1:] else ""
        texts[MODELFILE] = first + facts.modelfile.text(files)
    if facts.unmeasured is None:
        title = f"{facts.name}: size against quality"
        texts[PLOT] = plot(title, _MEASURES[facts.task], list(map(_point, rows)))
    return {name: text.encode() for name, text in texts.items()}


def closing(facts: Facts, rows: Sequence[Row], folder: str) -> Iterator[str]:
    for row in published(rows):
        if row.collapse:
            yield f"The quality of {row.model.label} has collapsed: {row.collapse}."
    if facts.hint:
        yield facts.hint
    # Without an owner, the hub makes it under the name of whoever is logged in.
    words = re.findall(r"[A-Za-z0-9_]+(?:\.[A-Za-z0-9_]+)*", facts.name)
    repo = "-".join(words)[: LONGEST_REPO_NAME - len("-GGUF")].rstrip(".-") or "model"
    place = f"./{folder}" if folder.startswith("-") else folder
    yield f"To publish it: {shlex.join(['hf', 'upload', f'{repo}-GGUF', place, '.'])}"


def _gate(rows: Sequence[Row], max_kl: float | None) -> None:
    if max_kl is None:
        return
    if over := [row for row in rows if row.distance[0] > max_kl]:
        found = ", ".join(f"{row.model.label} has {row.distance[0]:.4g}" for row in over)
        raise WeightmillError(
            f"The release is not published, because its KL divergence is over max_kl={max_kl:g}: "
            f"{found}. Take such types out of quants, set calibration=TEXT, or raise max_kl."
        )


def _point(row: Row) -> Point:
    model = row.model
    label = model.label if model.files else f"{model.label} (not included)"
    return Point(label, model.nbytes, *row.distance, is_fitted=model.peer is not None)
