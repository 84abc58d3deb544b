"""The files in `<target>.steps`. Those of a published target are only links."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from weightmill.store.atomic import point, remove, write_bytes
from weightmill.store.blobs import PART, Blob, Seal, record_blob
from weightmill.store.checksums import pack_checksums, parse_checksums
from weightmill.store.collect import size_of
from weightmill.targets import ENCODING_RULES
from weightmill.workflow.build import Build, beside
from weightmill.workflow.plan import KEY_DIGITS, Step

STEP = re.compile(rf"[a-z0-9_-]+-([0-9a-f]{{{KEY_DIGITS}}})(\.[a-z0-9.]+)?")
LEFTOVER = re.compile(r"\.[0-9a-f]{16}\.tmp|scratch-\w{8}")  # of a job that was killed
OF_ONE_PLAN = ("linked", "replan.json", "stream_source.json", "receipt.json")
UNFINISHED = ("linked", "unkept", "shards")


def point_at(path: Path, blob: Blob | None) -> None:
    """A step in the cache is a link, so that Snakemake never touches the cached file."""
    if blob is None:
        for ending in ("", ".xxh3", ".sha256"):
            remove(beside(path, ending))
        return
    if part := blob.files.get(PART):
        sections = zip(part.sizes or (), part.checksums or (), strict=True)
        lines = (f"{size} {checksum:016x}\n" for size, checksum in sections)
        write_bytes(beside(path, ".xxh3"), "".join(lines).encode())
    else:
        write_checksums(path, blob.files)
    point(path, blob.path)


def point_at_output(build: Build, step: Step, published: Mapping[str, Seal]) -> Blob:
    """Make a batch's step of links to its published files."""
    folder = build.steps / step.name
    remove(folder)
    files = {name.removeprefix(build.inside): seal for name, seal in published.items()}
    for name in files:
        (link := folder / name).parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(os.path.relpath(build.output.parent / (build.inside + name), link.parent))
    write_checksums(folder, files)
    return record_blob(folder, files)


def write_checksums(folder: Path, files: Mapping[str, Seal]) -> None:
    listed = {f"{folder.name}/{name}": seal.sha256 for name, seal in files.items()}
    write_bytes(beside(folder, ".sha256"), pack_checksums(listed))


def prune(build: Build, wanted: Iterable[Step]) -> None:
    """Remove the steps that are not wanted, and all else that was made from the last plan."""
    steps = list(wanted)
    keys = {step.key[:KEY_DIGITS] for step in steps}
    names = {step.name.partition(".")[0].partition("-")[2] for step in steps}
    for folder in (build.steps, build.steps / "logs"):
        for name in os.listdir(folder) if folder.is_dir() else ():
            is_other = (
                STEP.fullmatch(name) and name.partition(".")[0].partition("-")[2] not in names
            )
            if is_other or name in OF_ONE_PLAN or LEFTOVER.fullmatch(name):
                remove(folder / name)
    for rule in ENCODING_RULES:
        if (sums := build.steps / f"{rule}.sha256").exists():
            listed = {name.partition("/")[0] for name in parse_checksums(sums.read_bytes())}
            if listed != {step.name for step in steps if step.rule == rule}:
                remove(sums)
    unkept = build.steps / "unkept" / "parts"
    for name in os.listdir(unkept) if unkept.is_dir() else ():
        if name.lstrip(".")[:KEY_DIGITS] not in keys:
            remove(unkept / name)


def unfinished(steps: Path) -> list[Path]:
    """What takes room among the steps."""
    return [
        path
        for path in (steps.iterdir() if steps.is_dir() else ())
        if path.name in UNFINISHED
        or LEFTOVER.fullmatch(path.name)
        or (STEP.fullmatch(path.name) and path.is_dir() and size_of(path))
    ]
