"""One target's build: what was asked, and where its files are."""

import fcntl
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from weightmill.errors import WeightmillError
from weightmill.settings import Settings
from weightmill.store.atomic import replacing
from weightmill.store.cache import Cache
from weightmill.store.digests import digest_of
from weightmill.targets import TARGETS, Target
from weightmill.workflow_files import STATE


@dataclass(frozen=True)
class Request:
    target: str
    shown: str  # the output's path as the run spells it
    path: str  # and as an absolute path
    settings: Settings
    code: dict[str, str]  # a digest each of our code and of the libraries, by the words for them
    run: str = ""  # a name for the run that asks
    refusal: str | None = None  # why the settings cannot be built
    force: bool = False
    uses_conda: bool = False
    is_local: bool = True  # whether its jobs run on this machine
    verification: str | None = None  # a digest of all that would verify it, if the run does
    forces_verification: bool = False


@dataclass(frozen=True)
class Build:
    state: Path  # holds the request, and each step's work, as JSON

    @cached_property
    def request(self) -> Request:
        fields = self.load("request")
        settings: Any = {
            name: tuple(value) if type(value) is list else value
            for name, value in fields["settings"].items()
        }
        return Request(**fields | {"settings": Settings(**settings)})

    def ask(self, request: Request) -> "Build":
        """The build of this request. It is not saved until `save_request`."""
        build = Build(self.state)
        vars(build)["request"] = request
        return build

    def save_request(self) -> None:
        self.save("request", vars(self.request) | {"settings": vars(self.request.settings)})

    @property
    def target(self) -> Target:
        return TARGETS[self.request.target]

    @cached_property
    def output(self) -> Path:
        return Path(self.request.path)

    @property
    def inside(self) -> str:
        """What precedes a file's name, seen from the output's folder. A file is a folder of one."""
        return f"{self.output.name}/" if self.target.is_folder else ""

    @cached_property
    def steps(self) -> Path:
        return beside(self.output, ".steps")

    @property
    def cache(self) -> Cache:
        return Cache(Path(self.request.settings.cache_dir))

    @property
    def parts(self) -> Cache:
        """Where parts go. Those that are not to be kept wait on the output's disk."""
        return self.cache if self.request.settings.keep_parts else Cache(self.steps / "unkept")

    def save(self, name: str | int, value: object) -> None:
        self.state.mkdir(parents=True, exist_ok=True)
        # In a stream, since a list of the source's tensors may take tens of megabytes.
        with replacing(self.state / f"{name}.json") as temporary, temporary.open("w") as file:
            json.dump(value, file)

    def load(self, name: str | int) -> Any:
        try:
            return json.loads((self.state / f"{name}.json").read_bytes())
        except FileNotFoundError:
            raise WeightmillError(
                f"{self.state} was removed during the build. Run again."
            ) from None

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
