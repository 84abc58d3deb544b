"""What a format returns: the bytes of an output, as a list of pieces."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from weightmill.measuring import Documents
from weightmill.tensors.recipes.recipe import Recipe
from weightmill.tensors.recipes.tensor import Stored


class Section(NamedTuple):
    """One section of a recipe that has several. The recipe runs once for all of them."""

    recipe: Recipe
    number: int


@dataclass(frozen=True)
class Export:
    """Literal bytes that are a part of their own, written by the named rule."""

    rule: Literal["export_tokenizer", "emit_graph"]
    data: bytes


# A `Stored` piece is copied from its file as it is.
Piece = bytes | Export | Recipe | Section | Stored
Layout = Iterable[Piece]


def nbytes(piece: Piece) -> int:
    if isinstance(piece, bytes):
        return len(piece)
    if isinstance(piece, Section):
        return piece.recipe.sizes[piece.number]
    if isinstance(piece, Export):
        return len(piece.data)
    return piece.nbytes


def whole_file(path: Path) -> Stored:
    """A file as one piece, such as a measurement's result."""
    return Stored(path.name, "U8", (path.stat().st_size,), str(path), 0)


@dataclass(frozen=True, eq=False)
class Batch:
    """The files of a folder that one job makes: a shard, or a layer."""

    label: str
    files: Mapping[str, Sequence[Piece]]  # by path inside the folder


@dataclass(frozen=True)
class Folder:
    """The layout of a folder target. The engine adds SHA256SUMS."""

    batches: Sequence[Batch]
    small_files: Mapping[str, bytes]  # indexes, config and tokenizer files
    documents: Documents | None = None  # files that are written last, from measurements
    provenance: str | None = None  # the name of a copy of the provenance inside the folder
