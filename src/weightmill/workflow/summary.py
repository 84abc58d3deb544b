"""summary.tsv: the size, checksum and verdict of each target of each row of the sheet."""

import csv
import io
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from weightmill.errors import WeightmillError
from weightmill.store.atomic import write_bytes
from weightmill.workflow.build import Build, beside
from weightmill.workflow.stamps import Stamp
from weightmill.workflow.verdict import PASSED

COLUMNS = ("name", "target", "dtype", "bytes", "sha256", "verification", "error")


@dataclass(frozen=True)
class Line:
    name: str
    output: Path
    verified: bool


@dataclass(frozen=True)
class Summary:
    path: Path
    lines: Sequence[Line]
    stamp: Stamp
    refusal: str | None = None


def summarize(build: Build) -> None:
    summary: Summary = build.load("summary")
    if summary.refusal:
        raise WeightmillError(summary.refusal)
    write_summary(summary, {}, {})
    summary.stamp.renew()


def write_summary(
    summary: Summary, unbuilt: Mapping[Path, str], unverified: Mapping[Path, tuple[str, str]]
) -> None:
    """The mappings say why an output is not up to date, and how its verification ended."""
    text = io.StringIO()
    table = csv.writer(text, delimiter="\t", lineterminator="\n")
    table.writerow(COLUMNS)
    for line in summary.lines:
        if line.output in unbuilt:
            cells = ["", "", "", "not run", unbuilt[line.output]]
        else:
            origin = json.loads(beside(line.output, ".provenance.json").read_bytes())
            cells = [origin["settings"].get("dtype", ""), str(origin["size"]), origin["sha256"]]
            cells += unverified.get(line.output) or (_verification(line), "")
        table.writerow(map(_inert, [line.name, line.output.name, *cells]))
    summary.path.parent.mkdir(parents=True, exist_ok=True)
    write_bytes(summary.path, text.getvalue().encode(errors="backslashreplace"))


def _verification(line: Line) -> str:
    if not line.verified:
        return "not run"
    verdict = json.loads(beside(line.output, PASSED).read_bytes())
    skipped = [check["name"] for check in verdict["checks"] if check["status"] == "not run"]
    return f"passed in part (not run: {', '.join(skipped)})" if skipped else "passed"


def _inert(cell: str) -> str:
    """One line, which no spreadsheet takes for a formula."""
    cell = " ".join(part.strip() for part in cell.splitlines())
    return f"'{cell}" if cell.startswith(("=", "+", "-", "@")) else cell
