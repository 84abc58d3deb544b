"""Telling whether a small file that is derived from other small files is up to date."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from blake3 import blake3

from weightmill.store.atomic import read_record, write_record


@dataclass(frozen=True)
class Stamp:
    path: Path
    key: str  # of all that shapes the file, apart from `files`
    files: Sequence[Path]  # the derived file, and those that it comes from

    def _value(self) -> list[str]:
        return [self.key, *(blake3(path.read_bytes()).hexdigest() for path in self.files)]

    def holds(self) -> bool:
        try:
            return bool(read_record(self.path) == self._value())
        except OSError:
            return False

    def renew(self) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        write_record(self.path, self._value())
