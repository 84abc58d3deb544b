"""Cutting a layout into parts.

The cut depends on names and shapes alone, so neither an edited tensor nor a tensor's own type
moves a boundary.
"""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence

from weightmill.layout import Batch, Derived, Export, Folder, Layout, Piece, Section
from weightmill.store.blueprint import (
    WHOLE,
    Blueprint,
    Cached,
    Files,
    Literal,
    Part,
    Producer,
    Segment,
    Span,
    Work,
    length,
    outline,
)
from weightmill.store.code import files_digest, files_of
from weightmill.store.digests import digest_of
from weightmill.store.keys import Keys
from weightmill.tensors.recipes.recipe import Recipe
from weightmill.tensors.recipes.tensor import Stored

# A job's start costs as much as encoding about 30 million values, so parts are few. Their number
# is a power of two, so that the usual numbers of cores end together. There are several even in a
# small model, so that fine-tunes share some, and none is so large that a kill loses much.
FEWEST_PARTS, USUAL_PARTS = 4, 8
SMALL_MODEL_VALUES, LARGEST_PART_VALUES = 400_000_000, 1 << 29

LAYER = re.compile(r"(?:^l|^(.*?)\.)(\d+)\.")
Layer = tuple[str, int]
OUTSIDE_LAYERS: Layer = ("", -1)
CUT_RULES = ("serialize_weights", "export_tokenizer", "emit_graph")

# Takes what only one job needs as soon as it is known, so that a huge layout is never held twice.
Keeper = Callable[[str, object], None]


class _Gatherer:
    """The distinct recipes of one part."""

    def __init__(self, number: int, label: str, rule: str | None, keys: Keys) -> None:
        self.number, self.label, self.rule, self.keys = number, label, rule, keys
        self.producers: list[Producer] = []
        self.spellings: list[str] = []
        self.spans: list[Span] = []
        self.kinds: set[type] = set()
        self.sections = 0
        self.by_content: dict[tuple[str, tuple[Span, ...]], list[Cached]] = {}
        self.by_identity: dict[int, list[Cached]] = {}

    def place(self, producer: Producer) -> list[Cached]:
        if placed := self.by_identity.get(id(producer)):
            return placed
        spans: list[Span] = []
        content = (self.keys.spell(producer, spans, self.kinds), tuple(spans))
        if content not in self.by_content:
            sizes = enumerate(producer.sizes, self.sections)
            self.by_content[content] = [Cached(self.number, *size) for size in sizes]
            self.sections += len(self.by_content[content])
            self.producers.append(producer)
            self.spellings.append(content[0])
            self.spans += spans
            self.by_identity[id(producer)] = self.by_content[content]
        return self.by_content[content]

    def finish(self, keep: Keeper) -> Part:
        code_files = files_of(tuple(sorted({kind.__module__ for kind in self.kinds})))
        code = files_digest(code_files)
        keep(f"part-{self.number}", Work(self.producers, code_files, code))
        nbytes = sum(sum(producer.sizes) for producer in self.producers)
        template = digest_of(code, self.spellings)
        return Part(self.rule, self.label, template, tuple(self.spans), nbytes)


class _Cutter:
    def __init__(self, keep: Keeper) -> None:
        self.keep, self.keys = keep, Keys()
        self.parts: list[Part] = []
        self.batches: list[Files] = []

    def add(self, batch: Batch, rule: str | None, part_rule: str | None, is_cut: bool) -> int:
        """`rule` joins the files, and `part_rule` encodes each part in a job of its own."""
        pieces = [piece for file in batch.files.values() for piece in file]
        derived = {piece: self.derive(piece) for piece in pieces if isinstance(piece, Derived)}
        gatherers: list[_Gatherer] = []
        home: dict[Layer | str, _Gatherer] = {}

        def gather(label: str, by: str | None, members: Iterable[Layer | str]) -> None:
            gatherers.append(_Gatherer(len(self.parts) + len(gatherers), label, by, self.keys))
            home.update(dict.fromkeys(members, gatherers[-1]))

        def gatherer_of(piece: Recipe | Export) -> _Gatherer:
            if is_cut:
                return home[piece.rule if isinstance(piece, Export) else _layer(piece)]
            if not gatherers:
                gather(batch.label, None, ())
            return gatherers[0]

        if is_cut:
            for run in _runs_of_layers(pieces):
                gather(_label(run), part_rule, run)
            for export in sorted({piece.rule for piece in pieces if isinstance(piece, Export)}):
                gather(export.partition("_")[2], part_rule and export, [export])
        files = {
            name: self._segments(file, gatherer_of, derived) for name, file in batch.files.items()
        }
        self.parts += [gatherer.finish(self.keep) for gatherer in gatherers]
        self.keep(f"batch-{len(self.batches)}", files)
        segments = [segment for file in files.values() for segment in file]
        template = digest_of([(name, outline(file)) for name, file in files.items()])
        reads = tuple(
            segment if isinstance(segment, Span) else segment.part
            for segment in segments
            if not isinstance(segment, bytes)
        )
        nbytes = sum(map(length, segments))
        self.batches.append(Files(rule, batch.label, template, reads, nbytes, batch.dtype))
        return len(self.batches) - 1

    def derive(self, piece: Derived) -> int:
        model = self.add(Batch("the unquantised model", {WHOLE: piece.model}), None, None, True)
        label, guess = piece.rule.partition("_")[2], self.batches[model].nbytes // 8
        template = digest_of(piece.rule, piece.arguments)
        self.keep(f"part-{len(self.parts)}", (piece.rule, model, piece.arguments))
        self.parts.append(Part(piece.rule, label, template, (), guess, model))
        return len(self.parts) - 1

    def _segments(
        self,
        pieces: Iterable[Piece],
        gatherer_of: Callable[[Recipe | Export], _Gatherer],
        derived: Mapping[Derived, int],
    ) -> list[Segment]:
        segments: list[Segment] = []
        for piece in pieces:
            if isinstance(piece, bytes):
                segments.append(piece)
            elif isinstance(piece, Section):
                segments.append(gatherer_of(piece.recipe).place(piece.recipe)[piece.number])
            elif isinstance(piece, Stored):
                segments.append(self.keys.span(piece))
            elif isinstance(piece, Export):
                segments += gatherer_of(piece).place(Literal(piece.data))
            elif isinstance(piece, Derived):
                segments.append(Cached(derived[piece], 0, self.parts[derived[piece]].nbytes))
            else:
                segments += gatherer_of(piece).place(piece)
        return segments


def _layer(recipe: Recipe) -> Layer:
    found = LAYER.match(recipe.tensor.name)
    return (found[1] or "", int(found[2])) if found else OUTSIDE_LAYERS


def _runs_of_layers(pieces: Iterable[Piece]) -> list[list[Layer]]:
    values: dict[Layer, int] = {}
    for piece in pieces:
        recipe = piece.recipe if isinstance(piece, Section) and not piece.number else piece
        if isinstance(recipe, Recipe):
            values[_layer(recipe)] = values.get(_layer(recipe), 0) + recipe.tensor.size
    outside = [[OUTSIDE_LAYERS]] if values.pop(OUTSIDE_LAYERS, None) is not None else []
    total = sum(values.values())
    count = FEWEST_PARTS if total < SMALL_MODEL_VALUES else USUAL_PARTS
    while total > count * LARGEST_PART_VALUES:
        count *= 2
    runs: dict[int, list[Layer]] = {}
    before = 0
    for layer, size in sorted(values.items()):
        runs.setdefault((2 * before + size) * count // (2 * total + 1), []).append(layer)
        before += size
    return outside + list(runs.values())


def _label(run: Sequence[Layer]) -> str:
    if run[0] == OUTSIDE_LAYERS:
        return "embeddings"
    return f"layer {run[0][1]}" if len(run) == 1 else f"layers {run[0][1]} to {run[-1][1]}"


def partition(layout: Layout | Folder, rule: str, keep: Keeper) -> Blueprint:
    """One of CUT_RULES encodes runs of layers. Any other rule makes a whole batch in one job."""
    cutter, is_cut = _Cutter(keep), rule in CUT_RULES
    if not isinstance(layout, Folder):
        cutter.add(Batch("the file", {WHOLE: list(layout)}), None, rule, True)
        return Blueprint(cutter.parts, cutter.batches, {}, cutter.keys.names)
    for batch in layout.batches:
        cutter.add(batch, "assemble_files" if is_cut else rule, rule, is_cut)
    reference = cutter.derive(layout.reference) if layout.reference else None
    keep("facts", layout.facts)
    small_files = dict(layout.small_files)
    return Blueprint(cutter.parts, cutter.batches, small_files, cutter.keys.names, reference)
