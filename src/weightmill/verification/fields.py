"""Holds named values to those that they should have. Any that is not harmless must agree."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

RELATIVE = 1e-6  # a file may hold a number as float32
ABSENT: Any = type("Absent", (), {"__repr__": lambda self: "absent"})()


def field_faults(
    what: str, expected: Mapping[str, Any], found: Mapping[str, Any], harmless: str = "(?!)"
) -> Iterator[str]:
    """Nested keys are joined by dots, and then matched whole against the pattern `harmless`."""
    wanted, held = flattened(expected), flattened(found)
    for key in {**wanted, **held}:
        true, given = wanted.get(key, ABSENT), held.get(key, ABSENT)
        if not same(true, given) and not re.fullmatch(harmless, key):
            yield departure(f"{what} {key:.80}".lstrip(), true, given)


def flattened(fields: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for key, value in fields.items():
        if isinstance(value, Mapping):
            flat.update(flattened(value, f"{prefix}{key}."))
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def same(expected: Any, found: Any) -> bool:
    if is_list(expected) and is_list(found):
        return len(expected) == len(found) and _first_difference(expected, found) is None
    if is_list(expected) or is_list(found):
        return False
    if isinstance(expected, float) and isinstance(found, float):
        both_nan = math.isnan(expected) and math.isnan(found)
        return both_nan or math.isclose(expected, found, rel_tol=RELATIVE)
    return bool(expected == found)


def is_list(value: object) -> bool:
    return isinstance(value, list | tuple | bytes | np.ndarray)


def departure(name: str, expected: Any, found: Any) -> str:
    """In words, where two values that are not the same differ."""
    if is_list(expected) and is_list(found):
        if (place := _first_difference(expected, found)) is not None:
            return departure(f"{name}[{place}]", _listed(expected)[place], _listed(found)[place])
        return f"{name} has {len(found)} entries, and the source {len(expected)}"
    if isinstance(expected, str) and isinstance(found, str) and len(expected + found) > 120:
        place = next(n for n in range(len(found) + 1) if expected[n : n + 1] != found[n : n + 1])
        name = f"{name}, from character {place},"
        expected, found = expected[place:], found[place:]
    source = "none" if expected is ABSENT else _shown(expected)
    return f"{name} is {_shown(found)}, and the source has {source}"


def _shown(value: Any) -> str:
    return repr(float(f"{value:.7g}")) if isinstance(value, float) else f"{value!r:.60}"


def _first_difference(expected: Sequence[Any], found: Sequence[Any]) -> int | None:
    pairs = enumerate(zip(_listed(expected), _listed(found), strict=False))
    return next((n for n, (true, held) in pairs if true != held and not same(true, held)), None)


def _listed(values: Sequence[Any]) -> Sequence[Any]:
    return values.tolist() if isinstance(values, np.ndarray) else values
