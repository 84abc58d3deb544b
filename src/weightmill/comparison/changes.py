"""What was added, removed and changed between two models."""

import filecmp
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from weightmill.comparison.operands import open_operand
from weightmill.comparison.sides import Side, in_order_of, sides
from weightmill.errors import WeightmillError
from weightmill.formats.contents import Weight
from weightmill.formats.inputs import Sources
from weightmill.progress import Progress
from weightmill.sources.checkpoints.names import CONFIG, INDEX_SUFFIX
from weightmill.sources.hub.client import download
from weightmill.verification.difference import Difference, difference

Rows = list[dict[str, Any]]


def compare(first: str, second: str, scratch: Path) -> dict[str, Any]:
    """Across formats only values and tokens count, because each format spells the rest its way."""
    operands = open_operand(first, scratch), open_operand(second, scratch)
    a, b = sides(*operands)
    for operand in operands:
        for checkpoint in operand.opened.values() if isinstance(operand, Sources) else ():
            if checkpoint.hub and a.weights:
                download(checkpoint.hub, checkpoint.remote.values())
    alike = a.format == b.format
    if not (alike or a.weights or b.weights or (a.tokens and b.tokens)):
        raise WeightmillError(
            f"{first} ({a.format}) and {second} ({b.format}) have neither tensors nor tokens to "
            "compare. Compare each with the checkpoint that it was built from."
        )
    renumbered = None if alike else in_order_of(a, b)
    b = renumbered or b
    changed, retyped, total = _tensors(a, b)
    found: dict[str, Any] = {
        "added": [_listed(name, b.weights[name]) for name in b.weights if name not in a.weights],
        "removed": [_listed(name, a.weights[name]) for name in a.weights if name not in b.weights],
        "changed": changed,
        "retyped": retyped if alike else [],
        "tokens": _tokens(a.tokens, b.tokens) if a.tokens and b.tokens else None,
        "settings": list(_settings(a.settings, b.settings)) if alike else [],
        "files": [],
    }
    if all(isinstance(operand, Sources) for operand in operands):
        found["files"] = _files(a.files, b.files)
    elif alike and not any(found.values()) and os.path.isfile(first):
        # Such as a merge, a chat template or a constant in a graph.
        found["files"] = [] if filecmp.cmp(first, second, shallow=False) else [Path(second).name]
    shared = len(a.weights.keys() & b.weights.keys())
    return {
        "same": not any(found.values()),
        "formats": [a.format, b.format],
        "unchanged": shared - len(changed) - len(found["retyped"]),
        "relative_change": total.relative,
        "tokens_compared": min(len(a.tokens), len(b.tokens)),
        "renumbered": renumbered is not None,
        **found,
    }


def _tensors(a: Side, b: Side) -> tuple[Rows, Rows, Difference]:
    changed: Rows = []
    retyped, total = [], Difference()
    pairs = {name: (old, b.weights[name]) for name, old in a.weights.items() if name in b.weights}
    progress = Progress("comparing", sum(old.values.nbytes for old, _ in pairs.values()))
    for name, (old, new) in pairs.items():
        row = {
            "name": name,
            "encodings": [old.encoding, new.encoding],
            "shapes": [old.values.shape, new.values.shape],
        }
        if old.values.shape != new.values.shape:
            changed.append({**row, "relative_change": None, "largest_change": None, "values": None})
            continue
        error = difference(old.values, new.values)
        total.add(error)
        progress.advance(old.values.nbytes)
        if error.changed:
            sizes = {"relative_change": error.relative, "largest_change": error.largest}
            changed.append({**row, **sizes, "values": error.changed})
        elif old.encoding != new.encoding:
            retyped.append(row)
    changed.sort(key=lambda row: (row["values"] is not None, -(row["relative_change"] or 0)))
    return changed, retyped, total


def _listed(name: str, weight: Weight) -> dict[str, Any]:
    return {"name": name, "encoding": weight.encoding, "shape": weight.values.shape}


def _tokens(old: tuple[bytes, ...], new: tuple[bytes, ...]) -> dict[str, Any] | None:
    if old == new:
        return None
    ids = [n for n in range(max(len(old), len(new))) if old[n : n + 1] != new[n : n + 1]]
    return {"counts": [len(old), len(new)], "differing": len(ids), "first_id": ids[0]}


def _settings(
    old: Mapping[str, Any], new: Mapping[str, Any], prefix: str = ""
) -> Iterator[dict[str, Any]]:
    for key in sorted(old.keys() | new.keys()):
        before, after = old.get(key), new.get(key)
        if isinstance(before, Mapping) and isinstance(after, Mapping):
            yield from _settings(before, after, f"{prefix}{key}.")
        elif before != after and repr(before) != repr(after):  # NaN is not equal to itself
            yield {"name": prefix + key, "values": [before, after]}


def _files(old: Mapping[str, Path], new: Mapping[str, Path]) -> list[str]:
    """The small files that differ. How the tensors are sharded is no difference."""
    return [
        name
        for name in sorted(old.keys() | new.keys())
        if name != CONFIG
        and not name.endswith(INDEX_SUFFIX)
        and not (name in old and name in new and filecmp.cmp(old[name], new[name], shallow=False))
    ]
