"""A sentence-transformers model: modules.json, and the folders of the modules that it lists."""

from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from weightmill.errors import WeightmillError
from weightmill.sources.checkpoints.checkpoint import Checkpoint
from weightmill.sources.checkpoints.files import read_any_json
from weightmill.sources.checkpoints.names import MODULES, is_inside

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
