"""`<target>.steps/plan.json`: what a target is made of, and what of that is still to be made."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path

from weightmill.errors import WeightmillError
from weightmill.measuring import Needs
from weightmill.store.segments import Kind
from weightmill.store.signatures import Signature, signature
from weightmill.workflow.build import Build
from weightmill.workflow.manifest import Manifest, read_typed

KEY_DIGITS = 16  # of a key, in the name of its step's file
LARGEST_RESULT_ALWAYS_KEPT = 64 << 20


@dataclass(frozen=True)
class Step:
    rule: str  # empty if the job that needs it makes it
    path: str  # of the file or folder that it makes, as a target
    key: str
    bytes: int
    label: str
    kind: Kind
    number: int  # of its work, in the state folder
    needs: list[str]  # the keys of the steps that are made before it
    read: int  # bytes of the source
    share: float = 0.0  # of the work that was left to do
    demands: Needs = field(default_factory=Needs)

    @property
    def name(self) -> str:
        return os.path.basename(self.path)

    @property
    def maker(self) -> str:
        """The rule that is run for it, which only joins files whose parts are in the cache."""
        return self.name.partition("-")[0]


@dataclass(frozen=True)
class Shard:
    """A file of a hub source that is on disk only while it is read."""

    repo: str
    commit: str
    name: str
    identity: str  # a digest of its hash on the hub
    size: int
    extents: list[tuple[int, int]]  # the offset and the length of each tensor that is read


@dataclass(frozen=True)
class Plan:
    target: str
    bytes: int
    steps: list[Step]
    inner: list[Step]  # those that have no job of their own
    keys: list[str]  # by number
    batches: list[str]  # the keys of the output's files
    wanted: list[str]  # those that the link reads, or the second plan if `is_measuring`
    pending: list[str]  # those that were not made, each after all that it needs
    is_measuring: bool
    reuse: str  # in words
    shards: dict[str, Shard]  # by the path that the recipes know
    signatures: dict[str, Signature]  # of all other files whose tensors are read
    manifest: Manifest
    plan_version: int = 2

    @cached_property
    def by_key(self) -> dict[str, Step]:
        return {step.key: step for step in (*self.inner, *self.steps)}

    def numbered(self, number: int) -> Step:
        return self.by_key[self.keys[number]]

    def named(self, name: str) -> Step:
        for step in self.steps:
            if step.name == name:
                return step
        raise WeightmillError(f"{name} is not a step of this build. plan.json lists the steps.")

    def inputs(self, keys: Iterable[str]) -> list[Step]:
        """These steps, or for one that has no job of its own, those that it needs."""
        steps = [self.by_key[key] for key in keys]
        return [
            each for step in steps for each in ([step] if step.rule else self.inputs(step.needs))
        ]


def plan_in(steps: str | Path) -> Plan | None:
    path = Path(steps, "plan.json")
    return _read(path, str(signature(path)))


@lru_cache(maxsize=1024)  # The rules ask many times for each step.
def _read(path: Path, version: str) -> Plan | None:
    return read_typed(path, Plan)


def read_plan(build: Build) -> Plan:
    if (plan := read_typed(build.steps / "plan.json", Plan)) is None:
        raise WeightmillError(f"{build.steps} changed during the build. Run again.")
    return plan


def blob_of(build: Build, key: str, kind: Kind, nbytes: int) -> Path:
    """The place of a part, or of a measurement's results, in their cache."""
    is_small = kind == "results" and nbytes <= LARGEST_RESULT_ALWAYS_KEPT
    return (build.cache if is_small else build.parts).blob(key)
