"""`<target>.steps/plan.json`: what a target is made of."""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path

from weightmill.errors import WeightmillError

VERSION = 1
KEY_DIGITS = 16  # of a key, in the name of its step's file


@dataclass(frozen=True)
class Step:
    rule: str
    path: str  # of the file or folder that it makes, as a target
    key: str
    bytes: int
    label: str
    number: int  # of its part, or of its batch of files
    needs: list[str]  # the names of the steps that it reads
    read: int  # bytes of the source
    share: float = 0.0  # of the work that was left to do

    @property
    def name(self) -> str:
        return os.path.basename(self.path)

    @property
    def is_folder(self) -> bool:
        return "." not in self.name


@dataclass(frozen=True)
class Plan:
    target: str
    key: str  # of the output's bytes and its provenance
    bytes: int
    steps: list[Step]
    linked: list[str]  # the names of the steps that the link reads
    part_keys: list[str]  # by number
    batch_keys: list[str]
    to_encode: list[str]  # the names of the steps whose parts were not in the cache

    def step(self, name: str) -> Step:
        for step in self.steps:
            if step.name == name:
                return step
        raise WeightmillError(f"{name} is not a step of this build. plan.json lists the steps.")

    def pack(self) -> str:
        return json.dumps({"plan_version": VERSION, **asdict(self)}, indent=1) + "\n"


def read_plan(steps: str | Path) -> Plan:
    fields = json.loads(Path(steps, "plan.json").read_bytes())
    del fields["plan_version"]
    return Plan(**fields | {"steps": [Step(**step) for step in fields["steps"]]})
