"""A table of whole numbers by which a runtime picks among things, such as experts."""

from dataclasses import dataclass

import numpy as np

from weightmill.dtypes import Array
from weightmill.errors import WeightmillError
from weightmill.tensors.recipes.tensor import Tensor


@dataclass(frozen=True, eq=False)
class Indices(Tensor):
    source: Tensor
    count: int  # of the things

    def read(self, rows: range, cols: range) -> Array:
        values = self.source.read(rows, cols)
        if ((values < 0) | (values >= self.count)).any():
            raise WeightmillError(
                f"{self.name} holds a number outside 0 to {self.count - 1}, which config.json "
                "implies. Check that config.json belongs to these weights."
            )
        return values.astype(np.int32)


def indices(tensor: Tensor, count: int) -> Tensor:
    """As int32. The runtime would abort on one that is out of range, so that is refused."""
    return Indices(tensor.name, "I32", tensor.shape, tensor, count)
