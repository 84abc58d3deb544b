"""One target's build in one run: what was asked, and where its jobs leave notes for each other."""

import os
import pickle
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from weightmill.settings import Settings
from weightmill.store.atomic import write_bytes
from weightmill.store.cache import Cache
from weightmill.targets import TARGETS, Target


@dataclass(frozen=True)
class Request:
    target: str
    shown: str  # the output's path as the user spelled it
    path: str  # and as an absolute path
    settings: Settings
    fingerprint: str  # of the settings, code and libraries that shape the output
    receipt: str  # where the output's receipt is kept
    refusal: str | None = None  # why the settings cannot be built
    force: bool = False  # encode cached parts again
    uses_conda: bool = False


@dataclass(frozen=True)
class Build:
    folder: Path  # <run>/<model>/<target>, private to the run

    def save(self, name: str, value: object) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        write_bytes(self.folder / f"{name}.pickle", pickle.dumps(value, pickle.HIGHEST_PROTOCOL))

    def load(self, name: str) -> Any:
        return pickle.loads((self.folder / f"{name}.pickle").read_bytes())

    def note(self, name: str) -> Any:
        """What was saved under the name, or None."""
        try:
            return self.load(name)
        except FileNotFoundError:
            return None

    def record_error(self, message: str) -> None:
        self.save(f"error-{os.urandom(4).hex()}", message)

    def errors(self) -> list[str]:
        return sorted({self.load(path.stem) for path in self.folder.glob("error-*.pickle")})

    @cached_property
    def request(self) -> Request:
        request: Request = self.load("request")
        return request

    @property
    def target(self) -> Target:
        return TARGETS[self.request.target]

    @property
    def output(self) -> Path:
        return Path(self.request.path)

    @property
    def run_folder(self) -> Path:
        return self.folder.parent.parent

    @property
    def staging(self) -> Path:
        """Unfinished work, on the output's file system so that publishing is a rename."""
        return self.output.with_name(f".{self.output.name}.staging")

    @property
    def cache(self) -> Cache:
        return Cache(Path(self.request.settings.cache_dir))

    @property
    def parts(self) -> Cache:
        """Where parts go. Those that are not to be kept vanish with the staging folder."""
        return self.cache if self.request.settings.keep_parts else Cache(self.staging)


def beside(output: Path, suffix: str) -> Path:
    return output.with_name(output.name + suffix)


def lies_in(path: str | Path, output: Path) -> bool:
    return Path(os.path.realpath(path)).is_relative_to(os.path.realpath(output))
