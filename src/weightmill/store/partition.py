"""Cutting a layout into parts, batches of files and measurements.

The cut depends on names and shapes alone, so neither an edited tensor nor a tensor's own type
moves a boundary.
"""

import os
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from weightmill.layout import Batch, Export, Piece, Section
from weightmill.measuring import Documents, Measurement, Needs
from weightmill.store.code import code_digest, code_of
from weightmill.store.digests import digest_of
from weightmill.store.segments import (
    Cached,
    Kind,
    Literal,
    Producer,
    Segment,
    Span,
    length,
    outline,
    pack_segment,
)
from weightmill.store.spelling import Spelled, span_of, spell
from weightmill.tensors.recipes.recipe import Raw, Recipe
from weightmill.tensors.recipes.tensor import Stored

# A job's start costs as much as encoding about 30 million values, so parts are few. Their number
# is a power of two, so that the usual numbers of cores end together. There are several even in a
# small model, so that fine-tunes share some, and none is so large that a kill loses much.
FEWEST_PARTS, USUAL_PARTS = 4, 8
SMALL_MODEL_VALUES, LARGEST_PART_VALUES = 400_000_000, 1 << 29

LAYER = re.compile(r"(?:^l|^(.*?)\.)(\d+)\.")
Layer = tuple[str, int]
Sections = tuple[Cached, ...]  # of one recipe
OUTSIDE_LAYERS: Layer = ("", -1)
# These encode runs of layers. Any other rule makes a whole batch in one job.
CUT_RULES = ("serialize_weights", "export_tokenizer", "emit_graph")


@dataclass(frozen=True)
class Node:
    """A step that has no key yet. Its key will be of `template`, and of all that it `reads`."""

    kind: Kind
    rule: str  # empty if the job that needs it makes it
    label: str
    template: str
    reads: tuple[Span | int, ...]  # spans, and the numbers of other nodes
    needs: tuple[int, ...]  # the nodes that are made before it
    nbytes: int
    demands: Needs = field(default_factory=Needs)


class _Part:
    """The distinct recipes of one part, as they are gathered. A layout may have 200,000."""

    def __init__(self, number: int, label: str, rule: str) -> None:
        self.number, self.label, self.rule = number, label, rule
        self.kinds: set[type] = set()
        self.sections: list[Cached] = []
        self.placed: dict[tuple[str, tuple[Span, ...]], Sections] = {}  # by text and spans
        self.names: list[tuple[str, ...]] = []  # in the same order

    def place(self, producer: Producer, spelled: Spelled) -> Sections:
        content = (sys.intern(spelled.text), tuple(spelled.spans))  # Experts share a few texts.
        if content not in self.placed:
            sizes = enumerate(producer.sizes, len(self.sections))
            self.placed[content] = tuple(Cached(self.number, *size) for size in sizes)
            self.sections += self.placed[content]
            self.names.append(tuple(spelled.names))
            self.kinds |= spelled.kinds
        return self.placed[content]


class Graph:
    def __init__(
        self, save: Callable[[int, Any], None], is_streamed: Callable[[str], bool]
    ) -> None:
        """`save` takes what a node's job needs at once, so a huge layout is never held twice."""
        self.save, self.is_streamed = save, is_streamed
        self.nodes: dict[int, Node] = {}  # each after those that it reads
        self.names: dict[Span, str] = {}  # every span that is read, and its tensor's name
        self._numbers = count()
        self._added: dict[Batch | Measurement, int] = {}

    def add_batch(self, batch: Batch, rule: str, joined_by: str) -> int:
        """`rule` encodes its parts, and `joined_by` makes its files."""
        pieces = [piece for file in batch.files.values() for piece in file]
        is_cut = not rule or rule in CUT_RULES
        labels = _labels_of_layers(pieces) if is_cut else {}
        parts: dict[str, _Part] = {}
        placed: dict[Recipe | Export, Sections] = {}

        def place(piece: Recipe | Export) -> Sections:
            if piece not in placed:
                producer = Literal(piece.data) if isinstance(piece, Export) else piece
                spelled, by = self._spell(producer), rule if is_cut else ""
                if shards := sorted({s.path for s in spelled.spans if self.is_streamed(s.path)}):
                    label = ", ".join(map(os.path.basename, shards))
                elif not is_cut:
                    label = batch.label
                elif isinstance(piece, Export):
                    label, by = piece.rule.partition("_")[2], rule and piece.rule
                else:
                    label = labels[_layer(piece)]
                if label not in parts:
                    parts[label] = _Part(next(self._numbers), label, by)
                placed[piece] = parts[label].place(producer, spelled)
            return placed[piece]

        files = {name: self._segments(file, place) for name, file in batch.files.items()}
        placed.clear()
        needs = tuple(self._finish(parts.pop(label)) for label in list(parts))
        segments = [segment for file in files.values() for segment in file]
        reads = [each for each in segments if not isinstance(each, bytes)]
        number = self._added[batch] = next(self._numbers)
        self.save(number, {name: list(map(pack_segment, file)) for name, file in files.items()})
        self.nodes[number] = Node(
            "files",
            joined_by,
            batch.label,
            digest_of([(name, outline(file)) for name, file in files.items()]),
            tuple(each if isinstance(each, Span) else each.part for each in reads),
            needs,
            sum(map(length, segments)),
        )
        return number

    def add_measurement(self, step: Measurement) -> int:
        if step not in self._added:
            spelled, demands = self._spell(step), step.needs
            work = self.work_of(spelled)
            reads: list[Span | int] = [*spelled.spans]
            for number in work["steps"]:
                # Without the header, a model is not measured again under another name.
                node = self.nodes[number]
                reads += node.reads if node.kind == "files" and node.rule else [number]
            needs = tuple(number for number in work["steps"] if self.nodes[number].rule)
            code = code_digest((*code_of(spelled.kinds), *demands.code))
            template = digest_of(code, spelled.text)
            number = self._added[step] = next(self._numbers)
            self.save(number, work)
            self.nodes[number] = Node(
                "results",
                step.rule,
                step.label,
                template,
                tuple(reads),
                needs,
                demands.disk,
                demands,
            )
        return self._added[step]

    def add_documents(self, documents: Documents) -> dict[str, Any]:
        return self.work_of(self._spell(documents))

    def work_of(self, spelled: Spelled) -> dict[str, Any]:
        steps = [
            self.add_measurement(step) if isinstance(step, Measurement) else self._batch(step)
            for step in spelled.steps
        ]
        return {"spelled": [spelled.text, spelled.names, spelled.spans], "steps": steps}

    def _batch(self, batch: Batch) -> int:
        """One that is not part of the output is made by the job that reads it."""
        return self._added[batch] if batch in self._added else self.add_batch(batch, "", "")

    def _spell(self, value: object) -> Spelled:
        spelled = spell(value)
        for span, tensor in zip(spelled.spans, spelled.tensors, strict=True):
            self.names.setdefault(span, tensor.name)
        return spelled

    def _segments(
        self, pieces: Iterable[Piece], place: Callable[[Recipe | Export], Sections]
    ) -> list[Segment]:
        segments: list[Segment] = []
        for piece in pieces:
            if isinstance(piece, bytes):
                segments.append(piece)
            elif isinstance(piece, Section):
                segments.append(place(piece.recipe)[piece.number])
            elif not isinstance(piece, Stored):
                segments += place(piece)
            elif self.is_streamed(piece.path):  # Its shard is gone by the time of the link.
                segments += place(Raw(piece))
            else:
                self.names.setdefault(span_of(piece), piece.name)
                segments.append(span_of(piece))
        return segments

    def _finish(self, part: _Part) -> int:
        names, named = code_of(part.kinds), zip(part.placed, part.names, strict=True)
        recipes = [[text, own, spans] for (text, spans), own in named]
        self.save(part.number, {"recipes": recipes, "code": [names, code_digest(names)]})
        self.nodes[part.number] = Node(
            "part",
            part.rule,
            part.label,
            digest_of(code_digest(names), [text for text, _ in part.placed]),
            tuple(span for _, spans in part.placed for span in spans),
            (),
            sum(section.nbytes for section in part.sections),
        )
        return part.number


def _layer(recipe: Recipe) -> Layer:
    found = LAYER.match(recipe.tensor.name)
    return (found[1] or "", int(found[2])) if found else OUTSIDE_LAYERS


def _labels_of_layers(pieces: Iterable[Piece]) -> dict[Layer, str]:
    """Layers with one label are one part."""
    values: dict[Layer, int] = {}
    for piece in pieces:
        recipe = piece.recipe if isinstance(piece, Section) else piece
        if isinstance(recipe, Recipe):
            size = 0 if isinstance(piece, Section) and piece.number else recipe.tensor.size
            values[_layer(recipe)] = values.get(_layer(recipe), 0) + size
    values.pop(OUTSIDE_LAYERS, None)
    total = sum(values.values())
    parts = FEWEST_PARTS if total < SMALL_MODEL_VALUES else USUAL_PARTS
    while total > parts * LARGEST_PART_VALUES:
        parts *= 2
    runs: dict[int, list[Layer]] = {}
    before = 0
    for layer, size in sorted(values.items()):
        runs.setdefault((2 * before + size) * parts // (2 * total + 1), []).append(layer)
        before += size
    labels = {OUTSIDE_LAYERS: "embeddings"}
    for number, run in runs.items():
        label = _label(run)  # An encoder and a decoder may have the same numbers.
        labels |= dict.fromkeys(run, f"{label} ({number})" if label in labels.values() else label)
    return labels


def _label(run: Sequence[Layer]) -> str:
    return f"layer {run[0][1]}" if len(run) == 1 else f"layers {run[0][1]} to {run[-1][1]}"
