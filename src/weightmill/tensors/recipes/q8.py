"""The q8 of .pap, whose blocks run through the flattened tensor and so may cross rows."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from weightmill.dtypes import NUMPY, Array
from weightmill.tensors.kernels.cast import cast
from weightmill.tensors.kernels.q8 import BLOCK, BLOCK_BYTES, dequantize_q8, q8_bytes, quantize_q8
from weightmill.tensors.recipes.recipe import Recipe, naming_faults
from weightmill.tensors.recipes.tensor import CHUNK_ELEMENTS, Stored, Tensor

# Decoding this many unwanted values costs about as much as one more read.
SKIPPED_FOR_A_READ = 1 << 14


@dataclass(frozen=True, eq=False)
class Q8(Recipe):
    """The last block is short, not padded. Refuses NaN, infinity and scales beyond f16."""

    @property
    def sizes(self) -> tuple[int, ...]:
        return (q8_bytes(self.tensor.size),)

    def chunks(self) -> Iterator[Array]:
        with naming_faults(self.tensor, "q8"):
            if isinstance(self.tensor, Dequantized):
                # Quantising again would zero the values of blocks whose scale rounded to zero.
                for chunk in self.tensor.chunks():
                    cast(chunk, NUMPY["F32"])
                yield from self.tensor.blocks.chunks()
            else:
                yield from map(quantize_q8, _whole_blocks(self.tensor))


def _whole_blocks(tensor: Tensor) -> Iterator[Array]:
    """The flat values in runs that end on a block's edge, and then whatever is left."""
    left = np.empty(0, NUMPY[tensor.dtype])
    for chunk in tensor.chunks():
        flat = chunk.reshape(-1)
        if left.size:
            needed = BLOCK - left.size
            left, flat = np.concatenate([left, flat[:needed]]), flat[needed:]
            if left.size < BLOCK:
                continue
            yield left
        edge = flat.size - flat.size % BLOCK
        for start in range(0, edge, CHUNK_ELEMENTS):
            yield flat[start : min(start + CHUNK_ELEMENTS, edge)]
        left = flat[edge:].copy()
    if left.size:
        yield left


@dataclass(frozen=True, eq=False)
class Dequantized(Tensor):
    blocks: Stored  # one column of bytes

    def read(self, rows: range, cols: range) -> Array:
        width = self.cols
        if len(cols) == width:
            return self._values(rows.start * width, rows.stop * width).reshape(len(rows), width)
        window = np.empty((len(rows), len(cols)), np.float32)
        if width - len(cols) > SKIPPED_FOR_A_READ:
            for row, values in zip(rows, window, strict=True):
                values[:] = self._values(row * width + cols.start, row * width + cols.stop)
            return window
        for start in range(0, len(rows), self.grain):
            whole = self.read(rows[start : start + self.grain], range(width))
            window[start : start + self.grain] = whole[:, cols.start : cols.stop]
        return window

    def _values(self, start: int, stop: int) -> Array:
        block, skipped = divmod(start, BLOCK)
        data = self.blocks.read(range(block * BLOCK_BYTES, q8_bytes(stop)), range(1))
        return dequantize_q8(data.reshape(-1), stop - start + skipped)[skipped:]


def dequantized(name: str, path: str, offset: int, shape: tuple[int, ...]) -> Tensor:
    """The values of the q8 tensor at `offset` in a file."""
    blocks = Stored(name, "U8", (q8_bytes(math.prod(shape)), 1), path, offset)
    return Dequantized(name, "F32", shape, blocks)
