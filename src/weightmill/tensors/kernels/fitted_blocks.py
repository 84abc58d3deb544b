"""ggml's block types as `feedback` rounds to them, and the bytes of what it chose."""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from weightmill.dtypes import Array
from weightmill.tensors.kernels.feedback import CURVED, EVEN, Rounding, Trial


class Rounded(NamedTuple):
    """A row of each for each row of a matrix."""

    codes: Array  # counted from the lowest level
    scales: Array  # of each group
    offsets: Array
    units: Array  # of the scales and of the offsets, in turn for each panel


def _evenly(first: float, last: float, count: int) -> list[float]:
    return [first + (last - first) * place / (count - 1) for place in range(count)]


def _around(nearby: float) -> tuple[Trial, ...]:
    return tuple((nearby * share, 0, 1) for share in (-1, -0.5, 0.5, 1))


def _peak_at(*tops: Sequence[float], nearby: float = 0) -> tuple[Trial, ...]:
    """A group's peak is tried at each of these levels, and then around the best."""
    return (*((top, 0, 0) for run in tops for top in run), *(_around(nearby) if nearby else ()))


def _ends_at(tops: Sequence[float], bottoms: Sequence[float], *nearby: float) -> tuple[Trial, ...]:
    """A group's two ends are tried at each pair of levels, and then around the best."""
    around = ((up, down, 1) for move in nearby for up, down in product((move, -move), repeat=2))
    return (*((top, bottom, 0) for top, bottom in product(tops, bottoms)), *around)


def _centred(group: int, half: int, trials: tuple[Trial, ...], scales: int = 0) -> Rounding:
    rounding = Rounding(EVEN, group, -half, half - 1, trials)
    if not scales:
        return rounding
    unit = _HEADROOM / half / scales
    return rounding._replace(least_scale=-scales, most_scale=scales - 1, step_unit=unit)


def _offset(group: int, high: int, trials: tuple[Trial, ...], most: int = 0) -> Rounding:
    rounding = Rounding(EVEN, group, 0, high, trials, True, least_scale=0)
    if not most:
        return rounding
    unit = _OFFSET_HEADROOM / most
    return rounding._replace(most_scale=most, step_unit=unit / high, offset_unit=unit)


# Units leave room for trials that put the widest group's peak short of the last level.
_HEADROOM, _OFFSET_HEADROOM = 1.07, 1.02
_CURVE_TOPS = _evenly(-146, -108, 9), _evenly(100, 130, 7)
_CURVE = Rounding(CURVED, 32, -127, 113, _peak_at(*_CURVE_TOPS, nearby=3))
_THREE_BITS = _peak_at(_evenly(-5, -3.2, 10), _evenly(2.7, 3.7, 6), nearby=0.13)
_FOUR_BITS = _peak_at(_evenly(-9.4, -7.2, 10), _evenly(6.6, 8.1, 6), nearby=0.16)
_FIVE_BITS = _peak_at(_evenly(-17, -14.6, 10), _evenly(14.4, 15.7, 6), nearby=0.18)
_SIX_BITS = _peak_at(_evenly(-32.8, -27, 16), _evenly(30.2, 31.4, 4))
_EIGHT_BITS = _peak_at(_evenly(122, 127.2, 4), nearby=0.6)
_TWO_BIT_ENDS = _ends_at(_evenly(2.6, 3.8, 4), _evenly(0.4, -0.8, 4), 0.2, 0.07)
_FOUR_BIT_ENDS = _ends_at(_evenly(14.7, 15.6, 4), _evenly(0.3, -0.6, 4), 0.15)
_FIVE_BIT_ENDS = _ends_at(_evenly(29.8, 31.6, 5), _evenly(0.5, -0.5, 4))

ROUNDINGS = {
    "q8_0": Rounding(EVEN, 32, -127, 127, _EIGHT_BITS, least_scale=0),
    "q6_k": _centred(16, 32, _SIX_BITS, 128),
    "q5_1": _offset(32, 31, _ends_at(_evenly(30.5, 31.7, 4), _evenly(0.5, -0.7, 4), 0.2, 0.07)),
    "q5_k": _offset(32, 31, _FIVE_BIT_ENDS, 63),
    "q5_0": _centred(32, 16, _FIVE_BITS),
    "q4_1": _offset(32, 15, _FOUR_BIT_ENDS),
    "q4_k": _offset(32, 15, _FOUR_BIT_ENDS, 63),
    "q4_0": _centred(32, 8, _FOUR_BITS),
    "iq4_nl": _CURVE,
    "iq4_xs": _CURVE._replace(
        trials=_peak_at(*_CURVE_TOPS),
        least_scale=-32,
        most_scale=31,
        step_unit=_HEADROOM / 127 / 32,
    ),
    "q3_k": _centred(16, 4, _THREE_BITS, 32),
    "q2_k": _offset(16, 3, _TWO_BIT_ENDS, 15),
}


def int4_rounding(group: int, scale_dtype: str) -> Rounding:
    """Codes from -8 to 7 under a positive scale, as compressed-tensors stores them."""
    trials = _peak_at(_evenly(6.8, 10.6, 12), nearby=0.22)
    return Rounding(EVEN, group, -8, 7, trials, least_scale=0, scale_dtype=scale_dtype)


def finer(rounding: Rounding) -> list[Rounding]:
    """For a panel with a massive input, whose one weight matters more than all the others.

    A free scale is narrowed down on that weight. Whole scales are too coarse for that, so their
    units are varied.
    """
    if rounding.most_scale:
        return [
            rounding._replace(
                step_unit=rounding.step_unit * (1 + number / 200),
                offset_unit=rounding.offset_unit * (1 + number * 5 % 12 / 400),
            )
            for number in range(12)
        ]
    closer = (trial for parts in (50, 200, 800) for trial in _around(rounding.high / parts))
    return [rounding._replace(trials=(*rounding.trials, *closer))]


def block_bytes(encoding: str, rounded: Rounded) -> Array:
    """A row of bytes for each row."""
    rounding, rows = ROUNDINGS[encoding], len(rounded.codes)
    if rounding.most_scale:
        fields = _large_fields(encoding, rounded)
    else:
        fields = _small_fields(encoding, rounded)
    return np.concatenate(fields, axis=1).reshape(rows, -1)


def _small_fields(encoding: str, rounded: Rounded) -> list[Array]:
    codes, fields = rounded.codes.reshape(-1, 32), [_halves(rounded.scales, 1)]
    if encoding == "q8_0":
        return [*fields, codes - np.uint8(127)]
    if ROUNDINGS[encoding].has_offset:
        fields.append(_halves(rounded.offsets, 1))
    if encoding in ("q5_0", "q5_1"):
        fields.append(_bits(codes, 4, 1, 1))
    return [*fields, _bits(codes, 0, 4, 16)]


def _large_fields(encoding: str, rounded: Rounded) -> list[Array]:
    codes, units = rounded.codes.reshape(-1, 256), _halves(rounded.units, 2)
    scales = rounded.scales.astype(np.int8).view(np.uint8).reshape(len(codes), -1)
    mins = rounded.offsets.astype(np.uint8).reshape(len(codes), -1)
    unit, raised = units[:, :2], scales + np.uint8(32)
    match encoding:
        case "q2_k":
            return [scales | mins << 4, _bits(codes, 0, 2, 32), units]
        case "q3_k":
            table = [_bits(raised, 0, 4, 8), _bits(raised, 4, 2, 4)]
            return [_bits(codes, 2, 1, 32), _bits(codes, 0, 2, 32), *table, unit]
        case "q6_k":
            return [_bits(codes, 0, 4, 64), _bits(codes, 4, 2, 32), scales, unit]
        case "iq4_xs":
            return [unit, _bits(raised, 4, 2, 1), _bits(raised, 0, 4, 1), _bits(codes, 0, 4, 16)]
    table = [each[:, :4] | each[:, 4:] >> 4 << 6 for each in (scales, mins)]
    table.append(scales[:, 4:] & 15 | mins[:, 4:] << 4)
    fifth = [_bits(codes, 4, 1, 32)] if encoding == "q5_k" else []
    return [units, *table, *fifth, _bits(codes, 0, 4, 32)]


def _halves(values: Array, count: int) -> Array:
    return values.astype("<f2", order="C").reshape(-1, count).view(np.uint8)


def _bits(codes: Array, skip: int, bits: int, apart: int) -> Array:
    """`bits` of each code, from bit `skip` up. Codes that share a byte are `apart`."""
    sharing = 8 // bits
    fields = (codes >> skip & (1 << bits) - 1).reshape(len(codes), -1, sharing, apart)
    packed = fields[:, :, 0].copy()
    for place in range(1, sharing):
        packed |= fields[:, :, place] << bits * place
    return packed.reshape(len(codes), -1)
