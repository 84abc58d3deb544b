"""The weight that a parametrisation of torch's computes from what it saves."""

from dataclasses import dataclass

import numpy as np

from weightmill.dtypes import NUMPY, Array
from weightmill.tensors.recipes.tensor import CHUNK_ELEMENTS, Tensor


@dataclass(frozen=True, eq=False)
class Masked(Tensor):
    source: Tensor
    mask: Tensor

    def read(self, rows: range, cols: range) -> Array:
        mask = self.mask.read(rows, cols).astype(NUMPY[self.dtype])
        product: Array = self.source.read(rows, cols) * mask
        return product


@dataclass(frozen=True, eq=False)
class WithLengths(Tensor):
    """Each row scaled to a given length."""

    source: Tensor
    lengths: Tensor  # a column

    @np.errstate(all="ignore")  # The encoder refuses NaN, by the tensor's name.
    def read(self, rows: range, cols: range) -> Array:
        window = np.empty((len(rows), len(cols)), NUMPY[self.dtype])
        height = max(1, CHUNK_ELEMENTS // max(1, self.cols))
        for top in range(0, len(rows), height):
            band = rows[top : top + height]
            values = self.source.read(band, range(self.cols)).astype(np.float64)
            # A running sum has one order on every processor.
            found = np.sqrt(np.square(values).cumsum(axis=1)[:, -1:])
            scales = self.lengths.read(band, range(1)).astype(np.float64) / found
            window[top : top + height] = values[:, cols.start : cols.stop] * scales
        return window


def masked(source: Tensor, mask: Tensor) -> Tensor:
    return Masked(source.name, source.dtype, source.shape, source, mask)


def with_lengths(source: Tensor, lengths: Tensor) -> Tensor:
    return WithLengths(source.name, source.dtype, source.shape, source, lengths)
