"""The index of a sharded checkpoint, and holding the shards to it."""

import reprlib
import sys
from collections.abc import Mapping
from pathlib import Path

from weightmill.errors import Problems, WeightmillError
from weightmill.sources.checkpoints.files import is_unicode, read_json
from weightmill.sources.checkpoints.names import is_inside
from weightmill.tensors.recipes.tensor import Tensor

MAX_NAME_BYTES = 255


def read_index(path: Path) -> dict[str, str]:
    """The shard that holds each tensor."""
    weight_map = read_json(path).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map or not is_unicode("".join(weight_map)):
        raise WeightmillError(
            f'{path} has no "weight_map" from tensor names to shards. Download or copy it again.'
        )
    problems = Problems()
    seen = set()
    for name, shard in weight_map.items():
        if type(shard) is not str:
            problems.add(f"{path}: the entry {name} is {reprlib.repr(shard)}, not a file name.")
        elif shard not in seen:
            seen.add(shard)
            if not is_inside(shard) or len(shard.encode()) > MAX_NAME_BYTES:
                problems.add(
                    f"{path}: the entry {name} points outside the checkpoint, to "
                    f"{shard[:MAX_NAME_BYTES]!r}. An index may name only files in its own folder."
                )
    problems.raise_if_any()
    for name, shard in weight_map.items():  # JSON gives each entry a copy of its shard's name.
        weight_map[name] = sys.intern(shard)
    return weight_map


def assign(
    headers: Mapping[str, Mapping[str, Tensor]], index: Mapping[str, str], problems: Problems
) -> tuple[dict[str, Tensor], dict[str, tuple[str, ...]]]:
    """The tensors of these shards in name order, and the names that each shard gives.

    A tensor that the index omits is kept. Of two copies, the index says which one counts.
    """
    tensors: dict[str, Tensor] = {}
    for name, shard in index.items():
        if (header := headers.get(shard)) is None:
            continue
        if (tensor := header.get(name)) is not None:
            tensors[name] = tensor
        else:
            problems.add(
                f"{name} is missing from {shard}, where the index places it. The shards and the "
                "index are not of the same save: download or copy them again."
            )
    unlisted: dict[str, str] = {}
    shards = {}
    for shard, header in headers.items():
        shards[shard] = tuple([name for name in header if index.get(name, shard) == shard])
        for name in [name for name in header if name not in index]:
            tensors[name] = header[name]
            if unlisted.setdefault(name, shard) != shard:
                problems.add(
                    f"{name} is in both {unlisted[name]} and {shard}. Add the one that counts to "
                    "the index."
                )
    problems.raise_if_any()
    return {name: tensors[name] for name in sorted(tensors)}, shards
