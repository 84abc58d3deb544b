"""Putting a whole output together, beside the place where it will be published."""

import hashlib
import os
import shutil
from collections import Counter
from pathlib import Path

from weightmill.errors import WeightmillError, warn
from weightmill.progress import Progress
from weightmill.store.atomic import TEMPORARY_SUFFIX, remove, replacing
from weightmill.store.blueprint import Blueprint, Cached
from weightmill.store.checksums import SUMS, checksum_line
from weightmill.store.link import DamagedPart, Linker
from weightmill.store.parts import Entry, discard_part, find_part
from weightmill.store.signatures import check_unchanged
from weightmill.workflow.build import Build
from weightmill.workflow.encode import encode
from weightmill.workflow.receipts import WHOLE, read_receipt
from weightmill.workflow.staging import Linked, staged_files
from weightmill.workflow.tickets import Plan


def link_output(build: Build) -> None:
    plan: Plan = build.load("plan")
    old = read_receipt(build.request.receipt)
    if plan.is_published and old is not None:
        build.save("linked", Linked(None, old.files, old.batches, old.tools))
        return
    build.staging.mkdir(parents=True, exist_ok=True)
    for leftover in (*build.staging.glob(f"*{TEMPORARY_SUFFIX}"), *build.staging.glob("run-*")):
        remove(leftover)
    path = build.staging / f"run-{build.run_folder.name}"
    blueprint: Blueprint = build.load("blueprint")
    with replacing(path) as temporary:
        if build.target.is_folder:
            linked = Linked(path, *_link_folder(build, plan, blueprint, temporary))
        else:
            linked = Linked(path, {WHOLE: _link_file(build, plan, blueprint, temporary)})
        check_unchanged(plan.signatures)
    build.save("linked", linked)


def _link_file(build: Build, plan: Plan, blueprint: Blueprint, path: Path) -> str:
    def entry(number: int, again: bool = False) -> Entry:
        found = None if again else find_part(build.parts, plan.tickets[number].key)
        return found or encode(build, plan.tickets[number], build.load(f"work-{number}"), again)

    last_uses = {
        plan.tickets[segment.part].key: position
        for position, segment in enumerate(blueprint.segments)
        if isinstance(segment, Cached)
    }
    spent_at = {position: key for key, position in last_uses.items()}

    def used(position: int) -> None:
        if position in spent_at:
            discard_part(build.parts, spent_at[position])

    keeps_parts = build.request.settings.keep_parts
    repairs: Counter[int] = Counter()
    while True:
        entries = {number: entry(number) for number in range(len(plan.tickets))}
        progress = Progress(f"{build.request.shown}: linking", blueprint.nbytes)
        linker = Linker(entries, progress, has_spare_core=True)
        try:
            return linker.link(path, blueprint.segments, None if keeps_parts else used)
        except DamagedPart as damaged:
            label = plan.tickets[damaged.number].label
            repairs[damaged.number] += 1
            if repairs[damaged.number] > 1:
                raise WeightmillError(
                    f"The part with {label} was damaged twice in {build.parts.root}. Check that "
                    "disk, or set another cache_dir."
                ) from None
            warn(f"The cached part with {label} is damaged. Encoding it again.")
            entry(damaged.number, again=True)


def _link_folder(
    build: Build, plan: Plan, blueprint: Blueprint, folder: Path
) -> tuple[dict[str, str], dict[str, list[str]]]:
    files: dict[str, str] = {}
    batches = {}

    def place(name: str, sha256: str, content: Path | bytes) -> None:
        """A file that has not changed stays the same file."""
        files[name] = sha256
        content = build.output / name if plan.intact.get(name) == sha256 else content
        if "/" in name:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, bytes):
            (folder / name).write_bytes(content)
            return
        try:
            os.link(content, folder / name)
        except OSError:  # a file system without hard links
            shutil.copyfile(content, folder / name)

    folder.mkdir()
    for ticket in plan.tickets:
        key = ticket.files_key
        if key in plan.kept:
            made: dict[str, str] | None = {name: plan.intact[name] for name in plan.kept[key]}
        else:
            made = staged_files(build, key)
        if made is None:
            raise WeightmillError(
                f"The files of {ticket.label} changed in {build.staging} during the build. "
                "Run again."
            )
        batches[key] = list(made)
        for name, sha256 in made.items():
            place(name, sha256, build.staging / key / name)
    for name, data in blueprint.small_files.items():
        place(name, hashlib.sha256(data).hexdigest(), data)
    sums = b"".join(checksum_line(files[name], name) for name in sorted(files))
    place(SUMS, hashlib.sha256(sums).hexdigest(), sums)
    return files, batches
