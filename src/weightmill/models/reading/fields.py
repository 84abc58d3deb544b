"""Typed reading of a JSON configuration that reports every bad value at once."""

import json
from collections.abc import Mapping
from typing import Any, TypeVar

from weightmill.errors import Problems, WrongTarget

T = TypeVar("T")

# Each is many times what any published model has.
MOST_LAYERS = 4096
MOST_EXPERTS = 16384
MOST_WIDTH = 1 << 24
MOST_POSITIONS = 1 << 30
# Numbers must be normal in float32, in which the formats store them and the runtimes compute.
LEAST_NUMBER, MOST_NUMBER = 1e-37, 1e37


def shown(value: Any) -> str:
    text = json.dumps(value, default=str)
    return text if len(text) <= 60 else f"{text[:57]}..."


class Fields:
    """A bad value is recorded in `problems` and read as a harmless one, so that reading goes on.

    An absent field has its value in `defaults`. A null one has the `fallback` of the call that
    reads it, or else its default.
    """

    def __init__(
        self,
        values: Mapping[str, Any],
        where: str,
        problems: Problems,
        defaults: Mapping[str, Any] | None = None,
    ) -> None:
        self.defaults = defaults or {}
        self.values = {**self.defaults, **values}
        self.where = where
        self.problems = problems

    def given(self, key: str) -> bool:
        return self.values.get(key) is not None

    def get(self, key: str, fallback: Any = None) -> Any:
        if self.given(key):
            return self.values[key]
        return self.defaults.get(key) if fallback is None else fallback

    def refuse(self, key: str, expected: str) -> None:
        found = shown(self.values[key]) if self.given(key) else "missing"
        self.problems.add(f"{self.where}: {key} is {found}. It must be {expected}.")

    def unsupported(self, message: str) -> None:
        self.problems.found.append(WrongTarget(f"{self.where}: {message}"))

    def size(
        self, key: str, fallback: int | None = None, *, least: int = 1, most: int = MOST_WIDTH
    ) -> int:
        value = self.get(key, fallback)
        if type(value) in (int, float) and least <= value <= most and value == int(value):
            return int(value)
        self.refuse(key, f"a whole number from {least} to {most}")
        return 1

    def number(self, key: str, fallback: float | None = None, *, zero: bool = False) -> float:
        value = self.get(key, fallback)
        if type(value) in (int, float) and (
            LEAST_NUMBER <= value <= MOST_NUMBER or (zero and value == 0)
        ):
            return abs(float(value))
        self.refuse(key, f"a number from {0 if zero else LEAST_NUMBER} to {MOST_NUMBER}")
        return 2.0

    def flag(self, key: str, fallback: bool | None = None) -> bool:
        value = self.get(key, fallback)
        if value is not None and value not in (0, 1):
            self.refuse(key, "true or false")
            return False
        return bool(value)

    def choice(self, key: str, options: Mapping[str, T], fallback: str | None = None) -> T:
        value = self.get(key, fallback)
        if isinstance(value, str) and value in options:
            return options[value]
        self.refuse(key, f"one of {', '.join(options)}")
        return next(iter(options.values()))

    def whole_numbers(self, key: str, *, most: int, count: int | None = None) -> tuple[int, ...]:
        value = self.get(key, [])
        if (
            isinstance(value, list)
            and count in (None, len(value))
            and all(isinstance(item, int) and 0 <= item <= most for item in value)
        ):
            return tuple(int(item) for item in value)
        amount = "" if count is None else f"{count} "
        self.refuse(key, f"a list of {amount}whole numbers from 0 to {most}")
        return (0,) * (count or 0)

    def section(self, key: str) -> "Fields":
        """The fields of a nested object, which may be absent."""
        value = self.get(key, {})
        if not isinstance(value, Mapping):
            self.refuse(key, "an object")
            value = {}
        return Fields(value, f"{self.where}, {key}", self.problems)
