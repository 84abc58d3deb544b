"""Steps that fold a constant part of a model's computation into its weights, as float32."""

from dataclasses import dataclass
from decimal import Context, Decimal

import numpy as np

from weightmill.dtypes import Array
from weightmill.tensors.recipes.tensor import Tensor

# The last bit of exp varies with the processor and the C library. Decimal's does not.
_EXACT = Context(prec=20, traps=[])


@dataclass(frozen=True, eq=False)
class Shifted(Tensor):
    source: Tensor
    amount: float

    def read(self, rows: range, cols: range) -> Array:
        return self.source.read(rows, cols).astype(np.float32) + np.float32(self.amount)


@dataclass(frozen=True, eq=False)
class Scaled(Tensor):
    source: Tensor
    factor: float

    @np.errstate(over="ignore")  # The encoder refuses an infinity, by the tensor's name.
    def read(self, rows: range, cols: range) -> Array:
        return self.source.read(rows, cols).astype(np.float32) * np.float32(self.factor)


@dataclass(frozen=True, eq=False)
class NegatedExp(Tensor):
    source: Tensor

    @np.errstate(over="ignore")
    def read(self, rows: range, cols: range) -> Array:
        logs = self.source.read(rows, cols).astype(np.float64)
        values = [-float(_EXACT.exp(Decimal(value))) for value in logs.reshape(-1).tolist()]
        return np.array(values).astype(np.float32).reshape(logs.shape)


@dataclass(frozen=True, eq=False)
class Difference(Tensor):
    source: Tensor
    less: Tensor

    def read(self, rows: range, cols: range) -> Array:
        first, second = (each.read(rows, cols) for each in (self.source, self.less))
        return first.astype(np.float32) - second.astype(np.float32)


def subtract(tensor: Tensor, less: Tensor) -> Tensor:
    return Difference(tensor.name, "F32", tensor.shape, tensor, less)


def add_one(tensor: Tensor) -> Tensor:
    """The weight of a norm that multiplies by 1 + w."""
    return Shifted(tensor.name, "F32", tensor.shape, tensor, 1.0)


def less_one(tensor: Tensor) -> Tensor:
    return Shifted(tensor.name, "F32", tensor.shape, tensor, -1.0)


def scale(tensor: Tensor, factor: float) -> Tensor:
    return tensor if factor == 1 else Scaled(tensor.name, "F32", tensor.shape, tensor, factor)


def negated_exp(tensor: Tensor) -> Tensor:
    """-exp(x), which turns a state-space layer's A_log into A. For small tensors only."""
    return NegatedExp(tensor.name, "F32", tensor.shape, tensor)
