"""Compare two checkpoints or outputs, also across formats."""

import argparse
import math
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from weightmill.cli.terminal import brief, print_json, print_lines, printable, table
from weightmill.errors import WeightmillError

SAME, DIFFERENT, TROUBLE = 0, 1, 2
MOST_SHOWN = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", metavar="A", help="a checkpoint, a hub id or any output")
    parser.add_argument("b", metavar="B", help="another, of any format")
    parser.add_argument("--json", action="store_true", help="print every difference as JSON")
    parser.add_argument("--all", action="store_true", help=f"list more than {MOST_SHOWN} of a kind")
    parser.epilog = "The exit status is 0 if they are the same, 1 if they differ, and 2 on trouble."


def main(args: argparse.Namespace) -> int:
    from weightmill.comparison.changes import compare
    from weightmill.comparison.operands import locate

    try:
        with tempfile.TemporaryDirectory(prefix="weightmill-") as pins:
            changes = compare(locate(args.a), locate(args.b), Path(pins))
    except (WeightmillError, OSError) as error:
        print("error:", "\n".join(map(printable, str(error).split("\n"))), file=sys.stderr)
        return TROUBLE
    if args.json:
        print_json(changes)
    else:
        print_lines(_lines(changes, sys.maxsize if args.all else MOST_SHOWN))
    return SAME if changes["same"] else DIFFERENT


def _lines(changes: Mapping[str, Any], most: int) -> Iterator[str]:
    def section(title: str, rows: Sequence[Sequence[str]]) -> Iterator[str]:
        if rows:
            yield f"{title} ({len(rows):,}):"
            yield from table(rows[:most])
        if len(rows) > most:
            yield f"  and {len(rows) - most:,} more; --all lists them"

    for kind in ("removed", "added"):
        rows = [(row["name"], row["encoding"], str(list(row["shape"]))) for row in changes[kind]]
        yield from section(kind.capitalize(), rows)
    yield from section("Changed, the most first", [_changed(row) for row in changes["changed"]])
    retyped = [(row["name"], _arrow(*row["encodings"])) for row in changes["retyped"]]
    yield from section("Same values in another type", retyped)
    settings = [(row["name"], _arrow(*map(brief, row["values"]))) for row in changes["settings"]]
    yield from section("Configuration", settings)
    yield from section("Other differences in", [(name,) for name in changes["files"]])
    yield from _verdict(changes)


def _verdict(changes: Mapping[str, Any]) -> Iterator[str]:
    kinds = ("changed", "retyped", "added", "removed")
    counts = [f"{len(changes[kind]):,} {kind}" for kind in kinds if changes[kind]]
    if counts or changes["unchanged"]:
        counts.append(f"{changes['unchanged']:,} unchanged")
        share = changes["relative_change"]
        overall = f" Overall change: {_percent(share)}." if share else ""
        yield f"Tensors: {', '.join(counts)}.{overall}"
    if tokens := changes["tokens"]:
        yield (
            f"Tokens: {_arrow(*map('{:,}'.format, tokens['counts']))}. "
            f"{tokens['differing']:,} differ, the first at id {tokens['first_id']}."
        )
    elif changes["renumbered"]:
        yield "Tokens: the same under other ids, so their rows are compared by token."
    elif changes["tokens_compared"]:
        yield f"Tokens: {changes['tokens_compared']:,} unchanged."
    alike = len(set(changes["formats"])) == 1
    caveat = "" if alike else " The formats differ, so their configurations are not compared."
    yield ("Same." if changes["same"] else "Different.") + caveat


def _changed(row: Mapping[str, Any]) -> tuple[str, ...]:
    start = row["name"], _arrow(*row["encodings"])
    if row["values"] is None:
        return *start, "", "", f"shape {_arrow(*(str(list(shape)) for shape in row['shapes']))}"
    return (
        *start,
        _percent(row["relative_change"]),
        f"largest {row['largest_change']:.3g}",
        f"{row['values']:,} of {math.prod(row['shapes'][0]):,} values",
    )


def _arrow(old: str, new: str) -> str:
    return old if old == new else f"{old} -> {new}"


def _percent(share: float) -> str:
    return f"{100 * share:.3g}%" if math.isfinite(share) else "unbounded"
