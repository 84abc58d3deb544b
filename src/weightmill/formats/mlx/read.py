"""Reads a folder that MLX saved, or that we saved for it."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from weightmill.errors import WeightmillError
from weightmill.formats.contents import Entry, Weight
from weightmill.sources.checkpoints.checkpoint import Checkpoint
from weightmill.sources.checkpoints.names import CONFIG
from weightmill.sources.checkpoints.packed import packed
from weightmill.tensors.recipes.affine import Packed
from weightmill.tensors.recipes.tensor import Stored, Tensor

SHARDS = "model*.safetensors"  # the files that mlx-lm loads


def is_mlx(folder: Path) -> bool:
    """MLX's loaders and ours go by the same note in a shard's header."""
    shard = min(folder.glob(SHARDS), default=None)
    if shard is None or not (folder / CONFIG).is_file():
        return False
    try:
        with safe_open(shard, "numpy") as file:
            return bool((file.metadata() or {}).get("format") == "mlx")
    except (SafetensorError, OSError):  # it cannot be read, so the config has to tell
        return b'"group_size"' in (folder / CONFIG).read_bytes()


def unpacked(tensors: Mapping[str, Tensor], config: Mapping[str, Any]) -> dict[str, Weight]:
    """Each quantised matrix as one weight. Other modes than affine stay as their bytes."""
    weights, joined = {}, set()
    for name, tensor in tensors.items():
        module = name.removesuffix(".weight")
        scales, biases = (tensors.get(f"{module}.{part}") for part in ("scales", "biases"))
        if tensor.dtype != "U32" or scales is None:
            weights[name] = Weight(tensor, tensor.dtype.lower())
        elif biases is not None:
            matrix = packed(
                tensor, scales, biases, None, {"quantization": scheme_of(config, module)}
            )
            if tensor.shape[:-1] != scales.shape[:-1]:
                raise WeightmillError(f"The scales of {name} do not have its rows. Build it again.")
            values = replace(matrix, shape=(*tensor.shape[:-1], matrix.cols))
            weights[name] = Weight(values, f"affine{matrix.bits}")
            joined |= {f"{module}.scales", f"{module}.biases"}
        else:
            if isinstance(tensor, Stored):
                tensor = replace(tensor, dtype="U8", shape=(*tensor.shape[:-1], 4 * tensor.cols))
            weights[name] = Weight(tensor, str(scheme_of(config, module).get("mode", "u8")))
    return {name: weight for name, weight in weights.items() if name not in joined}


def entries_of(checkpoint: Checkpoint) -> list[Entry]:
    """A quantised matrix is one entry, with the bytes of its scales and biases."""
    entries = []
    for name, weight in unpacked(checkpoint.tensors, checkpoint.config).items():
        values = weight.values
        parts = (
            (values.weight, values.scales, values.biases)
            if isinstance(values, Packed)
            else (values,)
        )
        entries.append(Entry(name, weight.encoding, values.shape, sum(p.nbytes for p in parts)))
    return entries


def scheme_of(config: Mapping[str, Any], module: str) -> Mapping[str, Any]:
    """The bits and the group size that the config gives a module."""
    scheme = config.get("quantization")
    if not isinstance(scheme, Mapping):
        return {}
    return own if isinstance(own := scheme.get(module), Mapping) else scheme
