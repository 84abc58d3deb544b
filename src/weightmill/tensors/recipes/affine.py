"""MLX's affine quantisation, and the way back."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from weightmill.dtypes import NUMPY, Array
from weightmill.errors import WeightmillError
from weightmill.tensors.kernels.affine import dequantize_affine, quantize_affine
from weightmill.tensors.kernels.faults import Overflow
from weightmill.tensors.recipes.recipe import Recipe, naming_faults
from weightmill.tensors.recipes.tensor import Tensor


@dataclass(frozen=True, eq=False)
class Affine(Recipe):
    """Three sections: packed codes, scales and biases."""

    bits: int
    group_size: int
    # MLX gives scales and biases the type of the weights, and mlx_streaming takes them to be BF16.
    dtype: str = "BF16"

    @property
    def sizes(self) -> tuple[int, ...]:
        size = self.tensor.size
        per_group = size // self.group_size * NUMPY[self.dtype].itemsize
        return size * self.bits // 8, per_group, per_group

    def chunks(self) -> Iterator[Array]:
        scales, biases = [], []
        with naming_faults(self.tensor, self.dtype.lower()):
            for chunk in self.tensor.chunks():
                try:
                    codes, scale, bias = quantize_affine(
                        chunk, self.bits, self.group_size, self.dtype
                    )
                except Overflow:
                    # The usual remedy, another dtype, does not apply.
                    raise WeightmillError(
                        f"{self.tensor.name} holds values too large for affine quantisation. No "
                        "trained weight is so large: use another copy of the checkpoint."
                    ) from None
                scales.append(scale)
                biases.append(bias)
                yield codes
        yield from scales
        yield from biases


@dataclass(frozen=True, eq=False)
class Packed(Tensor):
    """A matrix that is stored quantised. It reads as float32."""

    weight: Tensor
    scales: Tensor
    biases: Tensor
    bits: int
    group_size: int

    def read(self, rows: range, cols: range) -> Array:
        if not rows or not cols:
            return np.empty((len(rows), len(cols)), np.float32)
        groups = range(cols.start // self.group_size, -(-cols.stop // self.group_size))
        words = self.group_size * self.bits // 32
        values = dequantize_affine(
            self.weight.read(rows, range(groups.start * words, groups.stop * words)),
            self.scales.read(rows, groups),
            self.biases.read(rows, groups),
            self.bits,
            self.group_size,
        )
        first = cols.start - groups.start * self.group_size
        return np.ascontiguousarray(values[:, first : first + len(cols)])
