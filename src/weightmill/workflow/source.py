"""Everything that headers, config and tokenizer can tell, and then the digests of the weights."""

import json
import os
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from weightmill.errors import WeightmillError
from weightmill.formats.inputs import Sources
from weightmill.formats.offers import describe
from weightmill.progress import Progress
from weightmill.sources.checkpoints.checkpoint import Checkpoint
from weightmill.store.atomic import write_bytes
from weightmill.store.blueprint import Blueprint, Span
from weightmill.store.cache import Cache
from weightmill.store.digests import Extent, digest_file, remembered
from weightmill.store.partition import partition
from weightmill.store.signatures import Signature, changed_during_build, signature
from weightmill.targets import TARGETS
from weightmill.workflow.build import Build, Request, beside, lies_in
from weightmill.workflow.disk import check_room
from weightmill.workflow.ownership import check_replaceable
from weightmill.workflow.programs import check_programs
from weightmill.workflow.staleness import state

HASHING_JOB_BYTES = 16 << 30
Extents = dict[str, list[Extent]]  # what is read of each file


@dataclass(frozen=True)
class Survey:
    blueprint: Blueprint
    opened: Mapping[str, Checkpoint]  # by role
    extents: Extents
    watched: dict[str, list[str]]  # as in `Seen`
    signatures: dict[str, Signature]  # of the local files, when their headers were read


def survey(request: Request, keep: Callable[[str, object], None]) -> Survey:
    target, started = TARGETS[request.target], time.time_ns()
    sources = Sources(request.settings)
    blueprint = partition(describe(target, sources, request.settings), target.rule, keep)
    extents: Extents = {}
    for span in blueprint.names:
        extents.setdefault(span.path, []).append((span.offset, span.nbytes))
    for path in extents:
        _refuse_inside_output(request, "The source's file", path)
    watched = _watch(request, sources.opened, extents, started)
    signatures = {path: known for path in extents if path in watched and (known := signature(path))}
    return Survey(blueprint, sources.opened, extents, watched, signatures)


def fetch_source(build: Build) -> Survey:
    """Refuses all that can be refused before a weight is read, and downloads the rest."""
    request = build.request
    if request.refusal:
        raise WeightmillError(request.refusal)
    for setting in (*build.target.inputs, *build.target.files, "cache_dir"):
        value = getattr(request.settings, setting)
        if value is not None and os.path.isabs(value):
            _refuse_inside_output(request, f"The setting {setting}", value)
    check_replaceable(build.request)
    check_programs(request)
    build.cache.folder("pins")
    for old in build.state.glob("*.pickle"):
        old.unlink()
    found = survey(request, build.save)
    downloads = [
        (checkpoint.hub, name, path, _total(found.extents[path]))
        for checkpoint in found.opened.values()
        for path, name in checkpoint.remote.items()
        if checkpoint.hub and path in found.extents
    ]
    if downloads:
        from weightmill.sources.hub.client import download

        needs = [(Path(path).parent, size) for *_, path, size in downloads if not signature(path)]
        if not build.output.exists():
            batches = found.blueprint.batches
            made = batches if build.target.is_folder else batches[-1:]
            needs.append((build.output.parent, sum(batch.nbytes for batch in made)))
        check_room(needs)
        progress = Progress(f"{request.shown}: downloading", sum(each[3] for each in downloads))
        for hub in dict.fromkeys(each[0] for each in downloads):
            download(hub, [name for origin, name, *_ in downloads if origin == hub], progress)
        found = survey(request, build.save)  # Only its values tell whether a head is tied.
    return found


def signatures_of(found: Survey) -> dict[str, Signature]:
    """As they were when the headers were read, or as they are if downloaded since."""
    signatures = {}
    for path in found.extents:
        if not (known := found.signatures.get(path) or signature(path)):
            raise changed_during_build(path)
        signatures[path] = known
    return signatures


def unhashed(cache: Cache, extents: Extents, signatures: Mapping[str, Signature]) -> Extents:
    return {
        path: wanted
        for path, wanted in extents.items()
        if not remembered(cache, path, signatures[path]).keys() >= set(wanted)
    }


def hash_source(
    request: Request, extents: Extents, signatures: Mapping[str, Signature], threads: int
) -> dict[Span, str]:
    cache = Cache(Path(request.settings.cache_dir))
    total = sum(map(_total, unhashed(cache, extents, signatures).values()))
    progress = Progress(f"{request.shown}: hashing", total) if total else None
    digests = {}
    for path, wanted in extents.items():
        found = digest_file(cache, path, signatures[path], wanted, threads, progress)
        digests.update({Span(path, *extent): found[extent] for extent in wanted})
    return digests


def check_source(build: Build, output: Path) -> None:
    """On a cluster, the submitting node downloads, and shares a large source's hashing out."""
    found = fetch_source(build)
    signatures = signatures_of(found)
    batches: list[Extents] = []
    sizes: list[int] = []
    for path, wanted in unhashed(build.cache, found.extents, signatures).items():
        if not sizes or sizes[-1] >= HASHING_JOB_BYTES:
            batches.append({})
            sizes.append(0)
        batches[-1][path] = wanted
        sizes[-1] += _total(wanted)
    for number, batch in enumerate(batches):
        build.save(f"hashing-{number}", (batch, signatures))
    listed = {"bytes": sum(sizes), "hashing": sizes if len(sizes) > 1 else []}
    listed["at"] = time.time_ns()  # or Snakemake could take the plan for current
    write_bytes(output, json.dumps(listed).encode())


def hash_tensors(build: Build, output: Path, threads: int) -> None:
    extents, signatures = build.load(output.stem.replace("hash_tensors", "hashing"))
    digests = hash_source(build.request, extents, signatures, threads)
    names = [[Path(span.path).name, span.offset, digest] for span, digest in digests.items()]
    write_bytes(output, json.dumps(names).encode())


def _refuse_inside_output(request: Request, what: str, path: str) -> None:
    if lies_in(path, request.path) or lies_in(path, beside(Path(request.path), ".steps")):
        raise WeightmillError(
            f"{what} ({path}) is, or lies inside, the target {request.shown}, which the build "
            "would replace. Move it, or set another output_dir."
        )


def _total(extents: list[Extent]) -> int:
    return sum(length for _, length in extents)


def _watch(
    request: Request, opened: Mapping[str, Checkpoint], read: Collection[str], started: int
) -> dict[str, list[str]]:
    # A commit's files on the hub never change, and their pin is watched.
    on_hub = [checkpoint.folder for checkpoint in opened.values() if checkpoint.hub]
    roles = {
        path: "source" for path in map(Path, read) if not any(map(path.is_relative_to, on_hub))
    }
    for role, checkpoint in opened.items():
        roles |= dict.fromkeys(checkpoint.watched, role)
        shards = (checkpoint.folder / name for name in checkpoint.shards)
        roles |= {path: role for path in shards if path in roles}
    pins = Cache(Path(request.settings.cache_dir)).pins
    watched = {}
    for path, role in roles.items():
        watched[str(path)] = [role, state(str(path), not TARGETS[request.target].has_weights)]
        known = signature(path)
        was_written = known is not None and started <= known[3] <= time.time_ns()
        if was_written and path.is_file() and not path.is_relative_to(pins):
            raise changed_during_build(path)
    return watched
