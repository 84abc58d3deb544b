"""One target's build: what was asked, and where its files are."""

import fcntl
import os
import pickle
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from weightmill.settings import Settings
from weightmill.store.atomic import write_bytes
from weightmill.store.cache import Cache
from weightmill.store.digests import digest_of
from weightmill.targets import TARGETS, Target
from weightmill.workflow import orders
from weightmill.workflow_files import STATE


@dataclass(frozen=True)
class Request:
    target: str
    shown: str  # the output's path as the run spells it
    path: str  # and as an absolute path
    settings: Settings
    tools: dict[str, str]  # a digest each of the code, libraries and programs that shape it
    refusal: str | None = None  # why the settings cannot be built
    force: bool = False  # encode cached parts again
    uses_conda: bool = False

    def as_json(self) -> dict[str, Any]:
        return vars(self) | {"settings": vars(self.settings)}


@dataclass(frozen=True)
class Build:
    state: Path  # holds the request, and the recipes of each part

    @cached_property
    def request(self) -> Request:
        fields = orders.read(self.state / "request")
        given = fields["settings"].items()
        settings: Any = {
            name: tuple(value) if type(value) is list else value for name, value in given
        }
        return Request(**fields | {"settings": Settings(**settings)})

    @property
    def target(self) -> Target:
        return TARGETS[self.request.target]

    @property
    def output(self) -> Path:
        return Path(self.request.path)

    @property
    def steps(self) -> Path:
        return beside(self.output, ".steps")

    @property
    def cache(self) -> Cache:
        return Cache(Path(self.request.settings.cache_dir))

    @property
    def parts(self) -> Cache:
        """Where parts go. Those that are not to be kept wait on the output's disk."""
        return self.cache if self.request.settings.keep_parts else Cache(self.steps / "unkept")

    def save(self, name: str, value: object) -> None:
        write_bytes(self.state / f"{name}.pickle", pickle.dumps(value, pickle.HIGHEST_PROTOCOL))

    def load(self, name: str) -> Any:
        return pickle.loads((self.state / f"{name}.pickle").read_bytes())

    @contextmanager
    def locked(self, alone: bool) -> Iterator[None]:
        """A job may outlive a killed run. The next run's plan and link wait for it."""
        with open(self.state / "lock", "a+") as file:
            fcntl.flock(file, fcntl.LOCK_EX if alone else fcntl.LOCK_SH)
            yield


def state_of(folder: str, target: str) -> Path:
    """The same for all spellings of the folder, and free of all that Snakemake reads in a path."""
    path = os.path.realpath(folder)
    name = re.sub(r"[^A-Za-z0-9_]+", "-", os.path.basename(path))[:40]
    return STATE / f"{name}-{digest_of(path)[:10]}" / target


def beside(output: Path, suffix: str) -> Path:
    return output.with_name(output.name + suffix)


def lies_in(path: str | Path, folder: str | Path) -> bool:
    return Path(os.path.realpath(path)).is_relative_to(os.path.realpath(folder))
