"""FP8 codes times their scales, as BF16."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from weightmill.dtypes import NUMPY, Array
from weightmill.errors import warn
from weightmill.tensors.kernels.fp8 import widen_fp8
from weightmill.tensors.recipes.recipe import Recipe
from weightmill.tensors.recipes.tensor import CHUNK_ELEMENTS, Tensor


@dataclass(frozen=True, eq=False)
class Widened(Tensor):
    """`bf16(f32(code) * f32(scale))`, with one scale per block.

    The codes are a stack of matrices of `height` rows. Each starts a grid of its own, so a ragged
    block ends every expert of a stack. `scales` holds those grids one below the other.
    """

    codes: Tensor
    scales: Tensor
    height: int
    block_rows: int
    block_cols: int

    @property
    def grain(self) -> int:
        # The kernel has a cost per block, which a chunk of whole blocks pays once.
        rows = super().grain
        if self.block_rows * self.cols > 8 * CHUNK_ELEMENTS:
            return rows
        return max(1, rows // self.block_rows) * self.block_rows

    def read(self, rows: range, cols: range) -> Array:
        if not rows or not cols:
            return np.empty((len(rows), len(cols)), NUMPY[self.dtype])
        bands = [self._band(band, cols) for band in self._bands(rows)]
        return bands[0] if len(bands) == 1 else np.concatenate(bands)

    def _bands(self, rows: range) -> Iterator[range]:
        for matrix in range(rows.start // self.height, (rows.stop - 1) // self.height + 1):
            top = matrix * self.height
            inside = range(max(rows.start - top, 0), min(rows.stop - top, self.height))
            for span in _cornered(inside, self.block_rows):
                yield range(top + span.start, top + span.stop)

    def _band(self, rows: range, cols: range) -> Array:
        matrix, row = divmod(rows.start, self.height)
        above = matrix * -(-self.height // self.block_rows)
        blocks = _blocks(range(row, row + len(rows)), self.block_rows)
        grid_rows = range(above + blocks.start, above + blocks.stop)
        windows = [
            widen_fp8(
                self.codes.read(rows, span),
                _as_float32(self.scales.read(grid_rows, _blocks(span, self.block_cols))),
                (self.block_rows, self.block_cols),
            )
            for span in _cornered(cols, self.block_cols)
        ]
        return windows[0] if len(windows) == 1 else np.concatenate(windows, axis=1)


def _cornered(span: range, block: int) -> list[range]:
    """The span as the kernel can take it: the rest of one block, then from a block's start on."""
    corner = -(-span.start // block) * block
    if span.start < corner < span.stop:
        return [range(span.start, corner), range(corner, span.stop)]
    return [span]


def _blocks(span: range, block: int) -> range:
    return range(span.start // block, (span.stop - 1) // block + 1)


def _as_float32(scales: Array) -> Array:
    if scales.dtype == np.uint8:  # ue8m0, saved by a torch that had no type for it
        scales = scales.view(NUMPY["F8_E8M0"])
    return scales.astype(np.float32, copy=False)


@dataclass(frozen=True, eq=False)
class Faithful(Recipe):
    """A BF16 tensor's bytes. NaN and infinity pass, with a warning."""

    @property
    def sizes(self) -> tuple[int, ...]:
        return (self.tensor.nbytes,)

    def chunks(self) -> Iterator[Array]:
        warned = False
        for chunk in self.tensor.chunks():
            # As integers, the largest magnitude of each sign is a maximum, which needs no copy.
            if not warned and (
                chunk.view(np.int16).max() >= 0x7F80 or chunk.view(np.uint16).max() >= 0xFF80
            ):
                warned = True
                warn(
                    f"{self.tensor.name} holds NaN or infinity. It is copied as it is, but the "
                    "model will compute nonsense, and other targets refuse it."
                )
            yield chunk
