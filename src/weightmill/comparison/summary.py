"""What a checkpoint or an output holds, from its headers alone."""

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from weightmill.comparison.operands import open_operand
from weightmill.errors import WeightmillError
from weightmill.formats.contents import Entry
from weightmill.formats.inputs import Sources
from weightmill.formats.mlx.read import entries_of, is_mlx
from weightmill.formats.offers import possible_targets
from weightmill.settings import Settings
from weightmill.sources.checkpoints.checkpoint import Checkpoint
from weightmill.sources.checkpoints.mtp import mtp_prefixes
from weightmill.sources.lora.config import read_fields


def summarise(located: str, scratch: Path, *, with_targets: bool) -> dict[str, Any]:
    operand = open_operand(located, scratch)
    if not isinstance(operand, Sources):
        summary = {
            "format": operand.format,
            "metadata": operand.metadata,
            "tokens": len(operand.tokens) or None,
            **_tensors(operand.entries),
        }
    elif operand.adapter is not None:
        summary = {
            **_checkpoint(operand.adapter),
            "format": "adapter",
            "metadata": read_fields(operand.adapter),
        }
    elif is_mlx(operand.source.folder):
        entries = entries_of(operand.source)
        summary = {**_checkpoint(operand.source), "format": "mlx", **_tensors(entries)}
    else:
        summary = _checkpoint(operand.source)
    if with_targets and summary["format"] == "pap":
        summary |= _targets(Sources(Settings(source=located, cache_dir=str(scratch))))
    elif with_targets and isinstance(operand, Sources):
        summary |= _targets(operand)
    if os.path.isfile(located):
        summary["size"] = os.path.getsize(located)
    elif summary["format"] == "experts":  # each layout holds the tensors once more
        files = (path for path in Path(located).rglob("*") if path.is_file())
        summary["size"] = sum(path.stat().st_size for path in files)
    else:
        summary["size"] = summary["tensor_bytes"]
    return summary


def _targets(sources: Sources) -> dict[str, Any]:
    """An adapter has the targets of its base, which may be out of reach."""
    try:
        base = {"base": sources.source.label} if sources.adapter else {}
    except WeightmillError as error:
        return {"base_error": str(error)}
    return {**base, "targets": possible_targets(sources, sources.settings)}


def _checkpoint(checkpoint: Checkpoint) -> dict[str, Any]:
    entries = [
        Entry(name, tensor.dtype.lower(), tensor.shape, tensor.nbytes)
        for name, tensor in checkpoint.tensors.items()
    ]
    return {
        "format": "checkpoint",
        "metadata": checkpoint.config,
        "commit": checkpoint.hub.commit if checkpoint.hub else None,
        "shards": list(checkpoint.shards),
        "files": list(checkpoint.companions),
        "mtp_prefixes": mtp_prefixes(checkpoint.config, checkpoint.tensors),
        **_tensors(entries),
    }


def _tensors(entries: Sequence[Entry]) -> dict[str, Any]:
    encodings: dict[str, dict[str, int]] = {}
    for entry in entries:
        sums = encodings.setdefault(entry.encoding, {"tensors": 0, "elements": 0, "bytes": 0})
        sums["tensors"] += 1
        sums["elements"] += math.prod(entry.shape)
        sums["bytes"] += entry.nbytes
    return {
        "elements": sum(sums["elements"] for sums in encodings.values()),
        "tensor_bytes": sum(sums["bytes"] for sums in encodings.values()),
        "encodings": dict(sorted(encodings.items())),
        "tensors": [
            {"name": e.name, "encoding": e.encoding, "shape": e.shape, "bytes": e.nbytes}
            for e in entries
        ],
    }
