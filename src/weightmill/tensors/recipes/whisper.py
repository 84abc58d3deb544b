"""Two steps that whisper.cpp's conventions call for."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from weightmill.dtypes import NUMPY, Array
from weightmill.errors import WeightmillError
from weightmill.tensors.kernels.cast import cast
from weightmill.tensors.recipes.recipe import Recipe, naming_faults
from weightmill.tensors.recipes.tensor import Tensor


@dataclass(frozen=True, eq=False)
class Halved(Tensor):
    """The values as an f16 file holds them."""

    source: Tensor

    def read(self, rows: range, cols: range) -> Array:
        with naming_faults(self, "f16"):
            return cast(self.source.read(rows, cols), NUMPY["F16"])


def halved(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype == "F16" else Halved(tensor.name, "F16", tensor.shape, tensor)


@dataclass(frozen=True, eq=False)
class SameAsEmbedding(Recipe):
    """No bytes: a refusal unless the output matrix has the embedding's values."""

    embedding: Tensor

    @property
    def sizes(self) -> tuple[int, ...]:
        return (0,)

    def chunks(self) -> Iterator[Array]:
        first = 0
        for chunk in self.tensor.chunks():
            other = self.embedding.read(range(first, first + len(chunk)), range(self.tensor.cols))
            # A NaN in both is left to the embedding's own recipe, which has the right message.
            if not np.array_equal(chunk.astype(float), other.astype(float), equal_nan=True):
                raise WeightmillError(
                    f"{self.tensor.name} differs from {self.embedding.name}, and whisper.cpp uses "
                    "the embedding for both. Train with the two tied, and leave both out of an "
                    "adapter."
                )
            first += len(chunk)
        yield from ()
