"""The files in `<target>.steps`, and the jobs of the six conversion rules that make them."""

import os
import re
from collections import Counter
from collections.abc import Collection, Mapping
from functools import cache
from pathlib import Path

from weightmill.errors import WeightmillError, warn
from weightmill.progress import Progress
from weightmill.store.atomic import remove, replacing, write_bytes
from weightmill.store.blueprint import Cached, Segment, Work, length
from weightmill.store.cache import Cache
from weightmill.store.checksums import pack_checksums, parse_checksums
from weightmill.store.code import files_digest
from weightmill.store.link import DamagedPart, Linker, sha256_of
from weightmill.store.parts import Entry, discard_part, find_part, section_checksums, write_part
from weightmill.store.signatures import check_unchanged, signature
from weightmill.targets import ENCODING_RULES
from weightmill.workflow.build import Build, beside
from weightmill.workflow.plan import KEY_DIGITS, Plan, read_plan
from weightmill.workflow.receipt import intact_files
from weightmill.workflow.staleness import Seen, read_seen

STEP = re.compile(rf"[a-z0-9_]+-([0-9a-f]{{{KEY_DIGITS}}})(\.[a-z0-9.]+)?")
LEFTOVER = re.compile(r"\.[0-9a-f]{16}\.tmp|scratch-\w{8}")  # of a job that was killed


def make_step(build: Build, name: str, threads: int = 1) -> None:
    plan, path = read_plan(build.steps), build.steps / name
    step = plan.step(name)
    if name.endswith(".part"):
        point_at(path, encode(build, plan, step.number, build.parts, build.request.force, threads))
        return
    if build.request.force and not step.needs:
        for number in _parts(build.load(f"batch-{step.number}")):
            encode(build, plan, number, build.parts, True, threads)
    remove(path)
    with replacing(path) as temporary:
        files = join(build, plan, step.number, temporary, build.parts, threads)
    write_bytes(beside(path, ".sha256"), pack_checksums(_under(name, files)))


def list_steps(build: Build, rule: str) -> None:
    """`<rule>.sha256`. A part is held to its own checksums first, as the link would hold it."""
    plan = read_plan(build.steps)
    chosen = [step for step in plan.steps if step.rule == rule]
    if not chosen:
        rules = sorted({step.rule for step in plan.steps} & set(ENCODING_RULES))
        others = f"It is made by {' and '.join(rules)}." if rules else "llama.cpp makes it."
        raise WeightmillError(f"{build.request.shown} has no {rule} step. {others}")
    files, intact = {}, intact_files(build.output)
    for step in chosen:
        path = build.steps / step.name
        if step.name.endswith(".part"):
            entry = find_part(build.parts, step.key)
            if entry is None or section_checksums(entry.path, entry.sizes) != entry.checksums:
                point_at(path, encode(build, plan, step.number, build.parts, again=True))
            files[step.name] = sha256_of(path)
        else:
            if files_of(path, intact) is None:
                make_step(build, step.name)
            files |= _under(step.name, files_of(path, intact) or {})
    write_bytes(build.steps / f"{rule}.sha256", pack_checksums(files))


def encoding_stage(build: Build) -> str:
    return f"{build.request.shown}: encoding"


def seen_by(build: Build) -> Seen:
    if (seen := read_seen(build.state)) is None:
        raise WeightmillError(f"{build.state} was removed during the build. Run it again.")
    return seen


def encode(
    build: Build, plan: Plan, number: int, parts: Cache, again: bool = False, threads: int = 1
) -> Entry:
    """The part from `parts`, where it is put first if it is missing or is to be made `again`."""
    key = plan.part_keys[number]
    if not again and (entry := find_part(parts, key)):
        return entry
    with parts.alone_on(key):
        if not again and (entry := find_part(parts, key)):
            return entry
        work, signatures = build.load(f"part-{number}"), seen_by(build).signatures
        if not isinstance(work, Work):
            from weightmill.workflow.programs import derive

            return derive(build, plan, number, parts, threads)

        def confirm() -> None:
            check_unchanged(signatures)
            if files_digest(work.code_files) != work.code:
                raise WeightmillError("weightmill's own code changed during the build. Run again.")

        size, stage = sum(sum(each.sizes) for each in work.producers), encoding_stage(build)
        progress = Progress(f"{stage} {_label(plan, number)}", size, stage)
        try:
            return write_part(parts, key, work.producers, confirm, progress, threads)
        except (WeightmillError, OSError):
            # Half-written weights can look like any fault, and the change is the true cause.
            check_unchanged(signatures)
            raise


def join(
    build: Build, plan: Plan, batch: int, place: Path, parts: Cache, threads: int = 1
) -> dict[str, str]:
    """Write a batch's files under `place`, and return their SHA-256. Damaged parts are mended."""
    files: dict[str, list[Segment]] = build.load(f"batch-{batch}")
    uses = Counter(
        plan.part_keys[segment.part]
        for segments in files.values()
        for segment in segments
        if isinstance(segment, Cached)
    )

    @cache
    def entry(number: int) -> Entry:
        return encode(build, plan, number, parts, threads=threads)

    def sized(segment: Segment) -> Segment:
        """A derived part's size was a guess."""
        if isinstance(segment, Cached) and plan.part_keys[segment.part] in derived:
            return segment._replace(nbytes=entry(segment.part).sizes[0])
        return segment

    def link(name: str, linker: Linker, left: Counter[str]) -> str:
        segments = list(map(sized, files[name]))

        def used(position: int) -> None:
            if isinstance(segment := segments[position], Cached):
                left[key := plan.part_keys[segment.part]] -= 1
                if not left[key] and key not in shared:
                    discard_part(parts, key)

        (place / name).parent.mkdir(parents=True, exist_ok=True)
        return linker.link(place / name, segments, None if parts == build.cache else used)

    # A release's models share parts, which must outlast the first of them.
    needed = Counter(name for step in plan.steps for name in set(step.needs))
    shared = {step.key for step in plan.steps if needed[step.name] > 1}
    derived = {step.key for step in plan.steps if step.rule not in ENCODING_RULES}
    total = sum(length(segment) for segments in files.values() for segment in segments)
    mended: set[int] = set()
    while True:
        stage = f"{build.request.shown}: writing files" if build.target.is_folder else None
        progress = Progress(f"{build.request.shown}: linking", total, stage)
        linker, left = Linker(entry, progress), uses.copy()
        try:
            sums = {name: link(name, linker, left) for name in files}
        except DamagedPart as damaged:
            label = _label(plan, damaged.number)
            if damaged.number in mended:
                raise WeightmillError(
                    f"The part with {label} was damaged twice in {parts.root}. Check that disk, "
                    "or set another cache_dir."
                ) from None
            mended.add(damaged.number)
            warn(f"The cached part with {label} is damaged. Encoding it again.")
            encode(build, plan, damaged.number, parts, True, threads)
            entry.cache_clear()
        else:
            check_unchanged(seen_by(build).signatures)
            return sums


def point_at(path: Path, entry: Entry | None) -> None:
    """A part's step is a link into the cache, so that Snakemake never touches the cached file."""
    checksum = beside(path, ".xxh3")
    if entry is None:
        for each in (path, checksum):
            each.unlink(missing_ok=True)
        return
    # The length and the XXH3 of each section in turn.
    lines = (
        f"{size} {value:016x}\n" for size, value in zip(entry.sizes, entry.checksums, strict=True)
    )
    write_bytes(checksum, "".join(lines).encode())
    with replacing(path) as temporary:
        temporary.symlink_to(entry.path)


def files_of(folder: Path, intact: Mapping[str, str]) -> dict[str, str] | None:
    """The SHA-256 of each file of a step's folder, if all are as its job left them.

    Those that have become links into the published folder are known by its `intact` files.
    """
    sums = beside(folder, ".sha256")
    if not (witness := signature(sums)) or not folder.is_dir():
        return None
    files = {
        name.partition("/")[2]: sha for name, sha in parse_checksums(sums.read_bytes()).items()
    }
    for name, sha256 in files.items():
        if (now := signature(path := folder / name)) is None:
            return None
        is_known = intact.get(name) == sha256 if path.is_symlink() else now[3] <= witness[3]
        if not is_known and sha256_of(path) != sha256:
            return None
    return files or None


def prune(steps: Path, wanted: Collection[str]) -> None:
    """Remove the steps whose keys are not wanted, and all that was made from the last plan."""
    kept = {key[:KEY_DIGITS] for key in wanted}
    lists = {"linked", *(f"{rule}.sha256" for rule in ENCODING_RULES)}
    for folder in (steps, steps / "logs"):
        for name in os.listdir(folder) if folder.is_dir() else ():
            found = STEP.fullmatch(name)
            if (found and found[1] not in kept) or name in lists or LEFTOVER.fullmatch(name):
                remove(folder / name)
    unkept = steps / "unkept" / "parts"
    for name in os.listdir(unkept) if unkept.is_dir() else ():
        if name[:KEY_DIGITS] not in kept:
            remove(unkept / name)


def unfinished(steps: Path) -> list[Path]:
    """What takes room among the steps. Those of a published output are only links."""
    return [
        path
        for path in (steps.iterdir() if steps.is_dir() else ())
        if path.name in ("linked", "unkept")
        or LEFTOVER.fullmatch(path.name)
        or (STEP.fullmatch(path.name) and path.is_dir() and _holds_a_file(path))
    ]


def _holds_a_file(folder: Path) -> bool:
    files = (path for path in folder.rglob("*") if not path.name.startswith("."))
    return any(path.is_file() and not path.is_symlink() for path in files)


def _parts(files: Mapping[str, list[Segment]]) -> set[int]:
    return {each.part for file in files.values() for each in file if isinstance(each, Cached)}


def _under(folder: str, files: Mapping[str, str]) -> dict[str, str]:
    return {f"{folder}/{name}": sha256 for name, sha256 in files.items()}


def _label(plan: Plan, part: int) -> str:
    """A part that has no step of its own has the number of its batch."""
    labels = [step.label for step in plan.steps if step.key == plan.part_keys[part]]
    labels += [step.label for step in plan.steps if step.number == part and step.is_folder]
    return labels[0] if labels else "weights"
