"""The stored form of a verification: `<target>.verify.json`."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from weightmill.errors import WeightmillError
from weightmill.sources.checkpoints.files import read_json
from weightmill.verification.checks import Check

VERSION = 2
LONGEST_TEXT = 2000
FOLDERS = re.compile(r"(?<![\w<.:/])/(?:[^\s/]+/)+")


def document(
    target: str,
    dtype: str | None,
    sha256: str | None,
    checks: Sequence[Check],
    accepted: Mapping[str, str],
    libraries: Mapping[str, str | None],
    places: Mapping[str, str],
) -> dict[str, Any]:
    """`places` gives a name for each path that a message may hold."""
    failed = [f"{check.name}: {check.reason}" for check in checks if check.status == "failed"]
    failure = f"{target} failed verification.\n  " + "\n  ".join(failed) if failed else None
    complete = all(check.status != "not run" for check in checks)
    content = {
        "version": VERSION,
        "status": _status(not failed, complete),
        "target": target,
        "dtype": dtype,
        "sha256": sha256,
        "passed": not failed,
        "complete": complete,
        "failure": failure,
        "accepted": accepted,
        "checks": [asdict(check) for check in checks],
        "libraries": libraries,
    }
    longest_first = dict(sorted(places.items(), key=lambda place: -len(place[0])))
    stored: dict[str, Any] = _portable(content, longest_first)
    return stored


def read_document(path: Path) -> dict[str, Any]:
    """A document of any version, in the form of the newest."""
    content = read_json(path)
    if content.get("version") == 1 and content.keys() >= {"passed", "complete"}:
        status = _status(content["passed"], content["complete"])
        return {**content, "version": VERSION, "status": status, "accepted": {}}
    if content.get("version") != VERSION:
        raise WeightmillError(
            f"{path} is no verification of version 1 to {VERSION}, which this release reads. "
            "Build it again."
        )
    return content


def outcome(content: Mapping[str, Any], *, brief: bool = False) -> str:
    """The verdict in a line. It holds the word "passed" only if every check ran and passed."""
    status = content["status"]
    wanted = "not run" if status == "incomplete" else status
    names = ", ".join(check["name"] for check in content["checks"] if check["status"] == wanted)
    if status == "incomplete":
        line = f"incomplete (not run: {names})"
    else:
        line = status if brief else f"{status}: {names}"
    return f"{line}; accepted: {', '.join(content['accepted'])}" if content["accepted"] else line


def _status(passed: bool, complete: bool) -> str:
    if not passed:
        return "failed"
    return "passed" if complete else "incomplete"


def _portable(value: Any, places: Mapping[str, str]) -> Any:
    """Strict JSON that names nothing on this machine."""
    if isinstance(value, Mapping):
        return {key: _portable(item, places) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_portable(item, places) for item in value]
    if isinstance(value, float):
        return float(f"{value:.5g}") if math.isfinite(value) else None
    if isinstance(value, str):
        for path, name in places.items():
            value = value.replace(path, name)
        return FOLDERS.sub("", value)[:LONGEST_TEXT]
    return value
