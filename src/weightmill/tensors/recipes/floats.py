"""Encoding as f32, f16 or bf16."""

from collections.abc import Iterator
from dataclasses import dataclass

from weightmill.dtypes import NUMPY, Array
from weightmill.tensors.kernels.cast import cast
from weightmill.tensors.recipes.recipe import Recipe, naming_faults


@dataclass(frozen=True, eq=False)
class Floats(Recipe):
    """Rounded to nearest even. Refuses NaN, infinity and overflow."""

    dtype: str  # F32, F16 or BF16

    @property
    def sizes(self) -> tuple[int, ...]:
        return (self.tensor.size * NUMPY[self.dtype].itemsize,)

    def chunks(self) -> Iterator[Array]:
        with naming_faults(self.tensor, self.dtype.lower()):
            for chunk in self.tensor.chunks():
                yield cast(chunk, NUMPY[self.dtype])
