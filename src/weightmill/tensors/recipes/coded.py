"""A weight that its source holds as codes and scales, whichever library packed it."""

from dataclasses import dataclass

import numpy as np

from weightmill.dtypes import NUMPY, Array
from weightmill.errors import WeightmillError
from weightmill.tensors.kernels.cast import cast
from weightmill.tensors.recipes.tensor import CHUNK_ELEMENTS, Tensor, constant

_MAGNITUDES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
E2M1 = constant("E2M1", np.concatenate([_MAGNITUDES, -_MAGNITUDES]))
E4M3 = constant("E4M3", np.arange(256, dtype=np.uint8).view(NUMPY["F8_E4M3"]).astype(np.float32))


@dataclass(frozen=True, eq=False)
class Coded(Tensor):
    """`level * scale * factor + bias` in float32, rounded to `dtype`.

    A code's level is its entry of `levels`, or else the code less its zero. Without `zeros`, that
    is the middle code, or 0 where there are biases.
    """

    packing: str  # what messages call it
    codes: Tensor  # a byte for each value
    bits: int
    scales: Tensor  # a row for each row of codes, and a column for each group
    group: int
    zeros: Tensor | None = None  # bytes, one for each scale
    biases: Tensor | None = None  # one for each scale
    levels: Tensor | None = None
    factor: float = 1.0
    index: Tensor | None = None  # the group of each column, where that is stored
    # What the config says of values that cannot be read while planning. No value depends on it.
    is_ordered: bool = True  # `index` counts up, as if there were none
    is_symmetric: bool = False  # `zeros` all are the middle code

    @property
    def middle(self) -> int:
        return 1 << self.bits - 1

    @property
    def grain(self) -> int:
        # Codes that are stored (in, out) cost a read for each column, so their bands are wide.
        return min(self.codes.grain, 4 * super().grain)

    def read(self, rows: range, cols: range) -> Array:
        window = np.empty((len(rows), len(cols)), NUMPY[self.dtype])
        if not window.size:
            return window
        groups = self.groups(cols)
        across = range(int(groups.min()), int(groups.max()) + 1)
        groups -= across.start
        is_whole = len(groups) == len(across) * self.group
        is_whole = is_whole and np.array_equal(groups, np.arange(len(groups)) // self.group)
        codes = self.codes.read(rows, cols)
        planes = [
            None if plane is None else as_float32(plane.read(rows, across))
            for plane in (self.scales, self.zeros, self.biases)
        ]

        def spread(plane: Array | None, band: slice) -> Array | None:
            if plane is None:
                return None
            return plane[band, :, None] if is_whole else plane[band].take(groups, axis=1)

        height = max(1, CHUNK_ELEMENTS // 4 // len(cols))
        for top in range(0, len(rows), height):
            band = slice(top, top + height)
            own = codes[band].reshape(-1, len(across), self.group) if is_whole else codes[band]
            values = self._values(own, *(spread(plane, band) for plane in planes))
            window[band] = values.reshape(-1, len(cols))
        return window

    def groups(self, cols: range) -> Array:
        """The group of each of these columns."""
        in_turn: Array = np.arange(cols.start, cols.stop) // self.group
        if self.index is None:
            return in_turn
        stored: Array = self.index.read(range(1), cols)[0].astype(np.int64)
        if (stored == -1).all():  # as compressed-tensors leaves one that it never filled
            return in_turn
        if stored.min() < 0 or stored.max() >= self.scales.cols:
            raise WeightmillError(
                f"{self.index.name} names a group that {self.scales.name} lacks. The checkpoint "
                "is damaged: use another copy."
            )
        return stored

    @np.errstate(all="ignore")  # The encoder refuses NaN and infinity, by the tensor's name.
    def _values(
        self, codes: Array, scales: Array | None, zeros: Array | None, biases: Array | None
    ) -> Array:
        if self.levels is not None:
            values = as_float32(self.levels.load()).take(codes)
        else:
            values = codes.astype(np.float32)
            if biases is None:
                values -= np.float32(self.middle) if zeros is None else zeros
        values *= scales
        if self.factor != 1:
            values *= np.float32(self.factor)
        if biases is not None:  # MLX rounds the product before it adds
            values = as_float32(cast(values, NUMPY[self.dtype], check=False)) + biases
        return cast(values, NUMPY[self.dtype], check=False)


@dataclass(frozen=True, eq=False)
class Rescaled(Tensor):
    """NVFP4's scales: each block's, with one more for the whole tensor."""

    blocks: Tensor
    overall: Tensor
    divides: bool

    @np.errstate(all="ignore")
    def read(self, rows: range, cols: range) -> Array:
        blocks = as_float32(self.blocks.read(rows, cols))
        overall = as_float32(self.overall.load().reshape(1))
        scales: Array = blocks / overall if self.divides else blocks * overall
        return scales


def as_float32(values: Array) -> Array:
    return cast(values, NUMPY["F32"], check=False)
