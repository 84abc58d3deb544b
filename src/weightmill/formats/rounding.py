"""Whether an output rounds weights that its source had already rounded."""

from collections.abc import Iterable, Iterator
from dataclasses import fields

from weightmill.layout import Folder, Piece, Section
from weightmill.tensors.recipes.coded import Coded
from weightmill.tensors.recipes.keeping import Kept
from weightmill.tensors.recipes.recipe import Recipe
from weightmill.tensors.recipes.tensor import Stored, Tensor

FLOAT_BYTES = 2  # an encoding with fewer for each value rounds


def rounded_twice(layout: Iterable[Piece] | Folder) -> str | None:
    """A sentence for the run and the card, if any packed weight is quantised anew."""
    packings: set[str] = set()
    for piece in _pieces(layout):
        recipe = piece.recipe if isinstance(piece, Section) else piece
        if isinstance(recipe, Recipe) and not isinstance(recipe, Kept):
            tensor = recipe.tensor
            if 0 < recipe.nbytes < min(FLOAT_BYTES * tensor.size, tensor.nbytes):
                packings.update(_packings(tensor))
    if not (names := " and ".join(sorted(packings))):
        return None
    return (
        f"Weights were rounded twice: the source holds them as {names}, and they were quantised "
        "again. The model that the source was quantised from would give a closer result."
    )


def _pieces(layout: Iterable[Piece] | Folder) -> Iterator[Piece]:
    if not isinstance(layout, Folder):
        return iter(layout)
    return (piece for batch in layout.batches for file in batch.files.values() for piece in file)


def _packings(tensor: Tensor) -> Iterator[str]:
    if isinstance(tensor, Coded):
        yield tensor.packing
    elif not isinstance(tensor, Stored):
        for value in (getattr(tensor, field.name) for field in fields(tensor)):
            for each in value if isinstance(value, tuple) else (value,):
                if isinstance(each, Tensor):
                    yield from _packings(each)
