"""Making a part, and joining a batch's files from parts."""

from collections import Counter
from collections.abc import Mapping
from functools import cache
from pathlib import Path

from weightmill.errors import WeightmillError, warn
from weightmill.progress import Progress
from weightmill.store.atomic import remove, replacing
from weightmill.store.blobs import (
    Blob,
    Seal,
    discard_blob,
    find_blob,
    record_blob,
    seal,
    write_part,
)
from weightmill.store.cache import Cache
from weightmill.store.code import code_digest
from weightmill.store.link import DamagedPart, Linker
from weightmill.store.segments import Cached, Span, length, unpack_segment
from weightmill.store.signatures import check_unchanged
from weightmill.workflow.build import Build
from weightmill.workflow.plan import Plan, Step
from weightmill.workflow.shards import on_disk, shards_of
from weightmill.workflow.step_files import write_checksums


def encode(
    build: Build,
    plan: Plan,
    step: Step,
    parts: Cache,
    threads: int,
    places: Mapping[str, str] | None = None,
) -> Blob:
    """The part from `parts`, where it is put if need be. `places` has the streamed shards."""
    path = parts.blob(step.key)
    if blob := find_blob(path):
        return blob
    with parts.alone_on(step.key):
        if blob := find_blob(path):
            return blob
        from weightmill.store.spelling import revive  # and NumPy

        work = build.load(step.number)

        def confirm() -> None:
            check_unchanged(plan.signatures)
            if code_digest(tuple(work["code"][0])) != work["code"][1]:
                raise WeightmillError("weightmill's own code changed during the build. Run again.")

        stage = f"{build.request.shown}: encoding"
        progress = Progress(f"{stage} {step.label}", step.bytes, stage)
        parts.folder("parts")
        with on_disk(build, plan, shards_of(plan, work), places) as found:
            producers = [
                revive(
                    text, names, [Span(found.get(span[0], span[0]), *span[1:]) for span in spans]
                )
                for text, names, spans in work["recipes"]
            ]
            try:
                return write_part(path, producers, confirm, progress, threads)
            except (WeightmillError, OSError):
                # Half-written weights can look like any fault, and the change is the true cause.
                check_unchanged(plan.signatures)
                raise


def assemble(build: Build, plan: Plan, step: Step, threads: int) -> Blob:
    """A batch of the output, in its folder among the steps."""
    path = build.steps / step.name
    if blob := find_blob(path):
        return blob
    remove(path)
    with replacing(path) as temporary:
        files = join(build, plan, step, temporary, build.parts, threads)
    write_checksums(path, files)
    return record_blob(path, files)


def join(
    build: Build, plan: Plan, step: Step, place: Path, parts: Cache, threads: int
) -> dict[str, Seal]:
    """Write a batch's files under `place`. A part that is missing or damaged is encoded."""
    files = {
        name: list(map(unpack_segment, file)) for name, file in build.load(step.number).items()
    }
    segments = [segment for file in files.values() for segment in file]
    uses = Counter(plan.keys[each.part] for each in segments if isinstance(each, Cached))
    # A release's models share parts, which must outlast the first of them.
    others = (each for each in plan.steps if each.key != step.key)
    shared = {key for each in others for key in each.needs} if parts == build.parts else set()

    @cache
    def part(number: int) -> Blob:
        return encode(build, plan, plan.numbered(number), parts, threads)

    def link(name: str, linker: Linker, left: Counter[str]) -> Seal:
        def used(position: int) -> None:
            if isinstance(segment := files[name][position], Cached):
                left[key := plan.keys[segment.part]] -= 1
                if not left[key] and key not in shared:
                    discard_blob(parts.blob(key))

        (path := place / name).parent.mkdir(parents=True, exist_ok=True)
        return seal(path, linker.link(path, files[name], None if parts == build.cache else used))

    mended: set[int] = set()
    while True:
        stage = f"{build.request.shown}: writing files" if build.target.is_folder else None
        progress = Progress(f"{build.request.shown}: linking", sum(map(length, segments)), stage)
        linker, left = Linker(part, progress), uses.copy()
        try:
            seals = {name: link(name, linker, left) for name in files}
        except DamagedPart as fault:
            damaged = plan.numbered(fault.number)
            if fault.number in mended:
                raise WeightmillError(
                    f"The part with {damaged.label} was damaged twice in {parts.root}. Check that "
                    "disk, or set another cache_dir."
                ) from None
            mended.add(fault.number)
            warn(f"The cached part with {damaged.label} is damaged. Encoding it again.")
            discard_blob(parts.blob(damaged.key))
            part.cache_clear()
        else:
            check_unchanged(plan.signatures)
            return seals
