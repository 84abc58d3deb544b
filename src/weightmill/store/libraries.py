"""The versions of installed libraries, for keys."""

import os
from functools import cache
from importlib.util import find_spec
from pathlib import Path


@cache
def version(package: str) -> str | None:
    # importlib.metadata takes longer to import and search than a run with nothing to do can spare.
    spec = find_spec(package)
    if spec is None or spec.origin is None:
        return None
    for entry in sorted(os.listdir(Path(spec.origin).parent.parent)):
        if entry.startswith(f"{package}-") and entry.endswith(".dist-info"):
            return entry.removeprefix(f"{package}-").removesuffix(".dist-info")
    return "unknown"
