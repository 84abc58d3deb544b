"""Typed reading of a JSON configuration that reports every bad value at once."""

import json
from collections.abc import Iterator, Mapping, Sequence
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
    reads it, or else its default. The keys that are looked at are noted, for `unread`.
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
        self._seen = set(self.defaults)
        self._sections: dict[str, Fields] = {}

    def known(self, *keys: str) -> None:
        """Take these keys as read, because they cannot change what this model computes."""
        self._seen.update(keys)

    def unread(self) -> Iterator[tuple[str, Any]]:
        """The values that nothing has looked at, with dotted keys for those in sections."""
        for key, value in self.values.items():
            if key in self._sections:
                yield from ((f"{key}.{k}", v) for k, v in self._sections[key].unread())
            elif key not in self._seen and value is not None:
                yield key, value

    def require(self, condition: object, contradiction: str) -> None:
        """Refuse values that are each in range and cannot hold together."""
        if not condition and not self.problems.found:  # or it may be due to a stand-in value
            self.problems.add(f"{self.where}: {contradiction}. Correct the file.")

    def spelled(self, *keys: str) -> str:
        """The first of these spellings of one field that is given, or else the last."""
        self.known(*keys)
        return next(filter(self.given, keys), keys[-1])

    def given(self, key: str) -> bool:
        self._seen.add(key)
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

    def numbers(self, key: str) -> tuple[float, ...]:
        value = self.get(key)
        if isinstance(value, list) and all(
            type(item) in (int, float) and LEAST_NUMBER <= item <= MOST_NUMBER for item in value
        ):
            return tuple(map(float, value))
        self.refuse(key, "a list of numbers above 0")
        return ()

    def choices(self, key: str, options: Sequence[str], otherwise: Sequence[str]) -> Sequence[str]:
        """One of the options for each layer, or `otherwise` if the key is absent."""
        value = self.get(key)
        if value is None:
            return otherwise
        count = len(otherwise)
        if isinstance(value, list) and len(value) == count and all(v in options for v in value):
            return tuple(value)
        self.refuse(key, f"{' or '.join(options)} for each of {count} layers")
        return otherwise

    def section(self, key: str) -> "Fields":
        """The fields of a nested object, which may be absent."""
        value = self.get(key, {})
        if not isinstance(value, Mapping):
            self.refuse(key, "an object")
            value = {}
        if key not in self._sections:
            self._sections[key] = Fields(value, f"{self.where}, {key}", self.problems)
        return self._sections[key]
