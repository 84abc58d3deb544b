"""What a checkpoint or an output holds, from its headers alone."""

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from weightmill.comparison.operands import open_operand
from weightmill.errors import WeightmillError
from weightmill.formats.contents import Entry
from weightmill.formats.gguf.fitted import COSTS, TENSORS, TYPE
from weightmill.formats.gguf.header import damaged, read_header
from weightmill.formats.inputs import Sources
from weightmill.formats.mlx.read import entries_of, is_mlx
from weightmill.formats.offers import possible_targets
from weightmill.formats.statistics import INDEX, read_statistics
from weightmill.formats.vllm.config import scheme_in
from weightmill.formats.vllm.read import entries_of as vllm_entries
from weightmill.settings import Settings
from weightmill.sources.checkpoints.checkpoint import Checkpoint
from weightmill.sources.checkpoints.mtp import mtp_prefixes
from weightmill.sources.lora.config import read_fields


def summarise(located: str, scratch: Path, *, with_targets: bool) -> dict[str, Any]:
    if os.path.isabs(located) and Path(located, INDEX).is_file():
        return _statistics(Path(located))
    operand = open_operand(located, scratch)
    if not isinstance(operand, Sources):
        summary = {
            "format": operand.format,
            "metadata": operand.metadata,
            "tokens": len(operand.tokens) or None,
            **_tensors(operand.entries),
        }
        if operand.format == "gguf" and TYPE in operand.metadata:
            summary |= _fitted(Path(located), summary["tensors"])
    elif operand.adapter is not None:
        summary = {
            **_checkpoint(operand.adapter),
            "format": "adapter",
            "metadata": read_fields(operand.adapter),
        }
    elif is_mlx(operand.source.folder):
        entries = entries_of(operand.source)
        summary = {**_checkpoint(operand.source), "format": "mlx", **_tensors(entries)}
    elif scheme := scheme_in(operand.source.config):
        entries = vllm_entries(operand.source, scheme)
        summary = {**_checkpoint(operand.source), "format": "vllm", **_tensors(entries)}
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


def _fitted(path: Path, tensors: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """With the divergence that each tensor's type was expected to add."""
    fields = read_header(path).fields
    names, values = fields.get(TENSORS), fields.get(COSTS)
    is_sound = isinstance(values, np.ndarray) and np.isfinite(values).all()
    if not (is_sound and isinstance(names, list) and len(names) == np.asarray(values).size):
        raise damaged(path, f"{COSTS} does not fit {TENSORS}")
    costs = dict(zip(names, np.asarray(values, float).tolist(), strict=True))
    rows = [row | {"cost": costs[row["name"]]} if row["name"] in costs else row for row in tensors]
    return {"fitted": str(fields[TYPE]), "cost": sum(costs.values()), "tensors": rows}


def _statistics(folder: Path) -> dict[str, Any]:
    statistics = read_statistics(folder)
    index = statistics.index
    metadata = {"version": index.version, "tokens": index.tokens, "text": index.text}
    metadata["measured"] = f"{len(index.entries)} of {len(index.shapes)} tensors"
    size = sum(statistics.checkpoint.shard_sizes.values())
    return {"format": "calibration", "metadata": metadata, **_tensors(()), "size": size}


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
