"""The ncnn runtime's operations, in float32.

Each takes only the shapes that the runtime computes correctly, and raises ValueError for others,
where the runtime would go on with wrong values.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from weightmill.dtypes import Array

MOST_PRODUCT_ELEMENTS = 1 << 26
_ARITHMETIC = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": np.divide}


def _expect(holds: bool, *operands: Array) -> None:
    if not holds:
        raise ValueError(f"it cannot take {' and '.join(str(list(x.shape)) for x in operands)}")


def embed(table: Array, index: Array) -> Array:
    _expect(index.shape == (1,), index)
    if not -1 < index[0] < len(table):
        raise ValueError(f"it has no row {index[0]}")
    row = int(index[0])
    return table[row : row + 1]


def unary(x: Array, kind: str) -> Array:
    result: Array = x * x if kind == "Square" else 1 / np.sqrt(x)
    return result


def reduction(x: Array, kind: str, axis: int) -> Array:
    _expect(axis <= x.ndim and x.size > 0, x)
    result: Array = x.reshape(*x.shape[:axis], -1).mean(axis=-1)
    return result


def binary(x: Array, *rest: Any) -> Array:
    if isinstance(rest[0], str):
        kind, y = rest[0], np.float32(rest[2])
    else:
        y, kind = rest[:2]
        if x.shape != y.shape:
            _expect(x.ndim == 2 and y.size == len(y) and len(y) in x.shape, x, y)
            y = y.reshape((-1, 1) if len(x) == len(y) else (1, -1))
    result: Array = _ARITHMETIC[kind](x, y)
    return result


def matmul(x: Array, y: Array) -> Array:
    result: Array
    if x.ndim == y.ndim == 2:
        _expect(x.shape[1] == y.shape[1] and len(x) * len(y) <= MOST_PRODUCT_ELEMENTS, x, y)
        result = x @ y.T
    elif x.ndim == y.ndim == 3:
        _expect(y.shape == (1, *x.shape[1:]), x, y)
        result = np.einsum("thd,hd->th", x, y[0])
    else:
        _expect(x.ndim == 3 and y.shape == x.shape[:2], x, y)
        result = np.einsum("thd,th->hd", x, y)[None]
    return result


def reshape(x: Array, rank: int, *dims: int) -> Array:
    _expect(-1 not in dims[x.ndim :], x)
    return x.reshape([x.shape[axis] if size == -1 else size for axis, size in enumerate(dims)])


def posenc(x: Array, cos: Array, sin: Array, use_last: int) -> Array:
    _expect(x.ndim == 3 and cos.ndim == 2 and cos.shape == sin.shape, x, cos, sin)
    _expect(x.shape[2] == 2 * cos.shape[1] and len(cos) >= (1 if use_last else len(x)), x, cos)
    rows = slice(-1, None) if use_last else slice(len(x))
    cos, sin = cos[rows, None], sin[rows, None]
    even, odd = x[..., 0::2], x[..., 1::2]
    return np.stack([even * cos - odd * sin, even * sin + odd * cos], axis=-1).reshape(x.shape)


def concat(cache: Array, row: Array, axis: int) -> Array:
    _expect(row.shape == (1, *cache.shape[1:]), cache, row)
    return np.concatenate([cache, row])


def softmax(x: Array, axis: int) -> Array:
    _expect(x.ndim == 2, x)
    powers = np.exp(x - x.max(axis=0))
    result: Array = powers / powers.sum(axis=0)
    return result


def swish(x: Array) -> Array:
    result: Array = x / (1 + np.exp(-x))
    return result


# Each is called with a node's inputs and then its parameters.
OPS: dict[str, Callable[..., Array]] = {
    "UnaryOp": unary,
    "Reduction": reduction,
    "BinaryOp": binary,
    "Matmul": matmul,
    "Reshape": reshape,
    "Posenc": posenc,
    "Concat": concat,
    "Softmax": softmax,
    "Swish": swish,
}
