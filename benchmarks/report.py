"""The results as JSON, as a Markdown page and as a plot."""

import json
import os
import platform
import re
import statistics
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from benchmarks.bench import Bench
from benchmarks.rows import Row
from weightmill.tensors.kernels.backend import active

Results = dict[str, dict[str, Any]]  # by group: hardware, rows and costs
MET, MISSED = "#2b7bba", "#d1495b"


def hardware() -> str:
    model = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    libraries = ", ".join(
        f"{name} {version(name)}" for name in ("snakemake", "numpy", "torch", "mlx")
    )
    return (
        f"{model[1] if model else platform.machine()}, {len(os.sched_getaffinity(0))} cores, "
        f"{memory / 2**30:.0f} GiB of memory, Linux, Python {platform.python_version()}, "
        f"{libraries}, {'C' if active() == 'c' else 'NumPy'} kernels"
    )


def load(folder: Path) -> Results:
    path = folder / "benchmarks.json"
    return json.loads(path.read_bytes()) if path.exists() else {}


def group_results(bench: Bench, rows: list[Row]) -> dict[str, Any]:
    return {"hardware": hardware(), "rows": [asdict(row) for row in rows], "costs": bench.costs}


def save(folder: Path, results: Results) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "benchmarks.json").write_text(json.dumps(results, indent=1) + "\n")
    (folder / "benchmarks.md").write_text(page(results))
    _plot(_rows(results)).savefig(folder / "benchmarks.png", dpi=110)


def _rows(results: Results) -> list[Row]:
    return [Row(**fields) for group in results.values() for fields in group["rows"]]


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _table(*lines: list[str]) -> str:
    ruled = [lines[0], ["---"] * len(lines[0]), *lines[1:]]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in ruled)


def _cells(row: Row) -> list[str]:
    if row.faster_by:
        ratio, target = f"{_number(row.ratio)} times as fast", f"at least {row.faster_by:g}"
    else:
        ratio, target = f"{row.ratio:.2f}", f"at most {row.at_most:g}" if row.at_most else ""
    met = "" if row.margin is None else "yes" if row.margin >= 1 else "**no**"
    reference = f"{row.against}, {_number(row.reference)} {row.unit}"
    return [row.measure, f"{_number(row.ours)} {row.unit}", reference, ratio, target, met]


def targets_table(rows: list[Row]) -> str:
    return _table(["Measure", "Ours", "Reference", "Ratio", "Target", "Met"], *map(_cells, rows))


def _costs_table(results: Results) -> str:
    lines = [["Command", "Runs", "Wall, s", "CPU, s", "Largest process, MB", "Peak disk, MB"]]
    for group in results.values():
        for name, costs in group["costs"].items():
            wall, cpu, memory, disk = (
                statistics.median(cost[key] for cost in costs)
                for key in ("wall", "cpu", "memory", "disk")
            )
            figures = [f"{wall:.2f}", f"{cpu:.2f}", f"{memory / 1e6:,.0f}", f"{disk / 1e6:,.0f}"]
            lines.append([name, str(len(costs)), *figures])
    return _table(*lines)


def page(results: Results) -> str:
    machines: dict[str, list[str]] = {}
    for name, group in results.items():
        machines.setdefault(group["hardware"], []).append(name)
    sections = [
        "# Benchmark results",
        "`python -m benchmarks` writes this page. "
        "[benchmarks/README.md](../benchmarks/README.md) gives the method.",
        *(f"Hardware for {', '.join(names)}: {machine}." for machine, names in machines.items()),
        "![Each measure against its target](benchmarks.png)",
        targets_table(_rows(results)),
        "## Medians of each command",
        _costs_table(results),
    ]
    return "\n\n".join(sections) + "\n"


def _plot(rows: list[Row]) -> Figure:
    judged = [(row, row.margin) for row in rows if row.margin is not None]
    figure = Figure((10, 1.2 + 0.24 * len(judged)), layout="constrained")
    axes = figure.subplots()
    for place, (row, margin) in enumerate(judged):
        axes.barh(place, margin - 1, left=1, height=0.7, color=MET if margin >= 1 else MISSED)
        text = f" {_number(row.ours)} against {_number(row.reference)} {row.unit}"
        axes.text(max(margin, 1), place, text, va="center", fontsize=8)
    labels = [f"{row.measure} / {row.against}" for row, _ in judged]
    axes.set_yticks(range(len(judged)), labels, fontsize=8)
    margins = [1, *(margin for _, margin in judged)]
    axes.set_xscale("log", base=2)
    axes.set(xlim=(min(margins) / 1.5, max(margins) * 6), ylim=(len(judged), -1))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xlabel("Times better than the target (left of 1 is a miss)")
    axes.spines[["top", "right"]].set_visible(False)
    return figure
