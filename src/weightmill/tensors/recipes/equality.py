"""Whether two tensors hold the same values."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from weightmill.dtypes import Array
from weightmill.errors import WeightmillError
from weightmill.tensors.recipes.recipe import Recipe
from weightmill.tensors.recipes.tensor import Tensor


def same_values(first: Tensor, second: Tensor) -> bool:
    """For tensors of one shape. It reads no further than the first difference."""
    start = 0
    for chunk in first.chunks():
        other = second.read(range(start, start + len(chunk)), range(second.cols))
        start += len(chunk)
        if chunk.dtype == other.dtype and chunk.tobytes() == other.tobytes():
            continue
        if not np.array_equal(chunk.astype(np.float32), other.astype(np.float32)):
            return False
    return True


@dataclass(frozen=True, eq=False)
class SameValues(Recipe):
    """No bytes, and a refusal unless the head equals the embedding."""

    head: Tensor

    @property
    def sizes(self) -> tuple[int, ...]:
        return (0,)

    def chunks(self) -> Iterator[Array]:
        if not same_values(self.tensor, self.head):
            raise WeightmillError(
                f"config.json ties the head to the embedding, but {self.head.name} differs from "
                f"{self.tensor.name}, as the download has now shown. Run again to get both, "
                "with keep_source=true."
            )
        yield from ()
