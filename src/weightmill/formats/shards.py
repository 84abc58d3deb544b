"""What the targets that are themselves checkpoints have in common."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

from weightmill.dtypes import FLOATS
from weightmill.errors import WeightmillError, WrongTarget
from weightmill.formats.safetensors import Member
from weightmill.sources.checkpoints.checkpoint import Checkpoint
from weightmill.sources.checkpoints.files import read_json, reading
from weightmill.sources.checkpoints.names import INDEX_SUFFIX, is_pickle
from weightmill.tensors.recipes.floats import Floats
from weightmill.tensors.recipes.fp8 import Faithful, Widened
from weightmill.tensors.recipes.recipe import verbatim
from weightmill.tensors.recipes.tensor import Tensor
from weightmill.text import decoded

SINGLE = "model.safetensors"
INDEX = SINGLE + INDEX_SUFFIX
MAX_COMPANION_BYTES = 256 << 20
TEXT_SUFFIXES = (".json", ".txt", ".jinja")


def require_tensors(checkpoint: Checkpoint, target: str) -> None:
    if not checkpoint.tensors:
        raise WrongTarget(
            f"{target} is made from a safetensors or torch checkpoint, and {checkpoint.label} "
            "is not one."
        )


def member(name: str, tensor: Tensor, saved: Tensor | None) -> Member:
    """A tensor in its own type if it is `saved`, and otherwise as BF16."""
    if isinstance(tensor, Widened):
        return Member(name, "BF16", tensor.shape, Faithful(tensor))
    if tensor is saved or tensor.dtype not in FLOATS:
        return Member(name, tensor.dtype, tensor.shape, verbatim(tensor))
    return Member(name, "BF16", tensor.shape, Floats(tensor, "BF16"))


def shard_names(checkpoint: Checkpoint) -> dict[str, str]:
    """Each shard's name in the output: its own, unless it is a pickle's."""
    names = {}
    for shard in checkpoint.shards:
        path = PurePosixPath(shard)
        if is_pickle(shard):
            stem = re.sub(r"^pytorch_model", "model", path.stem)
            path = path.with_name(f"{stem}.safetensors")
        if any(step.startswith(".") for step in path.parts) or path.suffix != ".safetensors":
            raise WeightmillError(
                f"The shard {shard} cannot keep its name in an output. Rename it, in the index "
                "too, to a name that ends in .safetensors and does not start with a dot."
            )
        names[shard] = str(path)
    if len(set(names.values())) < len(names):
        raise WeightmillError(
            f"Two shards of {checkpoint.label} differ only in their extension. Rename one, in "
            "the index too."
        )
    return names


def placement(checkpoint: Checkpoint, weights: Mapping[str, Tensor]) -> dict[str, list[str]]:
    """The weights of each output shard. One that held only scales stays, empty."""
    if index_name(checkpoint) is None:
        return {SINGLE: list(weights)}
    renamed = dict(sorted(shard_names(checkpoint).items()))
    placed = {
        new: [n for n in checkpoint.shards[old] if n in weights] for old, new in renamed.items()
    }
    homes = {name: new for old, new in renamed.items() for name in checkpoint.shards[old]}
    modules = {name.rpartition(".")[0]: shard for name, shard in homes.items()}
    for name, tensor in weights.items():
        # Unpacking gives a weight a new name, and an adapter can bring one.
        if name not in homes:
            placed[modules.get(tensor.name.rpartition(".")[0], max(placed))].append(name)
    return placed


def shard_name(number: int, count: int) -> str:
    """As transformers names them, counting from 1."""
    return f"model-{number:05}-of-{count:05}.safetensors" if count > 1 else SINGLE


def index_name(checkpoint: Checkpoint) -> str | None:
    return next((name for name in checkpoint.companions if name.endswith(INDEX_SUFFIX)), None)


def index(checkpoint: Checkpoint, weight_map: Mapping[str, str], total_size: int) -> bytes:
    """The checkpoint's index for these tensors. `total_size` counts their bytes, not headers."""
    name = index_name(checkpoint)
    metadata = read_json(checkpoint.companions[name]).get("metadata") if name else None
    kept = dict(metadata) if isinstance(metadata, dict) else {}
    kept.pop("total_parameters", None)  # it counted scales, and not the layers that we add
    return json_file(
        {
            "metadata": {**kept, "total_size": total_size},
            "weight_map": dict(sorted(weight_map.items())),
        }
    )


def companions(checkpoint: Checkpoint) -> dict[str, bytes]:
    """Config, tokenizer and such files, without the index."""
    return {
        name: _small_file(path)
        for name, path in checkpoint.companions.items()
        if not name.endswith(INDEX_SUFFIX)
    }


def json_file(document: Mapping[str, Any]) -> bytes:
    return json.dumps(document, indent=2).encode() + b"\n"


def _small_file(path: Path) -> bytes:
    with reading(path) as (file, size):
        if size > MAX_COMPANION_BYTES:
            raise WeightmillError(
                f"{path} has {size:,} bytes; the limit for a file beside the weights is "
                f"{MAX_COMPANION_BYTES >> 20} MiB."
            )
        data = file.read()
    # transformers cannot load text that starts with a byte order mark.
    if path.suffix in TEXT_SUFFIXES:
        with suppress(WeightmillError):  # a licence may be in any encoding
            return decoded(data, path).encode()
    return data
