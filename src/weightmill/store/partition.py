"""Cutting a layout into parts.

The cut depends on names and sizes alone, so an edited tensor changes one part and no boundary.
"""

import re
from collections.abc import Callable, Iterable, Sequence

from weightmill.layout import Export, Folder, Layout, Piece, Section
from weightmill.store.blueprint import (
    Blueprint,
    Cached,
    Literal,
    Part,
    Producer,
    Segment,
    Span,
    Work,
    length,
    outline,
)
from weightmill.store.code import steps_digest
from weightmill.store.digests import digest_of
from weightmill.store.keys import Speller
from weightmill.tensors.recipes.recipe import Recipe
from weightmill.tensors.recipes.tensor import Stored

# A job's start costs as much as encoding about 100 MB, so parts are few. There are several even
# in a small model, so that fine-tunes share some, and none is so large that a kill loses much.
FEWEST_PARTS, USUAL_PARTS = 4, 12
SMALLEST_PART_BYTES, LARGEST_PART_BYTES = 200 << 20, 2 << 30

LAYER = re.compile(r"(?:^l|^(.*?)\.)(\d+)\.")
Layer = tuple[str, int]
OUTSIDE_LAYERS: Layer = ("", -1)

# Takes each part's work as soon as it is known, so that a huge layout is never held twice.
Keeper = Callable[[int, Work], None]


class _Gatherer:
    """The distinct recipes of one part."""

    def __init__(self, number: int, label: str, rule: str, speller: Speller) -> None:
        self.number, self.label, self.rule, self.speller = number, label, rule, speller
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
        content = (self.speller.spell(producer, spans, self.kinds), tuple(spans))
        if content not in self.by_content:
            sizes = enumerate(producer.sizes, self.sections)
            self.by_content[content] = [Cached(self.number, *size) for size in sizes]
            self.sections += len(self.by_content[content])
            self.producers.append(producer)
            self.spellings.append(content[0])
            self.spans += spans
            self.by_identity[id(producer)] = self.by_content[content]
        return self.by_content[content]

    def finish(self, files: dict[str, list[Segment]], keep: Keeper) -> Part:
        modules = tuple(sorted({kind.__module__ for kind in self.kinds}))
        code = steps_digest(modules)
        keep(self.number, Work(self.producers, modules, code, files))
        segments = [segment for file in files.values() for segment in file]
        return Part(
            self.rule,
            self.label,
            digest_of(code, self.spellings),
            tuple(self.spans),
            sum(sum(producer.sizes) for producer in self.producers),
            digest_of([(name, outline(file)) for name, file in files.items()]),
            tuple(segment for segment in segments if isinstance(segment, Span)),
            sum(map(length, segments)),
        )


def _segments(
    pieces: Iterable[Piece], speller: Speller, gatherer_of: Callable[[Recipe | Export], _Gatherer]
) -> list[Segment]:
    segments: list[Segment] = []
    for piece in pieces:
        if isinstance(piece, bytes):
            segments.append(piece)
        elif isinstance(piece, Section):
            segments.append(gatherer_of(piece.recipe).place(piece.recipe)[piece.number])
        elif isinstance(piece, Stored):
            segments.append(speller.span(piece))
        elif isinstance(piece, Export):
            segments += gatherer_of(piece).place(Literal(piece.data))
        else:
            segments += gatherer_of(piece).place(piece)
    return segments


def _layer(recipe: Recipe) -> Layer:
    found = LAYER.match(recipe.tensor.name)
    return (found[1] or "", int(found[2])) if found else OUTSIDE_LAYERS


def _runs_of_layers(recipes: Iterable[Recipe]) -> list[list[Layer]]:
    sizes: dict[Layer, int] = {}
    for recipe in recipes:
        sizes[_layer(recipe)] = sizes.get(_layer(recipe), 0) + recipe.nbytes
    outside = [[OUTSIDE_LAYERS]] if sizes.pop(OUTSIDE_LAYERS, None) is not None else []
    total = sum(sizes.values())
    count = min(USUAL_PARTS, total // SMALLEST_PART_BYTES)
    count = max(FEWEST_PARTS, count, total // LARGEST_PART_BYTES)
    runs: dict[int, list[Layer]] = {}
    before = 0
    for layer, size in sorted(sizes.items()):
        runs.setdefault((2 * before + size) * count // (2 * total + 1), []).append(layer)
        before += size
    return outside + list(runs.values())


def _label(run: Sequence[Layer]) -> str:
    if run[0] == OUTSIDE_LAYERS:
        return "embeddings"
    return f"layer {run[0][1]}" if len(run) == 1 else f"layers {run[0][1]} to {run[-1][1]}"


def _partition_file(layout: Layout, rule: str, keep: Keeper) -> Blueprint:
    pieces, speller = list(layout), Speller()
    recipes = [piece.recipe if isinstance(piece, Section) else piece for piece in pieces]
    gatherers: list[_Gatherer] = []
    home: dict[Layer | str, _Gatherer] = {}
    for run in _runs_of_layers(recipe for recipe in recipes if isinstance(recipe, Recipe)):
        gatherers.append(_Gatherer(len(gatherers), _label(run), rule, speller))
        home.update(dict.fromkeys(run, gatherers[-1]))
    for export in sorted({piece.rule for piece in pieces if isinstance(piece, Export)}):
        gatherers.append(_Gatherer(len(gatherers), export.partition("_")[2], export, speller))
        home[export] = gatherers[-1]
    segments = _segments(
        pieces,
        speller,
        lambda piece: home[piece.rule if isinstance(piece, Export) else _layer(piece)],
    )
    parts = [gatherer.finish({}, keep) for gatherer in gatherers]
    return Blueprint(parts, segments, {}, speller.names)


def _partition_folder(folder: Folder, rule: str, keep: Keeper) -> Blueprint:
    speller = Speller()
    parts: list[Part] = []
    for batch in folder.batches:
        gatherer = _Gatherer(len(parts), batch.label, rule, speller)

        def this_part(_: Recipe | Export, gatherer: _Gatherer = gatherer) -> _Gatherer:
            return gatherer

        files = {name: _segments(file, speller, this_part) for name, file in batch.files.items()}
        parts.append(gatherer.finish(files, keep))
    return Blueprint(parts, [], dict(folder.small_files), speller.names)


def partition(layout: Layout | Folder, rule: str, keep: Keeper) -> Blueprint:
    if isinstance(layout, Folder):
        return _partition_folder(layout, rule, keep)
    return _partition_file(layout, rule, keep)
