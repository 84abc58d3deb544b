"""What reading an output gives: the same shape for every format."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from weightmill.tensors.recipes.tensor import Tensor


@dataclass(frozen=True)
class Entry:
    """A tensor as the file lists it."""

    name: str
    encoding: str  # lower case: f32, f16, bf16, q8, q8_0, q4_0, q4_k, u32 and so on
    shape: tuple[int, ...]  # slowest axis first
    nbytes: int


@dataclass(frozen=True)
class Weight:
    """A tensor decoded and put back as the canonical model has it."""

    values: Tensor
    encoding: str  # as in `Entry`


@dataclass(frozen=True)
class Contents:
    format: str
    metadata: Mapping[str, Any]  # small, and fit for JSON
    entries: tuple[Entry, ...]
    # Under canonical names, with the format's transposes, permutations, repeats and stacking
    # undone, so that they compare with the source and with other formats.
    weights: Mapping[str, Weight]
    tokens: tuple[bytes, ...] = ()  # by id, as the bytes of text that each stands for
