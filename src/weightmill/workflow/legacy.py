"""Layouts that still hold `Derived` pieces, as measurements."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from weightmill.errors import warn
from weightmill.layout import Batch, Folder, Layout
from weightmill.measuring import Documents, Job, Measurement, Needs, can_run


@dataclass(frozen=True, eq=False)
class Reference(Measurement):
    rule = "measure_reference"
    model: Batch
    arguments: tuple[Any, ...]
    facts: Any

    @property
    def needs(self) -> Needs:
        return Needs(programs=("llama-perplexity",), code=("release/quality.py",), disk=1 << 27)

    def run(self, job: Job) -> None:
        from weightmill.release import quality

        quality.write_reference(
            job.path(self.model) / "m", self.facts, job.folder / "r", job.threads
        )


@dataclass(frozen=True, eq=False)
class Quality(Measurement):
    rule = "measure_quality"
    model: Batch
    reference: Reference

    def run(self, job: Job) -> None:
        from weightmill.release import quality

        model, reference = job.path(self.model) / min(self.model.files), job.path(self.reference)
        figures = quality.measure(model, reference / "r", self.reference.facts, job.threads)
        (job.folder / "figures").write_text(json.dumps(figures))


@dataclass(frozen=True, eq=False)
class Cards(Documents):
    facts: Any
    figures: dict[str, Quality]

    def write(self, job: Job) -> Mapping[str, bytes]:
        from weightmill.release.documents import documents

        steps = self.figures.items()
        figures = {name: json.loads((job.path(it) / "figures").read_bytes()) for name, it in steps}
        return documents(self.facts, job.folder, figures)


def adapted(layout: Layout | Folder) -> Layout | Folder:
    if not isinstance(layout, Folder) or layout.facts is None:
        return layout
    facts: Any = layout.facts
    batches = layout.batches
    figures = {}
    if layout.reference and can_run("llama-perplexity"):
        few = {"name": "", "card": None, "files": {}, "rebuild": {}, "projector": None}
        model = Batch("", {"m": layout.reference.model})
        reference = Reference("reference", model, layout.reference.arguments, replace(facts, **few))
        figures = {
            each.label: Quality(each.label, each, reference) for each in batches if each.dtype
        }
    elif layout.reference:
        warn(
            "The release's quality is not measured, because llama-perplexity is not on PATH. "
            "Install llama.cpp, or add --sdm conda to take it from envs/."
        )
    return replace(layout, batches=batches, documents=Cards(facts, figures))
