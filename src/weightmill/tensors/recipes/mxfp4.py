"""MXFP4 as checkpoints hold it, moved into ggml's blocks with no value changed."""

from dataclasses import dataclass

import numpy as np

from weightmill.dtypes import Array
from weightmill.errors import WeightmillError
from weightmill.tensors.recipes.tensor import Tensor

BLOCK_VALUES, CODE_BYTES = 32, 16
BLOCK_BYTES = 1 + CODE_BYTES
NAN_SCALE = 255
LOW_NIBBLES = np.uint64(0x0F0F0F0F0F0F0F0F)


@dataclass(frozen=True, eq=False)
class Repacked(Tensor):
    """A saved byte holds values 2i and 2i + 1. ggml's holds i and i + 16, after the scale."""

    codes: Tensor
    scales: Tensor

    def read(self, rows: range, cols: range) -> Array:
        scales = self.scales.read(rows, range(self.scales.cols)).view(np.uint8).reshape(-1)
        if (scales == NAN_SCALE).any():
            raise WeightmillError(
                f"{self.scales.name} holds NaN. The checkpoint is damaged: use another copy."
            )
        halves = self.codes.read(rows, range(self.codes.cols)).view("<u8").reshape(-1, 2)
        first, second, four = halves[:, 0], halves[:, 1], np.uint64(4)
        even = (first & LOW_NIBBLES) | (second & LOW_NIBBLES) << four
        odd = (first >> four & LOW_NIBBLES) | (second & ~LOW_NIBBLES)
        woven = even.view(np.uint8).astype("<u2") | odd.view(np.uint8).astype("<u2") << 8
        blocks = np.empty(len(scales), [("scale", "u1"), ("codes", f"V{CODE_BYTES}")])
        blocks["scale"], blocks["codes"] = scales, woven.view(f"V{CODE_BYTES}")
        matrix = blocks.view(np.uint8).reshape(len(rows), self.cols)
        return np.ascontiguousarray(matrix[:, cols.start : cols.stop])


def repack(codes: Tensor, scales: Tensor) -> Tensor:
    """Each is a matrix of bytes, with a row for each row of weights."""
    return Repacked(codes.name, "U8", (scales.rows, scales.cols * BLOCK_BYTES), codes, scales)
