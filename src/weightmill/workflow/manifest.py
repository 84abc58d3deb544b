"""The manifest of a target: what it was made from, what was published, and why it is stale."""

import json
import os
import shutil
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from blake3 import blake3

from weightmill.store.atomic import write_bytes
from weightmill.store.blobs import Seal, intact
from weightmill.store.code import code_digest
from weightmill.store.digests import digest_of
from weightmill.store.libraries import version
from weightmill.store.signatures import changed_during_build, signature
from weightmill.targets import REVISIONS
from weightmill.workflow.build import Build
from weightmill.workflow_files import WORKFLOW

NAME = "manifest.json"
LARGEST_HEADER_BYTES = 100 << 20
LIBRARIES = ("gguf", "ml_dtypes", "numpy", "sentencepiece", "tokenizers")
# What shapes no verdict, and what shapes no output either.
NOT_IN_VERDICTS = ("bundled", "cli", "comparison", "report", "api.py")
NOT_IN_OUTPUTS = (*NOT_IN_VERDICTS, "verification")
DAMAGED = "the output was changed or damaged"

Record = TypeVar("Record")


@dataclass(frozen=True)
class Manifest:
    key: str  # of the output's bytes and its provenance
    settings: dict[str, Any]
    code: dict[str, str]
    programs: dict[str, str]  # the `program_state` of each that the layout would run
    inputs: dict[str, tuple[str, str]]  # the role and the `state` of each local file and folder
    is_provisional: bool  # the hub could not be asked for its list of files
    run: str  # that planned it
    # The link fills in the rest.
    sha256: str = ""  # of the file, or of a folder's SHA256SUMS
    files: dict[str, Seal] = field(default_factory=dict)  # by name from the output's folder
    batches: dict[str, list[str]] = field(default_factory=dict)  # their files, by key
    summary: str = ""
    closing: list[str] = field(default_factory=list)


def write_typed(path: Path, value: object) -> None:
    write_bytes(path, json.dumps(msgspec.to_builtins(value), indent=1).encode() + b"\n")


def read_typed(path: Path, kind: type[Record]) -> Record | None:
    """None if it is missing, damaged, or another release's."""
    try:
        return msgspec.convert(json.loads(path.read_bytes()), kind)
    except (OSError, ValueError, msgspec.ValidationError):
        return None


def read_manifest(build: Build) -> Manifest | None:
    return read_typed(build.steps / NAME, Manifest) or read_typed(build.state / NAME, Manifest)


def write_manifest(build: Build, manifest: Manifest) -> None:
    """In two places, since users delete both `<target>.steps` and `.snakemake`."""
    write_typed(build.state / NAME, manifest)
    with suppress(OSError):
        write_typed(build.steps / NAME, manifest)


def why_stale(manifest: Manifest | None, build: Build, absent: Collection[str] = ()) -> list[str]:
    """The reasons to build, as the run prints them. It changes nothing, and reads no weights.

    Whether the `absent` inputs, which a rule once made, must be made again is for Snakemake to say.
    """
    request = build.request
    if request.refusal:
        return ["its settings are refused"]
    reasons = ["forced"] if request.force else []
    if manifest is None:
        return [
            *reasons,
            "no record of an earlier build" if build.output.exists() else "first build",
        ]
    if manifest.is_provisional:
        reasons.append("the hub could not be reached last time")
    settings = settings_of(build)
    for name, value in settings.items():
        if (was := manifest.settings.get(name)) != value:
            reasons.append(f"{name} {_shown(was)} → {_shown(value)}")
    for role in dict.fromkeys(changed_inputs(manifest, build).values()):
        if manifest.settings.get(role) == settings.get(role) and role not in absent:
            reasons.append(f"the {role} changed")
    reasons += [
        f"{name} changed" for name, now in request.code.items() if manifest.code[name] != now
    ]
    if any(program_state(name) != was for name, was in manifest.programs.items()):
        reasons.append("llama.cpp changed")
    folder, files = build.output.parent, manifest.files.items()
    if not reasons and any(signature(folder / name) != was.signature for name, was in files):
        return [DAMAGED if build.output.exists() else "the output was removed"]
    return reasons


def rehashed(manifest: Manifest, build: Build) -> Manifest:
    """With the present signatures of the files that still have their checksums."""
    return replace(manifest, files=manifest.files | intact(build.output.parent, manifest.files))


def settings_of(build: Build) -> dict[str, Any]:
    target = build.target
    revisions = [REVISIONS[name] for name in target.inputs]
    # The cache pins the hub's revisions, and the steps are links into it.
    others = ("accept", "cache_dir", "keep_parts")
    names = (*target.settings, *target.inputs, *target.files, *revisions, *others)
    settings = {name: getattr(build.request.settings, name) for name in names}
    return dict(json.loads(json.dumps(settings)))


def code_of_outputs(uses_conda: bool) -> dict[str, str]:
    return {
        "weightmill's code": code_digest(("",), NOT_IN_OUTPUTS),
        "a library": digest_of([version(name) for name in LIBRARIES], environments(uses_conda)),
    }


def environments(uses_conda: bool) -> list[bytes]:
    files = sorted((WORKFLOW / "envs").iterdir()) if uses_conda else []
    return [path.read_bytes() for path in files]


def program_state(name: str) -> str:
    """Its size and mtime, which are the same on each node of a cluster."""
    known = signature(path) if (path := shutil.which(name)) else None
    return str(known and known[1:3])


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


def changed_inputs(manifest: Manifest, build: Build) -> dict[str, str]:
    """The role of each input that has changed, by its path."""
    headers_only, inputs = not build.target.has_weights, manifest.inputs.items()
    return {path: role for path, (role, was) in inputs if state(path, headers_only) != was}


def check_inputs(manifest: Manifest, build: Build) -> None:
    for path in changed_inputs(manifest, build):
        if not os.path.isdir(path):
            raise changed_during_build(path)


def _shown(value: Any) -> str:
    if isinstance(value, list):
        return ",".join(map(str, value)) or "none"
    if isinstance(value, str) and value.startswith(f"{os.getcwd()}/"):
        return os.path.relpath(value)
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)
