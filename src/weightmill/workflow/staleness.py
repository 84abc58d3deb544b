"""Why a target must be planned again. Timestamps alone miss an edit that keeps its mtime."""

import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from blake3 import blake3

from weightmill.store.atomic import read_record
from weightmill.store.digests import digest_of
from weightmill.store.signatures import Signature, signature
from weightmill.targets import REVISIONS, TARGETS
from weightmill.workflow.build import Request, beside
from weightmill.workflow.receipt import changed_files, read_receipt, receipt_of

LARGEST_HEADER_BYTES = 100 << 20
NAME = "seen.json"


@dataclass(frozen=True)
class Seen:
    """All that a plan was made from."""

    settings: dict[str, Any]
    tools: dict[str, str]
    watched: dict[str, list[str]]  # the role and the `state` of each local file and folder
    signatures: dict[str, Signature]  # of every file whose tensors are read, from the hub too
    output: str  # its `output_state`, which decided what could be kept
    key: str  # the plan's
    plan: str  # and the digest of its file
    is_provisional: bool  # the hub could not be asked for its list of files


def read_seen(state: Path) -> Seen | None:
    try:
        return Seen(**read_record(state / NAME))
    except TypeError:  # missing, damaged, or another release's
        return None


def settings_of(request: Request) -> dict[str, Any]:
    target = TARGETS[request.target]
    revisions = [REVISIONS[name] for name in target.inputs]
    # The cache pins the hub's revisions, and the steps are links into it.
    names = (*target.settings, *target.inputs, *target.files, *revisions, "cache_dir", "keep_parts")
    settings = {name: getattr(request.settings, name) for name in names}
    return dict(json.loads(json.dumps(settings)))


def state(path: str, headers_only: bool) -> str:
    """A value that changes when the file or folder does."""
    try:
        if os.path.isdir(path):
            names = sorted(name for name in os.listdir(path) if not name.startswith("."))
            return blake3(ascii(names).encode()).hexdigest()
        if headers_only and path.endswith(".safetensors"):
            with open(path, "rb") as file:
                size = min(int.from_bytes(file.read(8), "little"), LARGEST_HEADER_BYTES)
                return f"{os.path.getsize(path)} {blake3(file.read(size)).hexdigest()}"
    except OSError:
        return "unreadable"
    return str(signature(path))


def changed_inputs(seen: Seen, target: str) -> dict[str, str]:
    """The role of each watched path that has changed."""
    headers_only = not TARGETS[target].has_weights
    watched = seen.watched.items()
    return {path: role for path, (role, was) in watched if state(path, headers_only) != was}


def output_state(output: Path) -> str:
    receipt = read_receipt(receipt_of(output))
    names = receipt.names if receipt else []
    return digest_of([signature(output.parent / name) for name in names])


def is_published(seen: Seen | None, output: Path) -> bool:
    receipt = read_receipt(receipt_of(output))
    return bool(seen and receipt and receipt.key == seen.key and not changed_files(receipt, output))


def reasons(request: Request, seen: Seen | None, published: bool) -> Iterator[str]:
    output = Path(request.path)
    if request.force:
        yield "forced"
    if seen is None:
        yield "no record of an earlier build" if output.exists() else "first build"
        return
    if seen.is_provisional:
        yield "the hub could not be reached last time"
    settings = settings_of(request)
    for name, value in settings.items():
        if (was := seen.settings.get(name)) != value:
            yield f"{name} {_shown(was)} → {_shown(value)}"
    for role in dict.fromkeys(changed_inputs(seen, request.target).values()):
        if seen.settings.get(role) == settings.get(role):
            yield f"the {role} changed"
    yield from (
        f"{name} changed" for name, now in request.tools.items() if seen.tools.get(name) != now
    )
    if _digest(beside(output, ".steps") / "plan.json") != seen.plan:
        yield "the last run did not finish"
    elif not published and output_state(output) != seen.output:
        yield f"the output was {'changed or damaged' if output.exists() else 'removed'}"
    elif not published and any(
        path not in seen.watched and signature(path) != was for path, was in seen.signatures.items()
    ):
        yield "the downloaded files changed"


def _digest(path: Path) -> str | None:
    try:
        return blake3(path.read_bytes()).hexdigest()
    except OSError:
        return None


def _shown(value: Any) -> str:
    if isinstance(value, list):
        return ",".join(map(str, value))
    if isinstance(value, str) and value.startswith(f"{os.getcwd()}/"):
        return os.path.relpath(value)
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)
