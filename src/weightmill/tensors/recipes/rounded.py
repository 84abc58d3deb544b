"""Rounding to a float type before the last step."""

from dataclasses import dataclass

from weightmill.dtypes import NUMPY, Array
from weightmill.tensors.kernels.cast import cast
from weightmill.tensors.recipes.tensor import Tensor


@dataclass(frozen=True, eq=False)
class Rounded(Tensor):
    source: Tensor

    @property
    def grain(self) -> int:
        return self.source.grain

    def read(self, rows: range, cols: range) -> Array:
        # The encoder refuses an infinity, by the tensor's name.
        return cast(self.source.read(rows, cols), NUMPY[self.dtype], check=False)


def rounded(tensor: Tensor, dtype: str) -> Tensor:
    return tensor if tensor.dtype == dtype else Rounded(tensor.name, dtype, tensor.shape, tensor)
