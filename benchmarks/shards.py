"""Writes checkpoints of random weights, about as fast as the disk takes them."""

import itertools
import json
import math
import shutil
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from weightmill.dtypes import NUMPY, Array

POOL = 1 << 22
# Odd, so that no two tensors start at the same place in the pool: a build encodes equal ones once.
STEP = 1_000_003

Shapes = dict[str, tuple[str, tuple[int, ...]]]  # name: (dtype, shape)


@cache
def _pool(dtype: str) -> Array:
    """Twice over, so that a whole pool can be read from any start."""
    normal = np.random.default_rng(0).standard_normal(POOL, np.float32)
    values = {
        "BF16": normal * 0.02,
        "F8_E4M3": (normal * 100).clip(-448, 448),
        "F32": np.exp(normal / 4) * 2e-4,  # as block scales are
    }[dtype]
    return np.tile(values.astype(NUMPY[dtype]), 2)


def nbytes(dtype: str, shape: tuple[int, ...]) -> int:
    return math.prod(shape) * NUMPY[dtype].itemsize


def _header(shapes: Shapes) -> bytes:
    entries, offset = {}, 0
    for name, (dtype, shape) in shapes.items():
        end = offset + nbytes(dtype, shape)
        entries[name] = {"dtype": dtype, "shape": shape, "data_offsets": [offset, end]}
        offset = end
    text = json.dumps({"__metadata__": {"format": "pt"}, **entries}).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def _write_shard(path: Path, shapes: Shapes, starts: Iterator[int]) -> None:
    with path.open("wb") as file:
        file.write(_header(shapes))
        for dtype, shape in shapes.values():
            start, count = next(starts) % POOL, math.prod(shape)
            for done in range(0, count, POOL):
                values = _pool(dtype)[start : start + min(POOL, count - done)]
                file.write(values.view(np.uint8).data)


def _split(shapes: Shapes, count: int) -> list[Shapes]:
    """In order, into shards of about equal size."""
    left = sum(nbytes(*entry) for entry in shapes.values())
    shards: list[Shapes] = []
    room = 0.0
    for name, entry in shapes.items():
        if room <= 0:
            room = left / (count - len(shards))
            shards.append({})
        shards[-1][name] = entry
        room -= nbytes(*entry)
        left -= nbytes(*entry)
    return shards


def _write_tokenizer(path: Path) -> None:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(path))


def checkpoint(folder: Path, config: Mapping[str, Any], shapes: Shapes, shard_count: int) -> Path:
    """Write the checkpoint, unless an earlier run has left the same one there."""
    shards = _split(shapes, shard_count)
    files = {
        f"model-{number:05}-of-{len(shards):05}.safetensors": shard
        for number, shard in enumerate(shards, 1)
    }
    index = {
        "metadata": {"total_size": sum(nbytes(*entry) for entry in shapes.values())},
        "weight_map": {name: file for file, shard in files.items() for name in shard},
    }
    # The index is written last, so it marks a whole checkpoint.
    texts = {
        folder / "config.json": json.dumps(config, indent=2),
        folder / "model.safetensors.index.json": json.dumps(index, indent=2),
    }
    if all(path.exists() and path.read_text() == text for path, text in texts.items()):
        return folder
    print(f"  generating {folder}", flush=True)
    if folder.exists():
        shutil.rmtree(folder)
    folder.mkdir(parents=True)
    starts = itertools.count(0, STEP)
    for file, shard in files.items():
        _write_shard(folder / file, shard, starts)
    _write_tokenizer(folder / "tokenizer.json")
    for path, text in texts.items():
        path.write_text(text)
    return folder
