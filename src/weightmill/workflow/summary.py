"""summary.tsv: the size, checksum and verdict of each target of each row of the sheet."""

import csv
import io
import json
from collections.abc import Mapping, Sequence
from pathlib import Path

from weightmill import events
from weightmill.store.atomic import write_bytes
from weightmill.workflow import orders
from weightmill.workflow.build import beside
from weightmill.workflow.verdict import PASSED

COLUMNS = ("name", "target", "dtype", "bytes", "sha256", "verification", "error")
Line = Sequence[str]  # a row's name, and the path of one of its outputs


def summarize(state: Path, path: Path) -> None:
    write_summary(path, orders.read(state / "summary"), {}, {})


def write_summary(
    path: Path,
    lines: Sequence[Line],
    unbuilt: Mapping[str, str],
    unverified: Mapping[str, tuple[str, str]],
) -> None:
    write_bytes(path, table(lines, unbuilt, unverified))
    events.post("result", f"{path}: {len(lines)} outputs listed", output=str(path))


def is_ours(path: Path) -> bool:
    """Also after a spreadsheet has saved it."""
    with open(path, "rb") as file:
        header = file.readline(1000)
    return all(column.encode() in header for column in COLUMNS)


def table(
    lines: Sequence[Line], unbuilt: Mapping[str, str], unverified: Mapping[str, tuple[str, str]]
) -> bytes:
    """The mappings say why an output is not up to date, and how its verification ended."""
    text = io.StringIO()
    writer = csv.writer(text, delimiter="\t", lineterminator="\n")
    writer.writerow(COLUMNS)
    for name, output in lines:
        if output in unbuilt:
            cells = ["", "", "", "not run", unbuilt[output]]
        else:
            origin = json.loads(beside(Path(output), ".provenance.json").read_bytes())
            cells = [origin["settings"].get("dtype", ""), str(origin["size"]), origin["sha256"]]
            cells += unverified.get(output) or (_verification(output, origin["sha256"]), "")
        writer.writerow(map(_inert, [name, Path(output).name, *cells]))
    return text.getvalue().encode(errors="backslashreplace")


def _verification(output: str, sha256: str) -> str:
    try:
        verdict = json.loads(Path(output + PASSED).read_bytes())
        if verdict["sha256"] != sha256 or not verdict["passed"]:
            return "not run"
        skipped = [check["name"] for check in verdict["checks"] if check["status"] == "not run"]
    except (OSError, ValueError, KeyError, TypeError):
        return "not run"
    return f"passed in part (not run: {', '.join(skipped)})" if skipped else "passed"


def _inert(cell: str) -> str:
    """One line, which no spreadsheet takes for a formula."""
    cell = " ".join(part.strip() for part in cell.splitlines())
    return f"'{cell}" if cell.startswith(("=", "+", "-", "@")) else cell
