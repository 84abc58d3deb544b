"""Prints what files say, without letting it steer the terminal."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

LONGEST_VALUE = 100


def printable(text: str) -> str:
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def print_lines(lines: Iterable[str]) -> None:
    for line in lines:
        print(printable(line))


def print_json(document: Mapping[str, Any]) -> None:
    print(json.dumps(_finite(document), indent=1, allow_nan=False))


def brief(value: object) -> str:
    if isinstance(value, float) and abs(value) < 1e38 and float(np.float32(value)) == value:
        return str(np.float32(value))  # 1e-05, where a file holds it as 9.999999747378752e-06
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= LONGEST_VALUE else f"{text[:LONGEST_VALUE]}..."


def table(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    """Indented lines, with the columns aligned."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [min(max(map(len, column)), LONGEST_VALUE) for column in zip(*cells, strict=True)]
    for row in cells:
        yield "  " + "  ".join(map(str.ljust, row, widths)).rstrip()


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
