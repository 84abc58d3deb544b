"""The results as JSON, as a Markdown page and as a plot."""

import json
import os
import platform
import re
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from benchmarks.bench import Bench
from benchmarks.rows import Row
from weightmill.tensors.kernels.backend import active

Results = dict[str, dict[str, Any]]  # by group: hardware, rows and costs
BLUE = "#2b7bba"
KERNEL = "Kernel: "


def hardware() -> str:
    about = Path("/proc/cpuinfo").read_text()
    model = re.search(r"model name\s*: (.+)", about)
    vectors = " with AVX-512" if "avx512f" in about else " with AVX2" if "avx2" in about else ""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    libraries = ", ".join(
        f"{name} {version(name)}" for name in ("snakemake", "numpy", "torch", "mlx")
    )
    return (
        f"{model[1] if model else platform.machine()}{vectors}, "
        f"{len(os.sched_getaffinity(0))} cores, "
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


def _comparison(row: Row) -> str:
    if row.against == "the limit":
        return ""
    if row.faster_by:
        return f"{row.ratio:.1f}x as fast as {row.against}"
    return f"{row.ratio:.2f}x {row.against}"


def _builds_table(rows: list[Row]) -> str:
    lines = [["Build", "Ours", "Compared"]]
    for measure in dict.fromkeys(row.measure for row in rows):
        same = [row for row in rows if row.measure == measure]
        ours = f"{_number(same[0].ours)} {same[0].unit}"
        lines.append([measure, ours, "; ".join(filter(None, map(_comparison, same)))])
    return _table(*lines)


def _kernels_tables(rows: list[Row]) -> list[str]:
    """Times as fast: ggml's encoders by type and vector width, then the others."""
    grid: dict[str, dict[str, str]] = {}
    others = [["Kernel", "Times as fast", "As"]]
    for row in rows:
        name = row.measure.removeprefix(KERNEL)
        if row.against == "ggml":
            encoding, variant = re.split(r",? ", name, maxsplit=1)
            grid.setdefault(encoding, {})[variant] = f"{row.ratio:.1f}"
        else:
            others.append([name, f"{row.ratio:.1f}", row.against])
    columns = list(dict.fromkeys(variant for cells in grid.values() for variant in cells))
    lines = [[name, *(cells.get(each, "") for each in columns)] for name, cells in grid.items()]
    return [_table(["Times as fast as ggml", *columns], *lines), _table(*others)]


def page(results: Results) -> str:
    machines: dict[str, list[str]] = {}
    for name, group in results.items():
        machines.setdefault(group["hardware"], []).append(name)
    rows = _rows(results)
    kernels = [row for row in rows if row.measure.startswith(KERNEL)]
    sections = [
        "# Benchmarks",
        "`python -m benchmarks` writes this page, by [this method](../benchmarks/README.md). "
        "`benchmarks.json` has each run's time, memory and disk, and the libraries' versions.",
        *(
            f"Groups {', '.join(names)}: {machine.partition(', Linux')[0]}."
            for machine, names in machines.items()
        ),
        "![How many times as fast each build is as its peer](benchmarks.png)",
        _builds_table([row for row in rows if row not in kernels]),
        "## Kernels",
        *_kernels_tables(kernels),
    ]
    return "\n\n".join(sections) + "\n"


def _plot(rows: list[Row]) -> Figure:
    raced = [row for row in rows if row.faster_by and not row.measure.startswith(KERNEL)]
    figure = Figure((10, 1.2 + 0.26 * len(raced)), layout="constrained")
    axes = figure.subplots()
    for place, row in enumerate(raced):
        axes.barh(place, row.ratio - 1, left=1, height=0.7, color=BLUE)
        text = f" {_number(row.ours)} against {_number(row.reference)} {row.unit}"
        axes.text(max(row.ratio, 1), place, text, va="center", fontsize=8)
    labels = [f"{row.measure} / {row.against}" for row in raced]
    axes.set_yticks(range(len(raced)), labels, fontsize=8)
    ratios = [1, *(row.ratio for row in raced)]
    axes.set_xscale("log", base=2)
    axes.set(xlim=(min(ratios), max(ratios) * 4), ylim=(len(raced), -1))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_xlabel("Times as fast")
    axes.spines[["top", "right"]].set_visible(False)
    return figure
