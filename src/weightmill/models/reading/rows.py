"""The rows of a family's table of tensors, and finding each in a checkpoint."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from weightmill.dtypes import Array
from weightmill.models.reading.weights import Weights
from weightmill.tensors.recipes.arithmetic import add_one
from weightmill.tensors.recipes.tensor import Tensor, constant
from weightmill.tensors.recipes.views import transpose

Step = Callable[[Tensor], Tensor | list[Tensor]]


@dataclass(frozen=True)
class Weight:
    """One saved tensor. Rows with one GGUF name are joined, and a module may be in several rows."""

    module: str | tuple[str, ...]  # its spellings
    shape: tuple[int, ...]  # torch's: (out, in) for a matrix
    name: str = ""  # llama.cpp's, if `gguf.TensorNameMap` does not give it
    when: object = True  # whether the model has it
    bias: bool = False  # whether the module has one, which takes the same step
    bare: bool = False  # saved without ".weight", as is any with another `ending`
    transposed: bool = False  # saved (in, out)
    plus_one: bool = False  # a norm that multiplies by 1 + w
    # Finds it where a name does not say it all. It gives a part for each expert, if `stacked`.
    read: Callable[[Weights, "Weight"], Sequence[Tensor]] | None = None
    stacked: bool = False

    # For GGUF only.
    in_file: bool = True  # False if fields hold its values, or the graph needs none
    step: Step | None = None  # A list that it gives is stacked.
    ending: str = ".weight"
    f32: bool = False  # llama.cpp computes with this matrix in no other type
    block: str = ""  # what `within` puts before `name`

    @property
    def modules(self) -> tuple[str, ...]:
        return (self.module,) if isinstance(self.module, str) else self.module


@dataclass(frozen=True)
class Found:
    row: Weight
    key: str  # the first spelling of its saved name; empty if it is computed
    parts: tuple[Tensor, ...]  # as saved, but (out, in)

    @property
    def values(self) -> list[Tensor]:
        """What the model multiplies by."""
        return [add_one(part) if self.row.plus_one else part for part in self.parts]


def within(block: str, saved: str, rows: Iterable[Weight]) -> Iterator[Weight]:
    """Rows whose names start alike in GGUF and in the checkpoint: ("blk.3.", "layers.3.")."""
    for row in rows:
        modules = tuple(saved + module for module in row.modules)
        yield replace(row, module=modules, block=block + row.block)


def unused(*starts: str, when: object = True) -> Weight:
    """The tensors whose names start so may be saved, and the model does not compute with them."""

    def read(saved: Weights, row: Weight) -> list[Tensor]:
        saved.ignore(*row.modules)
        return []

    return Weight(starts, (), when=when, read=read)


def computed(name: str, values: Callable[[], Array], ending: str, when: object = True) -> Weight:
    """A tensor that llama.cpp reads and the checkpoint lacks."""

    def read(saved: Weights, row: Weight) -> list[Tensor]:
        return [constant(name + ending, values().astype(np.float32))]

    return Weight((), (), name, when=when, read=read, ending=ending)


def zero_bias(name: str, size: int, when: object = True) -> Weight:
    """For a graph that always adds a bias."""
    return computed(name, lambda: np.zeros(size), ".bias", when)


def find(rows: Iterable[Weight], saved: Weights) -> Iterator[Found]:
    """What is missing or unfit is stood in for, and `saved` reports it."""
    for row in (row for row in rows if row.when):
        ending = "" if row.bare or row.ending != ".weight" else ".weight"
        names = [module + ending for module in row.modules]
        if row.read:
            parts = tuple(row.read(saved, row))
        elif row.transposed:
            parts = (transpose(saved.take(names, *reversed(row.shape))),)
        else:
            parts = (saved.take(names, *row.shape),)
        if parts:
            yield Found(row, names[0] if names else "", parts)
        if row.bias:
            names = [f"{module}.bias" for module in row.modules]
            bias = replace(row, shape=row.shape[:1], ending=".bias", plus_one=False)
            yield Found(bias, names[0], (saved.take(names, *bias.shape),))
