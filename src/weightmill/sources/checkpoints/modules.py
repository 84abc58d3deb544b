"""A sentence-transformers model: modules.json, and the folders of the modules that it lists."""

from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from weightmill.errors import WeightmillError
from weightmill.sources.checkpoints.checkpoint import Checkpoint
from weightmill.sources.checkpoints.files import read_any_json, reading
from weightmill.sources.checkpoints.names import MODULES, is_inside
from weightmill.sources.checkpoints.shard import read_shard
from weightmill.tensors.recipes.tensor import Tensor

_SAFETENSORS, _PICKLE = "model.safetensors", "pytorch_model.bin"


class Module(NamedTuple):
    kind: str  # its class, such as Transformer, Pooling, Dense or Normalize
    folder: str  # empty for the checkpoint's own


def read_modules(path: Path) -> list[Module]:
    """The modules in the order in which they run."""
    entries, modules = read_any_json(path), []
    for entry in entries if isinstance(entries, list) else [None]:
        match entry:
            case {"type": str(kind), "path": str(folder)} if not folder or is_inside(folder):
                modules.append(Module(kind.rpartition(".")[2], folder))
            case _:
                raise WeightmillError(
                    f'{path} must list modules, each with a "type" and a "path" inside its folder. '
                    "Save the model again with sentence-transformers."
                )
    return modules


def module_files(names: Collection[str]) -> list[str]:
    """Of the files in the modules' folders, those that count: weights in one format only."""
    return [
        name
        for name in names
        if "/." not in name
        and not name.endswith((".onnx", ".h5", ".msgpack", ".ot"))
        and not (name.endswith(_PICKLE) and name.removesuffix(_PICKLE) + _SAFETENSORS in names)
    ]


def modules_of(checkpoint: Checkpoint) -> list[Module]:
    """Empty unless sentence-transformers saved the checkpoint."""
    return read_modules(checkpoint.companions[MODULES]) if MODULES in checkpoint.companions else []


def module_weights(checkpoint: Checkpoint, module: Module) -> dict[str, Tensor]:
    """The tensors of a module that has its own, such as `linear.weight` of a Dense."""
    for name in (_SAFETENSORS, _PICKLE):
        if path := checkpoint.companions.get(f"{module.folder}/{name}"):
            with reading(path) as (file, size):
                return dict(read_shard(file, size, str(path), str(path)).tensors)
    raise WeightmillError(
        f"{MODULES} of {checkpoint.label} lists a {module.kind} module, and {module.folder}/"
        f"{_SAFETENSORS} is missing. Download or copy the whole folder again."
    )
