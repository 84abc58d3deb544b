"""Which type each tensor of a fitted file gets: the least expected divergence within a size."""

import heapq
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from itertools import accumulate
from statistics import median
from typing import NamedTuple

from weightmill.gguf_types import ENCODINGS

_GRIDS = ("iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s")
_LARGE_BLOCKS = (*_GRIDS, "q2_k", "q3_k", "iq4_xs", "q4_k", "q5_k", "q6_k")
# These are choices for any row, since llama.cpp then rounds the inputs in blocks of 32 too.
_SMALL_BLOCKS = ("iq4_nl", "q5_0", "q8_0")
_ONLY_SMALL_BLOCKS = ("q4_0", "q4_1", "q5_1")
# llama.cpp looks a grid's values up one by one, so it must be this much better to be taken.
_GRID_PENALTY = 1.1
# A tensor with this share of the room is too large a step to leave to the greedy order.
_LUMP = 1 / 16

Costs = Mapping[str, float]  # by type


class Option(NamedTuple):
    nbytes: int
    cost: float
    encoding: str


def choices(cols: int) -> tuple[str, ...]:
    """The block types that are measured for rows of this length."""
    if cols % 256 == 0:
        return (*_LARGE_BLOCKS, *_SMALL_BLOCKS)
    return (*_ONLY_SMALL_BLOCKS, *_SMALL_BLOCKS) if cols % 32 == 0 else ()


def estimated(costs: Costs, encoding: str) -> float:
    """For a type that was not measured, from the nearest that was. A bit halves the error."""
    if encoding in costs or not costs:
        return costs.get(encoding, 0.0)
    bits = ENCODINGS[encoding].bits
    nearest = min(costs, key=lambda each: abs(ENCODINGS[each].bits - bits))
    # In halves of a bit, as the last digit of a fractional power varies with the C library.
    return costs[nearest] * 2.0 ** round(2 * (ENCODINGS[nearest].bits - bits))


def assumed_costs(measured: Mapping[str, Costs], counts: Mapping[str, int]) -> dict[str, Costs]:
    """For the tensors that no gradient reached. `counts` has every tensor's number of values.

    Each matters as much as the median tensor, and each of its values at least as the median value.
    So a large one gets the bits that most values get, and does not pay for all the others.
    """
    known = [(costs["q8_0"], counts[name]) for name, costs in measured.items() if "q8_0" in costs]
    known = sorted(known, key=lambda each: each[0] / each[1]) or [(0.0, 1)]
    running = list(accumulate(count for _, count in known))
    cost, count = known[bisect_left(running, running[-1] / 2)]
    of_tensor = median(cost for cost, _ in known)
    return {
        name: {"q8_0": max(of_tensor, cost / count * counts[name])}
        for name in counts
        if name not in measured
    }


def allocate(options: Mapping[str, Sequence[Option]], room: int) -> dict[str, Option]:
    """`room` must hold the smallest option of each."""
    ladders = {name: _ladder(each) for name, each in options.items()}
    best = _greedy(ladders, room)
    lumps = [name for name, ladder in ladders.items() if best[name].nbytes >= _LUMP * room]
    for name in lumps:
        others = sum(ladder[0].nbytes for other, ladder in ladders.items() if other != name)
        for option in ladders[name]:
            if others + option.nbytes <= room:
                tried = _greedy({**ladders, name: [option]}, room)
                best = min(best, tried, key=lambda chosen: sum(map(_judged, chosen.values())))
    return best


def _judged(option: Option) -> float:
    return option.cost * (_GRID_PENALTY if option.encoding in _GRIDS else 1)


def _ladder(options: Sequence[Option]) -> list[Option]:
    """By size, without those that a smaller one is as good as."""
    ladder: list[Option] = []
    for option in sorted(options, key=lambda option: (option.nbytes, _judged(option))):
        if not ladder or _judged(option) < _judged(ladder[-1]):
            ladder.append(option)
    return ladder


def _greedy(ladders: Mapping[str, Sequence[Option]], room: int) -> dict[str, Option]:
    """From the smallest types, take the change that saves most for a byte, until none fits."""
    chosen = {name: ladder[0] for name, ladder in ladders.items()}
    left = room - sum(option.nbytes for option in chosen.values())
    changes: list[tuple[float, str, Option]] = []

    def offer(name: str) -> None:
        now = chosen[name]
        rates = [
            ((_judged(option) - _judged(now)) / (option.nbytes - now.nbytes), name, option)
            for option in ladders[name]
            if 0 < option.nbytes - now.nbytes <= left
        ]
        if rates:
            heapq.heappush(changes, min(rates))

    for name in ladders:
        offer(name)
    while changes:
        _, name, option = heapq.heappop(changes)
        if option.nbytes - chosen[name].nbytes <= left:
            left -= option.nbytes - chosen[name].nbytes
            chosen[name] = option
        offer(name)
    return chosen
