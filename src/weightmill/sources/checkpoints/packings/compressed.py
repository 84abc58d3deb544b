"""compressed-tensors' integers: packed into words, or one to a byte."""

import numpy as np

from weightmill.dtypes import FLOATS, NUMPY
from weightmill.sources.checkpoints.packings.parts import Parts, group_size, misfit
from weightmill.sources.checkpoints.samples import sample_of
from weightmill.tensors.recipes.coded import Coded
from weightmill.tensors.recipes.streams import unpacked, unsigned
from weightmill.tensors.recipes.tensor import Tensor
from weightmill.tensors.recipes.views import concatenate, reshape, take, transpose, unstack

PACKING = "compressed-tensors"


def packed_integers(parts: Parts, packed_name: str) -> Coded:
    """The shapes give the bits, which a config may vary by module."""
    name = packed_name.removesuffix("_packed")
    words = parts.take(packed_name, ["I32"], PACKING)
    noted = parts.take(f"{name}_shape", ["I64", "I32"], PACKING)
    sample = sample_of(noted.name, parts.tensors, parts.samples)
    shape = tuple(np.frombuffer(sample, NUMPY[noted.dtype]).tolist())
    fitting = [bits for bits in range(1, 9) if -(-shape[-1] * bits // 32) == words.cols]
    if shape[:-1] != words.shape[:-1] or len(shape) not in (2, 3) or len(fitting) != 1:
        raise misfit(f"{PACKING} {list(shape)}", words)
    return _coded(parts, name, shape, unpacked(words, fitting[0], shape[-1]), fitting[0])


def bytewise_integers(parts: Parts, name: str) -> Coded:
    weight = parts.take(name, ["I8"], PACKING)
    matrix = reshape(weight, (weight.rows, weight.cols))
    return _coded(parts, name, weight.shape, unsigned(matrix, 8), 8)


def _coded(parts: Parts, name: str, shape: tuple[int, ...], codes: Tensor, bits: int) -> Coded:
    scales = parts.take(f"{name}_scale", FLOATS, PACKING)
    points = parts.take_if_any(f"{name}_zero_point", ["I32", "I8"], PACKING)
    index = parts.take_if_any(f"{name}_g_idx", ["I32", "I64"], PACKING)
    zeros = points and _zeros(points, scales, bits)
    group = group_size(codes.cols, scales.cols)
    if (
        group is None
        or codes.rows % scales.rows
        or (len(scales.shape) < 2 and scales.size > 1)
        or (points is not None and zeros is None)
        or (index is not None and index.shape != (codes.cols,))
    ):
        raise misfit(PACKING, codes, scales, points, index)

    def by_row(plane: Tensor) -> Tensor:
        """One scale may serve a block of rows, or all of them."""
        order = np.arange(codes.rows) // (codes.rows // plane.rows)
        return take(reshape(plane, (plane.rows, plane.cols)), order)

    return Coded(
        name,
        scales.dtype,
        shape,
        f"{PACKING} int{bits}",
        codes,
        bits,
        by_row(scales),
        group,
        zeros=zeros and by_row(zeros),
        index=index,
        is_ordered=index is None,
    )


def _zeros(points: Tensor, scales: Tensor, bits: int) -> Tensor | None:
    """None if they do not fit the scales. Words are packed down the columns of each matrix."""
    if points.dtype == "I8":
        return unsigned(points, bits) if points.shape == scales.shape else None
    if len(scales.shape) not in (2, 3):
        return None
    height = scales.shape[-2]
    if points.shape != (*scales.shape[:-2], -(-height * bits // 32), scales.cols):
        return None
    matrices = unstack(points) if len(points.shape) == 3 else [points]
    return concatenate([transpose(unpacked(transpose(each), bits, height)) for each in matrices])
