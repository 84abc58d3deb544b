"""A low-rank update, summed in a fixed order: the bytes of a BLAS product vary with the CPU."""

import numpy as np

from weightmill.dtypes import NUMPY, Array
from weightmill.tensors.kernels.backend import KIND, native, raw
from weightmill.tensors.kernels.cast import cast

PANEL = 16  # as in lora.c


def add_low_rank(base: Array, b: Array, a: Array, scale: float) -> Array:
    """`base + scale * (b @ a)` in F32. NaN and infinity pass, for the encoder to refuse."""
    (rows, rank), columns = b.shape, a.shape[1]
    if base.shape != (rows, columns) or len(a) != rank:
        raise ValueError(f"{b.shape} times {a.shape} cannot be added to {base.shape}")
    b, a = (cast(factor, NUMPY["F32"], check=False) for factor in (b, a))
    kernel = native("add_low_rank")
    if kernel is None or base.dtype not in KIND:
        base = cast(base, NUMPY["F32"], check=False)
    if kernel is None:
        return add_low_rank_twin(base, b, a, scale)
    if columns % PANEL:
        a = np.pad(a, ((0, 0), (0, -columns % PANEL)))
    panels = a.reshape(rank, a.shape[1] // PANEL, PANEL).swapaxes(0, 1)
    out = np.empty(base.shape, np.float32)
    buffers = raw(base), KIND[base.dtype], raw(b), raw(panels), raw(out)
    kernel(*buffers, rows, columns, rank, float(np.float32(scale)))
    return out


def add_low_rank_twin(base: Array, b: Array, a: Array, scale: float) -> Array:
    product = np.zeros(base.shape, np.float32)
    with np.errstate(all="ignore"):
        for column, row in zip(b.T, a, strict=True):
            product += column[:, None] * row
        merged: Array = base + np.float32(scale) * product
    return merged
