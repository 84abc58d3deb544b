"""What jobs ask of a cluster, from the sizes that the checkpoints found."""

import json
import math
import re
from pathlib import Path
from typing import Any

# A job's own 300 MB, and the two Snakemake processes that start it on a node.
JOB_MEM_MB = 700
# llama-quantize holds the largest tensor as float32, and its output.
QUANTIZE_MEM_MB = 4000
# Enough to run a model of about a billion weights beside its reference. verify_memory sets more.
VERIFY_MEM_MB = 12_000
# A crowded network file system. Local disks are twenty times as fast.
SLOWEST_BYTES_PER_SECOND = 50e6
SLOWEST_QUANTIZE_BYTES_PER_SECOND = 5e6
START_MINUTES = 5
VERIFY_MINUTES = 30


def findings(marker: str | Path) -> dict[str, Any]:
    """What a checkpoint wrote. Snakemake also asks before that, and then again afterwards."""
    try:
        found: dict[str, Any] = json.loads(Path(marker).read_bytes())
    except (FileNotFoundError, ValueError):
        return {"hashing": [], "jobs": [], "bytes": 0, "source_bytes": 0}
    return found


def minutes(nbytes: int, rate: float = SLOWEST_BYTES_PER_SECOND) -> int:
    return START_MINUTES + math.ceil(nbytes / rate / 60)


def megabytes(nbytes: int) -> int:
    return max(1, math.ceil(nbytes / 1e6))


def published_bytes(provenance: str) -> int:
    """An output's size. Its provenance may take megabytes, of which the size is near the end."""
    try:
        found = re.findall(rb'^ "size": (\d+)', Path(provenance).read_bytes()[-1000:], re.MULTILINE)
    except OSError:
        return 0
    return int(found[0]) if found else 0
