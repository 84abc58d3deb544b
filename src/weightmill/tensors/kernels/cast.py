"""Conversion between float types, rounding to nearest even."""

from typing import Any

import numpy as np

from weightmill.dtypes import NUMPY, Array
from weightmill.tensors.kernels.backend import KIND, native, raise_fault, raw
from weightmill.tensors.kernels.faults import NotFinite, Overflow


def cast(values: Array, dtype: np.dtype[Any] | type, check: bool = True) -> Array:
    """A contiguous array of `dtype`, which may be `values` itself.

    With `check`, raises NotFinite or Overflow. Without it, NaN and infinity pass.
    """
    dtype = np.dtype(dtype)
    kernel = native("cast")
    same = values.dtype == dtype
    if kernel is None or values.dtype not in KIND or dtype not in KIND or (same and not check):
        return cast_twin(values, dtype, check)
    values = np.asarray(values, order="C")
    out = np.empty(0 if same else values.shape, dtype)
    fault = kernel(raw(values), KIND[values.dtype], raw(out), KIND[dtype])
    if fault and not check:
        return cast_twin(values, dtype, check)
    raise_fault(fault)
    return values if same else out


def cast_twin(values: Array, dtype: np.dtype[Any], check: bool = True) -> Array:
    with np.errstate(all="ignore"):
        # F64 rounds through F32, as it does in torch.
        direct = dtype in (values.dtype, NUMPY["F64"])
        wide = values if direct else values.astype(np.float32, copy=False)
        out = wide.astype(dtype, order="C", copy=False)
        if check and not np.isfinite(out).all():
            raise Overflow if np.isfinite(values).all() else NotFinite
    return out


def readable(values: Array) -> Array:
    """The values in a type that the C kernels widen as they read."""
    return values if values.dtype in KIND else cast_twin(values, NUMPY["F32"])
