"""Codes of a few bits each, packed along the rows of a matrix from the lowest bit up."""

import math
from dataclasses import dataclass

import numpy as np

from weightmill.dtypes import NUMPY, Array
from weightmill.tensors.recipes.tensor import Tensor

RUN = 32  # so many codes fill whole 32-bit words, whatever their bits


@dataclass(frozen=True, eq=False)
class Unpacked(Tensor):
    """One byte for each code."""

    words: Tensor
    bits: int
    order: tuple[int, ...]  # where each of so many codes lies among them; empty if in turn

    def read(self, rows: range, cols: range) -> Array:
        if not rows or not cols:
            return np.empty((len(rows), len(cols)), np.uint8)
        per_run = RUN * self.bits // 8 // NUMPY[self.words.dtype].itemsize
        first, last = cols.start // RUN, -(-cols.stop // RUN)
        span = range(first * per_run, min(last * per_run, self.words.cols))
        words = self.words.read(rows, span)
        if short := -len(span) % per_run:
            words = np.pad(words, ((0, 0), (0, short)))
        codes = unpack_bits(words.view(np.uint8), self.bits, self.order)
        start = cols.start - first * RUN
        return np.ascontiguousarray(codes[:, start : start + len(cols)])


@dataclass(frozen=True, eq=False)
class Unsigned(Tensor):
    """Signed bytes as codes that count from the lowest value of so many bits."""

    source: Tensor
    bits: int

    def read(self, rows: range, cols: range) -> Array:
        return self.source.read(rows, cols).view(np.uint8) + np.uint8(1 << self.bits - 1)


@dataclass(frozen=True, eq=False)
class Nibbles(Tensor):
    """Codes plus `shift`, in four bits each."""

    codes: Tensor
    shift: int

    def read(self, rows: range, cols: range) -> Array:
        per_word = 2 * NUMPY[self.dtype].itemsize
        codes = self.codes.read(rows, range(cols.start * per_word, cols.stop * per_word))
        return pack_bits(codes + np.uint8(self.shift), 4).view(NUMPY[self.dtype])


def unpacked(words: Tensor, bits: int, cols: int, order: tuple[int, ...] = ()) -> Tensor:
    return Unpacked(words.name, "U8", (words.rows, cols), words, bits, order)


def unsigned(source: Tensor, bits: int) -> Tensor:
    return Unsigned(source.name, "U8", source.shape, source, bits)


def unpack_bits(data: Array, bits: int, order: tuple[int, ...] = ()) -> Array:
    if bits == 8:
        return data
    count = len(order) or 8 // math.gcd(bits, 8)
    runs = data.reshape(-1, count * bits // 8)
    codes = np.empty((len(runs), count), np.uint8)
    for number, place in enumerate(order or range(count)):
        byte, shift = divmod(place * bits, 8)
        code = runs[:, byte].copy() >> shift  # NumPy is far quicker on a contiguous copy
        if shift + bits > 8:
            code |= runs[:, byte + 1] << 8 - shift
        codes[:, number] = code & (1 << bits) - 1
    return codes.reshape(len(data), -1)


def pack_bits(codes: Array, bits: int) -> Array:
    count = 8 // math.gcd(bits, 8)
    runs = codes.reshape(-1, count)
    data = np.zeros((len(runs), count * bits // 8), np.uint8)
    for place in range(count):
        byte, shift = divmod(place * bits, 8)
        data[:, byte] |= runs[:, place] << shift
        if shift + bits > 8:
            data[:, byte + 1] |= runs[:, place] >> 8 - shift
    return data.reshape(len(codes), -1)
