"""Show what a checkpoint or an output holds, without reading its weights."""

import argparse
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from weightmill.cli.terminal import brief, print_json, print_lines, table
from weightmill.progress import human_size

MOST_SHOWN = 60
# The number of a layer or an expert, and not the 1 of `w1`.
INDEX = re.compile(r"(^|[._]|\bl|layer|exp|expert)\d+(?=[._]|$)")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", help="a checkpoint, a hub id or any output")
    parser.add_argument("--json", action="store_true", help="print everything as JSON")
    parser.add_argument("--all", action="store_true", help="list each tensor, not each kind")
    parser.add_argument(
        "--no-targets", action="store_true", help="skip working out which targets it can give"
    )


def main(args: argparse.Namespace) -> int:
    from weightmill.comparison.operands import locate
    from weightmill.comparison.summary import summarise

    with tempfile.TemporaryDirectory(prefix="weightmill-") as scratch:
        summary = summarise(locate(args.path), Path(scratch), with_targets=not args.no_targets)
    if args.json:
        print_json(summary)
    else:
        print_lines(_lines(args.path, summary, every=args.all))
    return 0


def _lines(label: str, summary: Mapping[str, Any], *, every: bool) -> Iterator[str]:
    yield f"{label}: {summary['format']}"
    yield from table(list(_facts(summary)))
    sections: dict[str, Sequence[Sequence[str]]] = {
        "Configuration": [(key, brief(value)) for key, value in summary["metadata"].items()],
        "Tensors": _tensor_rows(summary["tensors"], every=every),
    }
    for title, rows in sections.items():
        if rows:
            yield from ("", title)
            yield from table(rows if every else rows[:MOST_SHOWN])
        if len(rows) > MOST_SHOWN and not every:
            yield f"  and {len(rows) - MOST_SHOWN:,} more; --all lists them"


def _facts(summary: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    yield "size", human_size(summary["size"])
    if summary["tensors"]:
        yield "tensors", f"{len(summary['tensors']):,}, with {summary['elements']:,} elements"
    for encoding, sums in summary["encodings"].items():
        yield f"  {encoding}", f"{sums['tensors']:,}, in {human_size(sums['bytes'])}"
    if "fitted" in summary:
        yield "fitted", f"{summary['fitted']}, with an expected divergence of {summary['cost']:.3g}"
    if summary.get("tokens"):
        yield "tokens", f"{summary['tokens']:,}"
    for key, title in (("commit", "commit"), ("base", "base"), ("base_error", "no base")):
        if summary.get(key):
            yield title, summary[key]
    if summary.get("shards"):
        yield "shards", str(len(summary["shards"]))
    for key, title in (("files", "other files"), ("mtp_prefixes", "MTP layers")):
        if summary.get(key):
            yield title, ", ".join(summary[key])
    if "targets" in summary:
        yield "can give", ", ".join(summary["targets"]) or "no target; a build says why"


def _tensor_rows(tensors: Sequence[Mapping[str, Any]], *, every: bool) -> list[tuple[str, ...]]:
    kinds = [
        (row["name"] if every else INDEX.sub(r"\1*", row["name"]), row["encoding"], row["shape"])
        for row in tensors
    ]
    groups: dict[tuple[Any, ...], list[Mapping[str, Any]]] = {}
    for tensor, kind in zip(tensors, kinds, strict=True):
        groups.setdefault(kind, []).append(tensor)
    has_costs, rows = any("cost" in tensor for tensor in tensors), []
    for (pattern, encoding, shape), alike in groups.items():
        name, number = pattern, f"{len(alike):,} tensors"
        if len(alike) == 1:
            name, number = alike[0]["name"], ""
        costs = [tensor["cost"] for tensor in alike if "cost" in tensor]
        cost = [f"cost {sum(costs):.2e}" if costs else ""] * has_costs
        rows.append((name, encoding, str(list(shape)), *cost, number))
    return rows
