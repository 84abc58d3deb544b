"""output/calibration: statistics.json, and for each layer a safetensors file of its factors."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated

import msgspec

from weightmill.errors import WeightmillError
from weightmill.sources.checkpoints.checkpoint import Checkpoint
from weightmill.sources.checkpoints.files import MAX_JSON_BYTES
from weightmill.sources.checkpoints.safetensors import read_header
from weightmill.tensors.kernels.feedback import PANEL
from weightmill.tensors.recipes.fitted import Feedback, squares
from weightmill.tensors.recipes.tensor import Stored
from weightmill.text import read_text

INDEX, VERSION = "statistics.json", 1
_LAYER = re.compile(r"blk\.([0-9]{1,9})\.")
_REMEDY = "Build output/calibration again."


@dataclass(frozen=True)
class Run:
    """Rows of a tensor that have the same inputs."""

    rows: Annotated[int, msgspec.Meta(gt=0)]
    factor: str  # the stem of the tensors .order and .factor, in the layer's file
    weights: str  # that of .weights
    source: str | None  # the checkpoint's tensor, unless its columns are in another order


@dataclass(frozen=True)
class Entry:
    runs: list[Run]
    costs: dict[str, Annotated[float, msgspec.Meta(ge=0)]]  # by type: the divergence, in nats


Entries = dict[str, Entry]  # by GGUF's names


@dataclass(frozen=True)
class Index:
    version: int
    text: str  # the BLAKE3 digest of the calibration text's file
    tokens: int
    shapes: dict[str, tuple[int, ...]]  # of all that can be quantised, with an entry or not
    signs: dict[str, bytes]  # of the first values of a few tensors, to know the model by
    entries: Entries


def layer_of(name: str) -> int:
    """Of a GGUF tensor. Outside the layers it is -1."""
    found = _LAYER.match(name)
    return int(found[1]) if found else -1


def file_of(layer: int) -> str:
    return "ends.safetensors" if layer < 0 else f"layer-{layer:03}.safetensors"


@dataclass(frozen=True)
class Statistics:
    folder: Path
    index: Index

    @cached_property
    def _files(self) -> dict[str, dict[str, Stored]]:
        names = sorted({file_of(layer_of(name)) for name in self.index.entries})
        return {name: read_header(self.folder / name) for name in names}

    @property
    def checkpoint(self) -> Checkpoint:
        """To have the folder watched, and recorded in provenance."""
        shards = {
            name: tuple(f"{name}/{key}" for key in file) for name, file in self._files.items()
        }
        tensors = {
            f"{name}/{key}": t for name, file in self._files.items() for key, t in file.items()
        }
        paths = [self.folder / name for name in (INDEX, *shards)]
        return Checkpoint(
            str(self.folder),
            self.folder,
            {},
            tensors,
            shards,
            {INDEX: self.folder / INDEX},
            tuple(paths),
            shard_sizes={path.name: path.stat().st_size for path in paths[1:]},
        )

    def runs(self, name: str) -> Iterator[tuple[Run, Feedback]]:
        """Of a tensor that has an entry, in the order of its rows."""
        file, cols = file_of(layer_of(name)), self.index.shapes[name][-1]
        for run in self.index.entries[name].runs:
            feedback = Feedback(
                self._tensor(file, f"{run.factor}.order", "I32", (cols,)),
                self._tensor(file, f"{run.factor}.factor", "BF16", (squares(cols), PANEL * PANEL)),
                self._tensor(file, f"{run.weights}.weights", "F32", (cols,)),
            )
            yield run, feedback

    def by_source(self) -> dict[str, list[Feedback]]:
        """For each matrix of a checkpoint's tensor, in order: several for a stack of experts."""
        found: dict[str, dict[str, Feedback]] = {}
        for name in self.index.entries:
            for run, feedback in self.runs(name):
                if run.source is not None:
                    found.setdefault(run.source, {})[run.weights] = feedback
        return {source: list(each.values()) for source, each in found.items()}

    def _tensor(self, file: str, key: str, dtype: str, shape: tuple[int, ...]) -> Stored:
        tensor = self._files[file].get(key)
        if tensor is None or (tensor.dtype, tensor.shape) != (dtype, shape):
            raise WeightmillError(f"{self.folder / file} does not fit {INDEX} at {key}. {_REMEDY}")
        return tensor


def read_statistics(folder: Path) -> Statistics:
    if not (folder / INDEX).is_file():
        raise WeightmillError(
            f"calibration={folder} is a folder without {INDEX}. Name a text, or a folder that was "
            "built as output/calibration."
        )
    text = read_text(folder / INDEX, MAX_JSON_BYTES, "statistics")
    try:
        version = msgspec.json.decode(text, type=_Versioned).version
        if version > VERSION:
            raise WeightmillError(f"{folder} was made by a newer weightmill. Upgrade this one.")
        index = msgspec.json.decode(text, type=Index)
    except (msgspec.MsgspecError, RecursionError) as error:
        raise WeightmillError(f"{folder / INDEX} is damaged: {error}. {_REMEDY}") from None
    for name, entry in index.entries.items():
        shape = index.shapes.get(name, ())
        if not shape or sum(run.rows for run in entry.runs) != math.prod(shape[:-1]):
            raise WeightmillError(f"{folder / INDEX} is damaged at {name}. {_REMEDY}")
    return Statistics(folder, index)


@dataclass(frozen=True)
class _Versioned:
    version: int
