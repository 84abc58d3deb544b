"""Steps for the few small tensors of a tower that llama.cpp wants in another form."""

from dataclasses import dataclass
from decimal import Context, Decimal

import numpy as np

from weightmill.dtypes import Array
from weightmill.tensors.recipes.tensor import Tensor

# The last bit of exp and log varies with the processor and the C library. Decimal's does not.
_EXACT = Context(prec=60, traps=[])


@dataclass(frozen=True, eq=False)
class Softplus(Tensor):
    source: Tensor

    def read(self, rows: range, cols: range) -> Array:
        given = self.source.read(rows, cols).astype(np.float64)
        powers = (_EXACT.exp(Decimal(value)) for value in given.reshape(-1).tolist())
        values = [float(_EXACT.ln(_EXACT.add(power, 1))) for power in powers]
        return np.array(values, np.float32).reshape(given.shape)


@dataclass(frozen=True, eq=False)
class Bound(Tensor):
    source: Tensor

    def read(self, rows: range, cols: range) -> Array:
        most = np.finfo(np.float32).max
        return np.clip(self.source.read(rows, cols).astype(np.float32), -most, most)


def softplus(tensor: Tensor) -> Tensor:
    return Softplus(tensor.name, "F32", tensor.shape, tensor)


def bound(scalar: Tensor) -> Tensor:
    """A limit to clamp at, as a vector of one. The largest float32 stands for an infinite one."""
    return Bound(scalar.name, "F32", (1,), scalar)
