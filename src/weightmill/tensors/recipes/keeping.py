"""A source's codes in a target's blocks, where those can hold them. Only scales are rounded."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from weightmill.dtypes import NUMPY, Array
from weightmill.gguf_types import ENCODINGS
from weightmill.tensors.kernels.cast import cast
from weightmill.tensors.kernels.faults import NotFinite
from weightmill.tensors.recipes.coded import E2M1, Coded, Rescaled, as_float32
from weightmill.tensors.recipes.codes import codes_of, regrouped
from weightmill.tensors.recipes.recipe import Recipe, naming_faults
from weightmill.tensors.recipes.streams import Nibbles, pack_bits
from weightmill.tensors.recipes.tensor import Tensor, constant

BLOCK = 32
NAN_EXPONENT = 255
# The bits of the types whose codes count from the middle, and of those with a bias in each block.
_CENTRED = {"q4_0": 4, "q5_0": 5, "q8_0": 8}
_BIASED = {"q4_1": 4, "q5_1": 5}
_DOUBLED = (2 * E2M1.load()).astype(np.int8).view(np.uint8)


@dataclass(frozen=True, eq=False)
class Kept(Recipe):
    """A quantised encoding that rounds no weight."""

    tensor: Coded

    def bands(self) -> Iterator[range]:
        rows, grain = self.tensor.rows, self.tensor.grain
        return (range(top, min(top + grain, rows)) for top in range(0, rows, grain))


@dataclass(frozen=True, eq=False)
class KeptGgml(Kept):
    encoding: str

    @property
    def sizes(self) -> tuple[int, ...]:
        return (self.tensor.size // BLOCK * ENCODINGS[self.encoding].nbytes,)

    def chunks(self) -> Iterator[Array]:
        with naming_faults(self.tensor, self.encoding):
            for rows in self.bands():
                yield np.concatenate(self._fields(rows), axis=1)

    def _fields(self, rows: range) -> list[Array]:
        """Of each block, as bytes."""
        coded = self.tensor
        codes = _rows(coded.codes, rows).reshape(-1, BLOCK)
        if self.encoding == "mxfp4":
            exponents = _rows(coded.scales, rows).view(np.uint8).reshape(-1, 1)
            if (exponents == NAN_EXPONENT).any():
                raise NotFinite
            return [exponents, *_ggml_codes(codes, 4)]
        scales = _scales(coded, rows)
        if self.encoding in _BIASED:
            biases = _biases(coded, rows, scales)
            return [_halves(scales), _halves(biases), *_ggml_codes(codes, _BIASED[self.encoding])]
        # Bytes wrap around, so they hold signed codes too.
        if coded.levels is not None:
            codes, scales = _DOUBLED.take(codes), scales / 2
        elif coded.zeros is not None:
            codes = codes - _rows(coded.zeros, rows).reshape(-1, 1)
        else:
            codes = codes - np.uint8(coded.middle)
        if (bits := _CENTRED[self.encoding]) == 8:
            return [_halves(scales), codes]
        return [_halves(scales), *_ggml_codes(codes + np.uint8(1 << bits - 1), bits)]


@dataclass(frozen=True, eq=False)
class KeptAffine(Kept):
    """The three sections of `Affine`."""

    bits: int
    dtype: str

    @property
    def sizes(self) -> tuple[int, ...]:
        per_group = self.tensor.scales.size * NUMPY[self.dtype].itemsize
        return self.tensor.size * self.bits // 8, per_group, per_group

    def chunks(self) -> Iterator[Array]:
        coded, dtype = self.tensor, NUMPY[self.dtype]
        with naming_faults(coded, self.dtype.lower()):
            for rows in self.bands():
                yield pack_bits(_rows(coded.codes, rows), self.bits)
            for rows in self.bands():
                yield cast(_scales(coded, rows), dtype)
            for rows in self.bands():
                yield cast(_biases(coded, rows, _scales(coded, rows)), dtype)


def kept_ggml(tensor: Tensor, encoding: str) -> Recipe | None:
    """In place of `Blocks(tensor, encoding)`."""
    coded = _in_groups(tensor, BLOCK)
    return KeptGgml(coded, encoding) if coded and fits_ggml(coded, encoding) else None


def fits_ggml(coded: Coded, encoding: str) -> bool:
    if coded.levels is E2M1:
        is_mx = coded.scales.dtype == "F8_E8M0"
        return is_mx and encoding in ("mxfp4", "q5_0", "q8_0")
    if coded.levels is not None:
        return False
    if encoding in _BIASED:
        return coded.bits <= _BIASED[encoding]
    # A code less any zero needs one bit more.
    bits = coded.bits + (coded.zeros is not None)
    return coded.biases is None and bits <= _CENTRED.get(encoding, 0)


def kept_affine(tensor: Tensor, bits: int, group: int, dtype: str) -> Recipe | None:
    """In place of `Affine(tensor, bits, group, dtype)`."""
    coded = _in_groups(tensor, group)
    if coded is None or coded.levels is not None or coded.bits > bits:
        return None
    # With more codes, rounding a scale or a bias to BF16 would move some by a good part of a step.
    is_exact = coded.scales.dtype == dtype and coded.zeros is None and coded.factor == 1
    if dtype == "BF16" and coded.bits > 4 and not is_exact:
        return None
    return KeptAffine(coded, bits, dtype)


def kept_int4(tensor: Tensor, group: int) -> tuple[Tensor, Tensor] | None:
    """compressed-tensors' weight_packed and weight_scale, for symmetric groups of this size."""
    coded = _in_groups(tensor, group)
    if coded is None or not fits_ggml(coded, "q4_0") or coded.zeros is not None:
        return None
    shape = (coded.rows, coded.cols // 8)
    return Nibbles(coded.name, "I32", shape, coded.codes, 8 - coded.middle), coded.scales


def kept_nvfp4(tensor: Tensor) -> tuple[Tensor, Tensor, Tensor] | None:
    """compressed-tensors' weight_packed, weight_scale and weight_global_scale."""
    coded = _in_groups(tensor, 16)
    if coded is None or coded.levels is not E2M1:
        return None
    one: Tensor = constant(coded.name, np.ones(1, np.float32))
    blocks, overall = coded.scales, one
    if isinstance(scales := coded.scales, Rescaled):
        # One over the scale where the source multiplies by it, and else the scale itself.
        blocks = scales.blocks
        overall = Rescaled(coded.name, "F32", (1,), one, scales.overall, not scales.divides)
    if blocks.dtype != "F8_E4M3":
        return None
    return Nibbles(coded.name, "U8", (coded.rows, coded.cols // 2), coded.codes, 0), blocks, overall


def _in_groups(tensor: Tensor, group: int) -> Coded | None:
    coded = codes_of(tensor)
    return coded and regrouped(coded, group)


def _rows(plane: Tensor, rows: range) -> Array:
    return plane.read(rows, range(plane.cols))


def _scales(coded: Coded, rows: range) -> Array:
    return as_float32(_rows(coded.scales, rows)) * np.float32(coded.factor)


def _biases(coded: Coded, rows: range, scales: Array) -> Array:
    if coded.biases is not None:
        return as_float32(_rows(coded.biases, rows))
    zeros = coded.middle if coded.zeros is None else _rows(coded.zeros, rows)
    biases: Array = -scales * zeros
    return biases


def _halves(values: Array) -> Array:
    return cast(values, NUMPY["F16"]).reshape(-1, 1).view(np.uint8)


def _ggml_codes(codes: Array, bits: int) -> list[Array]:
    """A byte holds the low bits of codes i and i + 16. All fifth bits come first."""
    low = codes[:, : BLOCK // 2] & 15 | codes[:, BLOCK // 2 :] << 4
    return [low] if bits == 4 else [np.packbits(codes >> 4, axis=1, bitorder="little"), low]
