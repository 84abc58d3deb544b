"""Lists a compressed-tensors folder. Its values are read as those of any packed or FP8 source."""

from weightmill.formats.contents import Entry
from weightmill.sources.checkpoints.checkpoint import Checkpoint

_PARTS = ("weight", "weight_packed", "weight_scale", "weight_shape", "weight_global_scale")


def entries_of(checkpoint: Checkpoint, scheme: str) -> list[Entry]:
    """A quantised matrix is one entry, with the bytes of its scales."""
    tensors, entries = checkpoint.tensors, []
    for name, tensor in tensors.items():
        module, _, part = name.rpartition(".")
        if part not in _PARTS or f"{module}.weight_scale" not in tensors:
            entries.append(Entry(name, tensor.dtype.lower(), tensor.shape, tensor.nbytes))
        elif part in ("weight", "weight_packed"):
            values = tensor.nbytes * (1 if part == "weight" else 2)
            shape = (*tensor.shape[:-1], values // max(1, tensor.rows))
            parts = filter(None, (tensors.get(f"{module}.{each}") for each in _PARTS))
            entries.append(Entry(f"{module}.weight", scheme, shape, sum(p.nbytes for p in parts)))
    return entries
