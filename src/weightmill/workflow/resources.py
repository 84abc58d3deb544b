"""What jobs ask of the machine or the cluster, from the sizes that the plan found."""

import json
import math
from contextlib import suppress
from pathlib import Path
from typing import Any

from weightmill.workflow.plan import Step, plan_in

# A job's own 300 MB, and the two Snakemake processes that start it on a node.
JOB_MEM_MB = 700
# Enough to run a model of about a billion weights beside its reference. verify_memory sets more.
VERIFY_MEM_MB = 12_000
# A crowded network file system. Local disks are twenty times as fast.
SLOWEST_BYTES_PER_SECOND = 50e6
SLOWEST_MEASURING_BYTES_PER_SECOND = 1e6
START_MINUTES = 5
VERIFY_MINUTES = 30
# Each thread holds a few windows, and the interpreter's lock binds beyond this many.
MOST_THREADS = 16
CLUSTER_THREADS = 4
UNKNOWN = Step("", "", "", 0, "", "part", 0, [], 0)


def step_in(steps: str, name: str) -> Step:
    """By the end of its name. Snakemake also asks before there is a plan, and then again."""
    plan, key = plan_in(steps), name.rpartition("-")[2]
    return (
        next((step for step in plan.steps if step.key.startswith(key)), UNKNOWN)
        if plan
        else UNKNOWN
    )


def threads(step: Step, cores: int) -> int:
    """A step's share of the cores. On a large machine, eight wide jobs end closer together."""
    return min(max(1, math.ceil(cores * step.share - 0.25), cores // 8), MOST_THREADS)


def findings(steps: str) -> dict[str, Any]:
    """What `check_source` wrote."""
    with suppress(OSError, ValueError):
        return dict(json.loads(Path(steps, "check_source.json").read_bytes()))
    return {"bytes": 0, "hashing": []}


def minutes(nbytes: int, rate: float = SLOWEST_BYTES_PER_SECOND) -> int:
    return START_MINUTES + math.ceil(nbytes / rate / 60)


def megabytes(nbytes: int) -> int:
    return max(1, math.ceil(nbytes / 1e6))
