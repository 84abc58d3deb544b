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


def _peak_at(*tops: Sequence[float], nearby: float, turns: int = 3) -> tuple[Trial, ...]:
    """A group's peak is tried at each of these levels, and then ever closer around the best.

    The last turns matter where one column outweighs the rest, as under a massive activation.
    """
    moves = (nearby / 5**turn * share for turn in range(turns) for share in (-1, -0.5, 0.5, 1))
    around = ((move, 0, 1) for move in moves)
    return (*((top, 0, 0) for run in tops for top in run), *around)


def _ends_at(high: int, reach: float) -> tuple[Trial, ...]:
    """A group's two ends are tried on and beyond the last levels, and then around the best."""
    beyond = _evenly(reach - 1.2, reach, 4)
    trials: list[Trial] = [(high + up, -down, 0) for up, down in product(beyond, beyond)]
    for move in (0.2, 0.07):
        trials += [(up, down, 1) for up, down in product((move, -move), repeat=2)]
        trials += [(move, 0, 1), (-move, 0, 1), (0, move, 1), (0, -move, 1)]
    return tuple(trials)


def _centred(group: int, half: int, trials: tuple[Trial, ...], scales: int = 0) -> Rounding:
    rounding = Rounding(EVEN, group, -half, half - 1, trials)
    if not scales:
        return rounding
    return rounding._replace(
        least_scale=-scales, most_scale=scales - 1, step_unit=1 / half / scales
    )


def _offset(group: int, high: int, most: int = 0) -> Rounding:
    rounding = Rounding(EVEN, group, 0, high, _ends_at(high, 0.8), True, least_scale=0)
    if not most:
        return rounding
    return rounding._replace(most_scale=most, step_unit=1 / high / most, offset_unit=1 / most)


_CURVE_TRIALS = _peak_at(_evenly(-150, -105, 14), _evenly(98, 138, 10), nearby=2.2)
_COARSE_CURVE_TRIALS = _peak_at(_evenly(-146, -108, 9), _evenly(100, 130, 7), nearby=4, turns=1)
_CURVE = Rounding(CURVED, 32, -127, 113, _CURVE_TRIALS)
_THREE_BITS = _peak_at(_evenly(-5, -3.2, 10), _evenly(2.7, 3.7, 6), nearby=0.13, turns=1)
_FOUR_BITS = _peak_at(_evenly(-9.6, -7, 14), _evenly(6.5, 8.3, 10), nearby=0.13)
_FIVE_BITS = _peak_at(_evenly(-17, -14.6, 10), _evenly(14.4, 15.7, 6), nearby=0.18)
_SIX_BITS = _peak_at(_evenly(-32.8, -27, 20), _evenly(29.5, 31.6, 8), nearby=0.2, turns=1)
_EIGHT_BITS = _peak_at(_evenly(126, 127.2, 4), nearby=0.3, turns=1)

ROUNDINGS = {
    "q8_0": Rounding(EVEN, 32, -127, 127, _EIGHT_BITS, least_scale=0),
    "q6_k": _centred(16, 32, _SIX_BITS, 128),
    "q5_1": _offset(32, 31),
    "q5_k": _offset(32, 31, 63),
    "q5_0": _centred(32, 16, _FIVE_BITS),
    "q4_1": _offset(32, 15),
    "q4_k": _offset(32, 15, 63),
    "q4_0": _centred(32, 8, _FOUR_BITS),
    "iq4_nl": _CURVE,
    "iq4_xs": _CURVE._replace(
        trials=_COARSE_CURVE_TRIALS, least_scale=-32, most_scale=31, step_unit=1 / 127 / 31
    ),
    "q3_k": _centred(16, 4, _THREE_BITS, 32),
    "q2_k": _offset(16, 3, 15),
}


def int4_rounding(group: int, scale_dtype: str) -> Rounding:
    """Codes from -8 to 7 under a positive scale, as compressed-tensors stores them."""
    trials = _peak_at(_evenly(6.8, 10.6, 12), nearby=0.22)
    return Rounding(EVEN, group, -8, 7, trials, least_scale=0, scale_dtype=scale_dtype)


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
