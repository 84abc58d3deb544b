"""The sheet of models: a row for each, with a name and any settings."""

import io
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from weightmill.configuration.values import (
    SETTINGS,
    WORKFLOW_SETTINGS,
    unfit_for_a_file,
    unknown_setting,
)
from weightmill.errors import Problems, WeightmillError, warn
from weightmill.targets import SUMMARY, TARGETS
from weightmill.text import read_text

LARGEST_SHEET_BYTES = 16 << 20
MOST_CELLS = 10_000_000
SEPARATORS = {"\t": "tab", ";": "semicolon", ",": "comma"}
NOTES = {"note", "notes", "comment", "comments", "remark", "remarks", "description"}
COMMENT = ("#", "```")
# In a first column of notes, "#1 pick" and "#best" are notes.
COMMENT_AMONG_NOTES = re.compile(r"#+(\s+\D|$)")

BESIDE_TARGETS = (".sha256", ".provenance.json", ".verify.json", ".verify.failed.json", ".steps")
RESERVED = {SUMMARY, *(name + ending for name in TARGETS for ending in BESIDE_TARGETS)}
PATH_VARIABLE = re.compile(r"<[a-z][a-z0-9_]*>")
READ_BY_SNAKEMAKE = re.compile(rf"\{{[^}}]*\}}?|{PATH_VARIABLE.pattern}")


@dataclass(frozen=True)
class Row:
    name: str
    line: int
    cells: dict[str, str]  # by setting, without the empty ones
    refusal: str | None  # why its name cannot be a folder's


def read_sheet(path: Path) -> list[Row]:
    if not path.is_file():
        raise WeightmillError(
            f"There is no sheet of models at {path}. Write one with a name column, or set models=."
        )
    text = read_text(path, LARGEST_SHEET_BYTES, "a sheet")
    if "\0" in text:  # at which pandas would cut a cell short
        raise WeightmillError(f"{path} holds a NUL character. Save it as UTF-8 text.")
    lines = io.StringIO(text, newline=None).readlines()
    start, separator = _find_header(path, lines)
    (_, header), *body = _records(path, lines, start, separator)
    columns = [re.sub(r"[\s-]+", "_", title.lower()) for title in header]
    problems = Problems()
    _check_columns(path, columns, problems)
    rows: dict[str, Row] = {}
    for line, cells in body:
        if _is_comment(path, line, dict(zip(columns, cells, strict=False))):
            continue
        for index, cell in enumerate(cells):
            if cell and not any(columns[index : index + 1]):
                problems.add(
                    f"{path}, line {line}: column {index + 1} has the value {cell!r}, and no title."
                )
        filled = {
            column: cell
            for column, cell in zip(columns, cells, strict=False)
            if cell and column not in NOTES
        }
        refusal = _refuse_spacing(cells, separator) if sum(map(bool, columns)) > 1 else None
        if not filled and not refusal:
            continue
        name = filled.pop("name", "")
        # Many file systems would give both the same folder.
        if twin := rows.get(name.casefold()):
            problems.add(f"{path}: lines {twin.line} and {line} are both named {name}.")
        rows[name.casefold() or f"/{line}"] = Row(name, line, filled, refusal or _refuse_name(name))
    problems.raise_if_any()
    return list(rows.values())


def _find_header(path: Path, lines: list[str]) -> tuple[int, str]:
    """The first line with a cell that says `name`, and what separates its cells."""
    for number, line in enumerate(lines):
        if "name" not in line.lower() or line.startswith("# "):
            continue
        for separator in SEPARATORS:
            with suppress(ValueError):  # a quote that this separator leaves open
                (cells,) = _table([line], separator, line.count(separator) + 1)
                if "name" in (cell.strip().strip('"').lower() for cell in cells):
                    return number, separator
    raise WeightmillError(
        f"{path} has no header row with a name column. Put tabs or commas between the cells."
    )


def _table(lines: list[str], separator: str, width: int) -> list[list[str]]:
    """Every cell as its text. Short rows and blank lines are filled to the width."""
    import pandas

    frame = pandas.read_csv(
        io.StringIO("".join(lines)),
        sep=separator,
        names=range(width),
        index_col=False,
        dtype=object,
        na_filter=False,
        skip_blank_lines=False,
        skipinitialspace=separator != "\t",
    )
    return cast(list[list[str]], frame.to_numpy().tolist())


def _records(
    path: Path, lines: list[str], start: int, separator: str
) -> Iterator[tuple[int, list[str]]]:
    """The cells of each row, with its first line."""
    # A row may run over several lines, but its own separators then stand in two of them.
    widest = 2 * max(line.count(separator) for line in lines[start:]) + 1
    if widest * len(lines) > 2 * MOST_CELLS:
        raise WeightmillError(f"{path} is over the limit of {MOST_CELLS:,} cells.")
    # The last line is a row of its own, unless it closes a quote that the sheet left open.
    body = [*lines[start:-1], lines[-1].removesuffix("\n") + "\n", 'end"']
    try:
        table = _table(body, separator, widest)
    except ValueError as error:
        raise WeightmillError(f'{path} is not a table ({error}). Is a " left open?') from None
    line, width = start, 0
    for row in table:
        if line == len(lines):
            return
        inside = "".join(row)
        end = line + inside.count("\n") + 1
        cells = row[: "".join(lines[line:end]).count(separator) - inside.count(separator) + 1]
        if end > len(lines) or _holds_other_cells(cells, separator, width):
            raise WeightmillError(
                f'{path}, line {line + 1}: A cell starts with a " that is not closed in that cell, '
                "so it would swallow what follows. Close the quote or remove it."
            )
        yield line + 1, [cell.strip() for cell in cells]
        line, width = end, width or len(cells)


def _holds_other_cells(cells: list[str], separator: str, width: int) -> bool:
    """Whether a quoted cell looks like what lies between two stray quotes."""
    for index, cell in enumerate(cells):
        first, *later = cell.split("\n")
        if separator == "\t" and separator in cell and (later or len(cells) < width):
            return True
        if later and index == 0 and separator in first:
            return True
        if any(text.count(separator) >= max(index, 1) for text in later):
            return True
    return False


def _check_columns(path: Path, columns: list[str], problems: Problems) -> None:
    for index, column in enumerate(columns):
        if not column:
            continue
        if column in columns[:index]:
            problems.add(f"{path} has two {column} columns.")
        elif column in WORKFLOW_SETTINGS:
            problems.add(f"{path}: {column} is the same for all rows, so it cannot be a column.")
        elif column not in {"name", *NOTES, *SETTINGS}:
            problems.add(f"{path}: {unknown_setting(column)}")


def _is_comment(path: Path, line: int, cells: dict[str, str]) -> bool:
    filled = [(column, cell) for column, cell in cells.items() if cell]
    settings = [cell for column, cell in filled if column not in NOTES]
    if not settings:
        return bool(filled) and filled[0][1].startswith(COMMENT)
    if settings[0].startswith(COMMENT):
        return True
    if not COMMENT_AMONG_NOTES.match(filled[0][1]):
        return False
    warn(f"{path}, line {line} is left out, because its first cell starts with #.")
    return True


def _refuse_spacing(cells: list[str], separator: str) -> str | None:
    """A row whose cells were all typed into its first."""
    if not cells or any(cells[1:]):
        return None
    if not re.search(r"[\s,;]" if len(cells) == 1 else r"\s\s", cells[0]):
        return None
    word = SEPARATORS[separator]
    return (
        f"{cells[0]!r} is one cell. Put {word}s between the cells, not spaces or other marks. "
        f"If that is the row's name, write it with single spaces and put a {word} after it."
    )


def _refuse_name(name: str) -> str | None:
    if not name:
        return "The row has no name."
    if name.lower() in RESERVED:
        return f"{name} is the name of a file that a build writes. Rename the row."
    if found := READ_BY_SNAKEMAKE.search(name):
        return f"Snakemake would read the {found[0]} in {name} as a variable. Rename the row."
    if fault := unfit_for_a_file(name):
        return f"{name!r} cannot be a folder's name: {fault}."
    return None
