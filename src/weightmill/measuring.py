"""How a format asks for what headers cannot tell: a matrix, statistics, costs or quality."""

import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal

from weightmill.progress import Progress
from weightmill.settings import Settings

Rule = Literal["compute_imatrix", "calibrate", "measure_reference", "measure_quality"]


@dataclass(frozen=True)
class Needs:
    """Programs and libraries are looked for before any work. The sizes are for clusters."""

    programs: tuple[str, ...] = ()  # of llama.cpp. Their digests are in the key
    libraries: tuple[str, ...] = ()  # that an extra installs, such as torch
    code: tuple[str, ...] = ()  # files or folders of the package, beside the step's own module
    memory: int = 0  # bytes, beyond a job's usual 300 MB
    disk: int = 0  # bytes of its results, roughly
    gpus: int = 0


@dataclass(frozen=True)
class Job:
    """What a step is given to run."""

    folder: Path  # for its results. What a killed job left here is still there
    scratch: Path  # the same, but removed once the step has succeeded
    threads: int
    settings: Settings  # in no key: what shapes a result must also be a field of the step
    output: str  # the target's path, as the user spells it
    path: Callable[[Any], Path]  # the folder of a `Batch` or a `Measurement` among its fields
    progress: Callable[[int], Progress]  # a bar for so many bytes


@dataclass(frozen=True, eq=False)
class Measurement:
    """A step that makes a folder of files, which is cached under the step's key.

    A subclass is a frozen dataclass. Its fields, its module and its `needs` make the key. A field
    is a plain value, a tensor, a `Batch`, a `Measurement`, or a tuple, list, dict or dataclass of
    those. A batch that is part of the output is keyed by its tensors, and not by its header.
    """

    rule: ClassVar[Rule]
    label: str  # a few words for messages and for the step's file name. In no key

    @property
    def needs(self) -> Needs:
        return Needs()

    def run(self, job: Job) -> None:
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class Documents:
    """A folder's last small files. The measurements among a subclass's fields are made first."""

    def write(self, job: Job) -> Mapping[str, bytes]:
        """`job.folder` holds the output's other files. A refusal leaves the old output in place."""
        raise NotImplementedError

    def closing(self, job: Job) -> Sequence[str]:
        """Lines that end each run which publishes the folder, or finds it up to date."""
        return ()


class Unmeasured(Exception):
    """The layout is asked for again once these steps have run."""

    def __init__(self, steps: Sequence[Measurement]) -> None:
        self.steps = steps


@dataclass(frozen=True)
class Planner:
    find: Callable[[Sequence[Measurement]], list[Path]]
    uses_conda: bool = False
    is_local: bool = True
    programs: set[str] = field(default_factory=set)  # all that the layout asked about


_PLANNER: ContextVar[Planner | None] = ContextVar("planner", default=None)


@contextmanager
def planning(planner: Planner | None) -> Iterator[None]:
    token = _PLANNER.set(planner)
    try:
        yield
    finally:
        _PLANNER.reset(token)


def measured(*steps: Measurement) -> list[Path]:
    """The folder of each step's results. Steps that are asked for together run side by side."""
    if (planner := _PLANNER.get()) is None:
        raise Unmeasured(steps)
    return planner.find(steps)


def runs_here() -> bool:
    """Whether measurements run on this machine with this PATH, so that it can be asked for them."""
    planner = _PLANNER.get()
    return planner is None or (planner.is_local and not planner.uses_conda)


def can_run(program: str) -> bool:
    """For a step that the output can do without. It is rebuilt when the answer changes."""
    if planner := _PLANNER.get():
        planner.programs.add(program)
    return bool(planner and planner.uses_conda) or shutil.which(program) is not None
