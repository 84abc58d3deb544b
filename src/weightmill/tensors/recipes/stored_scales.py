"""Scales and zeros that a library stores in a way of its own."""

import json
from dataclasses import dataclass
from typing import Any

import numpy as np

from weightmill.dtypes import Array
from weightmill.errors import WeightmillError
from weightmill.tensors.recipes.coded import as_float32
from weightmill.tensors.recipes.streams import pack_bits, unpack_bits
from weightmill.tensors.recipes.tensor import Tensor


@dataclass(frozen=True, eq=False)
class Absmax(Tensor):
    """bitsandbytes' scales, by row and group. Its blocks run on from one row into the next."""

    absmax: Tensor
    groups_in_block: int
    state: Tensor  # JSON
    planned: str  # `outline` of the state that stood for this one while planning
    # With double quantisation, `absmax` holds codes, with these levels and scales.
    nested: tuple[Tensor, Tensor] | None

    def read(self, rows: range, cols: range) -> Array:
        state = parse_state(self.state.load().tobytes(), self.state.name)
        if outline(state) != self.planned:
            raise WeightmillError(
                f"{self.state.name} gives {outline(state)}, unlike the same module of other "
                f"layers: {self.planned}. Quantise the model again, with one setting."
            )
        starts = np.arange(rows.start, rows.stop)[:, None] * self.cols
        blocks = (starts + np.arange(cols.start, cols.stop)) // self.groups_in_block
        absmax = _gathered(self.absmax, blocks)
        if self.nested is None:
            return as_float32(absmax)
        levels, scales = self.nested
        outer = as_float32(_gathered(scales, blocks // state["nested_blocksize"]))
        values: Array = as_float32(levels.load()).take(absmax) * outer
        return values + np.float32(state["nested_offset"])


def parse_state(data: bytes, name: str) -> dict[str, Any]:
    """What bitsandbytes notes of a 4-bit weight."""
    try:
        state: dict[str, Any] = json.loads(data)
        sizes = [state["blocksize"], state.get("nested_blocksize", 1), *state["shape"]]
        is_sound = len(sizes) > 2 and all(type(size) is int and size > 0 for size in sizes)
        is_sound &= "nested_blocksize" not in state or type(state["nested_offset"]) in (int, float)
        is_sound &= state["dtype"] in ("float32", "float16", "bfloat16")
    except (ValueError, KeyError, TypeError, RecursionError):
        is_sound = False
    if not is_sound:
        raise WeightmillError(
            f"{name} does not give a shape, a dtype and a block size. The checkpoint is damaged: "
            "use another copy."
        )
    return state


def outline(state: dict[str, Any]) -> str:
    """All of a state but the offset, which is each weight's own."""
    keys = ("shape", "dtype", "blocksize", "nested_blocksize")
    return ", ".join(f"{key} {state[key]}" for key in keys if key in state)


def _gathered(vector: Tensor, places: Array) -> Array:
    """For places that ascend."""
    if not places.size:
        return places
    first, last = int(places.flat[0]), int(places.flat[-1])
    return vector.read(range(1), range(first, last + 1)).take(places - first)


@dataclass(frozen=True, eq=False)
class Incremented(Tensor):
    """The words of GPTQ's first format, which hold each zero less one, as those of its second.

    GPTQModel takes the ones off a whole word at once, so a zero of 0 borrows from its neighbour.
    At 3 bits, where codes straddle words, it takes them off each code.
    """

    words: Tensor
    bits: int

    def read(self, rows: range, cols: range) -> Array:
        if self.bits == 3:  # `Unpacked` reads whole runs
            codes = unpack_bits(self.words.read(rows, cols).view(np.uint8), 3)
            return pack_bits(codes + 1 & 7, 3).view(np.uint32)
        ones = np.uint32(0xFFFFFFFF // ((1 << self.bits) - 1))
        return self.words.read(rows, cols).view(np.uint32) + ones
