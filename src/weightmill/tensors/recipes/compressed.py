"""A matrix in one of the schemes of compressed-tensors."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from weightmill.dtypes import NUMPY, Array
from weightmill.errors import WeightmillError
from weightmill.tensors.kernels.cast import cast
from weightmill.tensors.kernels.compressed import (
    FP4,
    SCHEMES,
    compress,
    group_peaks,
    overall_scale,
    paired,
)
from weightmill.tensors.recipes.fitted import Feedback, bands, fit_int4
from weightmill.tensors.recipes.recipe import Recipe, naming_faults
from weightmill.tensors.recipes.tensor import Tensor


@dataclass(frozen=True, eq=False)
class Compressed(Recipe):
    """Sections: the codes, the scales, and for FP4 the global scale. The tensor is in floats."""

    scheme: str
    fused: tuple[Tensor, ...] = ()  # the other matrices under the global scale
    feedback: Feedback | None = None  # for w4a16

    @property
    def scale_dtype(self) -> str:
        return "F8_E4M3" if SCHEMES[self.scheme].codes == FP4 else self.tensor.dtype

    @property
    def sizes(self) -> tuple[int, ...]:
        scheme, tensor = SCHEMES[self.scheme], self.tensor
        scales = math.prod(scheme.scales_shape(tensor.rows, tensor.cols))
        sizes = tensor.size * scheme.bits // 8, scales * NUMPY[self.scale_dtype].itemsize
        return (*sizes, 4) if scheme.codes == FP4 else sizes

    def chunks(self) -> Iterator[Array]:
        scheme, scales = SCHEMES[self.scheme], []
        overall = self._overall() if scheme.codes == FP4 else 1.0
        with naming_faults(self.tensor, self.scheme):
            for band in bands(self.tensor) if self.feedback else _bands(self.tensor, scheme.height):
                if self.feedback:
                    signed, steps = fit_int4(band, 128, self.scale_dtype, self.feedback)
                    codes, scale = paired((signed + 8).view(np.uint8)), cast(steps, band.dtype)
                else:
                    codes, scale = compress(band, scheme, overall)
                scales.append(scale)
                yield codes
        yield from scales
        if scheme.codes == FP4:
            yield np.array([overall], np.float32)

    def _overall(self) -> float:
        peak, matrices = 0.0, (self.tensor, *self.fused)
        for matrix in matrices:
            with naming_faults(matrix, self.scheme):
                for chunk in matrix.chunks():
                    peak = max(peak, float(group_peaks(chunk, matrix.cols).max()))
        is_mixed = any(matrix.dtype != self.tensor.dtype for matrix in matrices)
        return overall_scale(peak, NUMPY["F32" if is_mixed else self.tensor.dtype])


@dataclass(frozen=True, eq=False)
class SharedScale(Recipe):
    """A source's own global scale, which must be that of the matrices that vLLM joins to its."""

    others: tuple[Tensor, ...]

    @property
    def sizes(self) -> tuple[int, ...]:
        return (self.tensor.nbytes,)

    def chunks(self) -> Iterator[Array]:
        scale = self.tensor.load()
        for other in self.others:
            if other.load() != scale:
                raise WeightmillError(
                    f"{self.tensor.name} and {other.name} have different global scales, and vLLM "
                    "gives both one. Build output/bf16, and use that folder as the source."
                )
        yield scale


def _bands(tensor: Tensor, height: int) -> Iterator[Array]:
    """Whole rows, in multiples of `height`."""
    if height == 1:
        yield from tensor.chunks()
        return
    grain = max(1, tensor.grain // height) * height
    for start in range(0, tensor.rows, grain):
        yield tensor.read(range(start, min(start + grain, tensor.rows)), range(tensor.cols))
