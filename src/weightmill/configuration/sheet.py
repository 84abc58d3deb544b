"""The sheet of models: a row for each, with a name and any settings."""

import csv
import io
import re
from dataclasses import dataclass
from pathlib import Path

from weightmill.configuration.values import WORKFLOW_SETTINGS, schema, unknown_setting
from weightmill.errors import Problems, WeightmillError
from weightmill.targets import SUMMARY, TARGETS

LARGEST_SHEET_BYTES = 16 << 20
LONGEST_NAME_BYTES = 200
SEPARATORS = "\t;,"
NOTES = {"note", "notes", "comment", "comments", "remark", "remarks", "description"}
BESIDE_TARGETS = ("", ".sha256", ".provenance.json", ".verify.json", ".verify.failed.json")
RESERVED = {SUMMARY} | {target + ending for target in TARGETS for ending in BESIDE_TARGETS}


@dataclass(frozen=True)
class Row:
    name: str
    line: int
    cells: dict[str, str]  # by setting, without the empty ones
    refusal: str | None  # what is wrong with its name


def read_sheet(path: Path) -> list[Row]:
    import pandas

    lines = _text(path).splitlines(keepends=True)
    start, separator = _find_header(path, lines)
    try:
        table = pandas.read_csv(
            io.StringIO("".join(lines[start:])),
            sep=separator,
            header=None,
            dtype=str,
            keep_default_na=False,
            skip_blank_lines=False,
            skipinitialspace=separator != "\t",
        )
    except pandas.errors.ParserError as error:
        counted = f" (counting from the header, which is line {start + 1})" if start else ""
        raise WeightmillError(f"{path} is not a table: {str(error).strip()}{counted}") from None
    header, *body = ([cell.strip() for cell in row] for row in table.fillna("").to_numpy())
    columns = [re.sub(r"[\s-]+", "_", title.lower()) for title in header]
    problems = Problems()
    _check_columns(path, columns, body, problems)
    rows: dict[str, Row] = {}
    for line, cells in enumerate(body, start + 2):
        filled = {column: cell for column, cell in zip(columns, cells, strict=True) if cell}
        is_comment = next(iter(filled.values()), "").startswith(("#", "```"))
        filled = {column: cell for column, cell in filled.items() if column not in NOTES}
        if is_comment or not filled:
            continue
        name = filled.pop("name", "")
        # Many file systems would give both the same folder.
        if twin := rows.get(name.casefold()):
            problems.add(f"{path}: lines {twin.line} and {line} are both named {name}.")
        rows[name.casefold() or f"/{line}"] = Row(name, line, filled, _refuse_name(name))
    problems.raise_if_any()
    return list(rows.values())


def _text(path: Path) -> str:
    if not path.is_file():
        raise WeightmillError(
            f"There is no sheet of models at {path}. Write one with a name column, or set models=."
        )
    if path.stat().st_size > LARGEST_SHEET_BYTES:
        raise WeightmillError(
            f"{path} is over {LARGEST_SHEET_BYTES:,} bytes, the limit of a sheet."
        )
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise WeightmillError(
            f"{path} is not UTF-8 text. Save it as UTF-8, with tabs or commas between the cells."
        ) from None


def _find_header(path: Path, lines: list[str]) -> tuple[int, str]:
    """The first line with a cell that says `name`, and what separates its cells."""
    for number, line in enumerate(lines):
        for separator in SEPARATORS:
            cells = next(csv.reader([line[: csv.field_size_limit()]], delimiter=separator), [])
            if "name" in (cell.strip().strip('"').lower() for cell in cells):
                return number, separator
    raise WeightmillError(f"{path} has no header row with a name column.")


def _check_columns(
    path: Path, columns: list[str], body: list[list[str]], problems: Problems
) -> None:
    for index, column in enumerate(columns):
        if not column:
            if any(row[index] for row in body):
                problems.add(f"{path}: column {index + 1} has values, and no title.")
        elif column in columns[:index]:
            problems.add(f"{path} has two {column} columns.")
        elif column in WORKFLOW_SETTINGS:
            problems.add(f"{path}: {column} is the same for all rows, so it cannot be a column.")
        elif column not in {"name", *NOTES, *schema()["properties"]}:
            problems.add(f"{path}: {unknown_setting(column)}")


def _refuse_name(name: str) -> str | None:
    if not name:
        return "The row has no name."
    if name.lower() in RESERVED:
        return f"{name} is the name of a target, so it cannot be a row's. Rename the row."
    if "/" in name or name.startswith("."):
        return f"{name!r} cannot be a folder's name: leave out slashes and a leading dot."
    if re.search(r"[\x00-\x1f\x7f-\x9f]", name):
        return f"{name!r} holds a control character, such as a tab or a line break."
    if "{" in name:
        return f"Snakemake would read the braces in {name} as a wildcard. Rename the row."
    if len(name.encode()) > LONGEST_NAME_BYTES:
        return f"The name is over {LONGEST_NAME_BYTES} bytes."
    return None
