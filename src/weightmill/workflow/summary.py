"""summary.tsv: the size, checksum and verdict of each target of each row of the sheet."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

from weightmill import events
from weightmill.errors import WeightmillError
from weightmill.store.atomic import write_bytes
from weightmill.workflow.build import Build, beside
from weightmill.workflow.verdict import PASSED

COLUMNS = ("name", "target", "dtype", "bytes", "sha256", "verification", "error")
Line = Sequence[str]  # a row's name, and the path of one of its outputs


def summarize(build: Build, output: Path, threads: int) -> None:
    write_summary(output, build.load("lines"), {}, {})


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
    import pandas

    rows = []
    for name, output in lines:
        if output in unbuilt:
            cells = ["", "", "", "not run", unbuilt[output]]
        else:
            origin = json.loads(beside(Path(output), ".provenance.json").read_bytes())
            cells = [origin["settings"].get("dtype", ""), str(origin["size"]), origin["sha256"]]
            cells += unverified.get(output) or (_verification(output, origin["sha256"]), "")
        rows.append(list(map(_inert, [name, Path(output).name, *cells])))
    frame = pandas.DataFrame(rows, columns=COLUMNS, dtype=object)
    return frame.to_csv(sep="\t", index=False, lineterminator="\n").encode(
        errors="backslashreplace"
    )


def _verification(output: str, sha256: str) -> str:
    from weightmill.verification.document import outcome, read_document

    try:
        verdict = read_document(Path(output + PASSED))
        return outcome(verdict, brief=True) if verdict["sha256"] == sha256 else "not run"
    except (WeightmillError, KeyError, TypeError):
        return "not run"


def _inert(cell: str) -> str:
    """One line, which no spreadsheet takes for a formula."""
    cell = " ".join(part.strip() for part in cell.splitlines())
    return f"'{cell}" if cell.startswith(("=", "+", "-", "@")) else cell
