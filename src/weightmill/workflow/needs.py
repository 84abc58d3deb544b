"""What jobs ask of the machine or the cluster, from the sizes that the plan found."""

import json
import math
import os
import re
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from weightmill.store.signatures import signature
from weightmill.workflow.plan import Plan, Step, read_plan

# A job's own 300 MB, and the two Snakemake processes that start it on a node.
JOB_MEM_MB = 700
# llama-quantize holds the largest tensor as float32, and its output.
PROGRAM_MEM_MB = 4000
# Enough to run a model of about a billion weights beside its reference. verify_memory sets more.
VERIFY_MEM_MB = 12_000
# A crowded network file system. Local disks are twenty times as fast.
SLOWEST_BYTES_PER_SECOND = 50e6
SLOWEST_PROGRAM_BYTES_PER_SECOND = 5e6
START_MINUTES = 5
VERIFY_MINUTES = 30
# Each thread holds a few windows, and the interpreter's lock binds beyond this many.
MOST_THREADS = 16
CLUSTER_THREADS = 4
UNKNOWN = Step("", "", "", 0, "", 0, [], 0, 0.0)


def plan_in(steps: str) -> Plan | None:
    """Snakemake also asks before there is a plan, and then again afterwards."""
    return _read(steps, str(signature(f"{steps}/plan.json")))


@lru_cache(maxsize=256)
def _read(steps: str, version: str) -> Plan | None:
    with suppress(OSError, ValueError, KeyError, TypeError):
        return read_plan(steps)
    return None


def step_in(steps: str, key: str) -> Step:
    plan = plan_in(steps)
    return (
        next((step for step in plan.steps if step.key.startswith(key)), UNKNOWN)
        if plan
        else UNKNOWN
    )


def threads(step: Step, cores: int) -> int:
    """A step's share of the cores. On a large machine, eight wide jobs end closer together."""
    wanted = max(1, math.ceil(cores * step.share - 0.25), cores // 8)
    return 1 if step.is_folder else min(wanted, MOST_THREADS)


def findings(steps: str) -> dict[str, object]:
    """What `check_source` wrote."""
    with suppress(OSError, ValueError):
        return dict(json.loads(Path(steps, "check_source.json").read_bytes()))
    return {"bytes": 0, "hashing": []}


def minutes(nbytes: int, rate: float = SLOWEST_BYTES_PER_SECOND) -> int:
    return START_MINUTES + math.ceil(nbytes / rate / 60)


def megabytes(nbytes: int) -> int:
    return max(1, math.ceil(nbytes / 1e6))


def published_bytes(output: str) -> int:
    """Its provenance may take megabytes, of which the size is near the end."""
    with suppress(OSError), open(f"{output}.provenance.json", "rb") as file:
        file.seek(max(0, os.fstat(file.fileno()).st_size - 20_000))
        return max(map(int, re.findall(rb'^ "size": (\d+)', file.read(), re.MULTILINE)), default=0)
    return 0
