"""Everything that headers, config and tokenizer can tell, before any weight is read."""

import os
import shutil
import time
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from blake3 import blake3

from weightmill.errors import WeightmillError, warn
from weightmill.formats.inputs import Sources
from weightmill.formats.offers import describe
from weightmill.settings import EXAMPLE
from weightmill.sources.checkpoints.checkpoint import Checkpoint
from weightmill.store.blueprint import Blueprint
from weightmill.store.digests import Extent, remembered
from weightmill.store.partition import partition
from weightmill.store.signatures import Signature, changed_during_build, signature
from weightmill.targets import needs_llama_quantize
from weightmill.tensors.kernels.backend import twin_reason
from weightmill.workflow.build import Build, lies_in
from weightmill.workflow.disk import check_room
from weightmill.workflow.inventory import Inventory, Origin
from weightmill.workflow.receipts import state

HASHING_JOB_BYTES = 16 << 30


def check_source(build: Build) -> dict[str, Any]:
    request, started = build.request, time.time_ns()
    _check_request(build)
    build.cache.folder("pins")
    sources = Sources(request.settings)
    layout = describe(build.target, sources, request.settings)
    blueprint = partition(layout, build.target.rule, lambda n, work: build.save(f"work-{n}", work))

    extents: dict[str, list[Extent]] = {}
    for span in blueprint.names:
        extents.setdefault(span.path, []).append((span.offset, span.nbytes))
    for path in extents:
        _refuse_inside_output(build, "The source's file", path)
    origins = {role: _origin(opened, extents) for role, opened in sources.opened.items()}
    signatures = {path: known for path in extents if (known := signature(path))}
    watched = _watch(build, sources.opened.values(), extents, started)
    _check_room(build, blueprint, sources.opened.values(), extents)
    batches = _hashing_jobs(build, extents, signatures)
    build.save("blueprint", blueprint)
    build.save("inventory", Inventory(origins, extents, signatures, watched, batches))
    if build.target.has_weights:
        _mention_twins(build)
    sizes = [sum(_total(extents[path]) for path in batch) for batch in batches]
    return {
        "download": any(origin.downloads for origin in origins.values()),
        "source_bytes": sum(map(_total, extents.values())),
        "hashing": sizes if len(sizes) > 1 else [],  # the plan's own job hashes a single batch
    }


def _check_request(build: Build) -> None:
    request = build.request
    if request.refusal:
        raise WeightmillError(request.refusal)
    for setting in (*build.target.inputs, "cache_dir"):
        value = getattr(request.settings, setting)
        if value is not None and os.path.isabs(value):
            _refuse_inside_output(build, f"The setting {setting}", value)
    if needs_llama_quantize(build.target, request.settings) and not (
        request.uses_conda or shutil.which("llama-quantize")
    ):
        raise WeightmillError(
            f"dtype={request.settings.dtype} is made by llama-quantize, which is not on PATH. "
            "Install llama.cpp, or add --sdm conda to take it from envs/."
        )
    build.output.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(build.output.parent, os.W_OK):
        raise WeightmillError(
            f"The folder {build.output.parent} is read-only. Make it writable, or set output_dir."
        )


def _refuse_inside_output(build: Build, what: str, path: str) -> None:
    if lies_in(path, build.output):
        raise WeightmillError(
            f"{what} ({path}) is, or lies inside, the target {build.request.shown}, which the "
            "build would replace. Move it, or set another output_dir."
        )


def _total(extents: list[Extent]) -> int:
    return sum(length for _, length in extents)


def _origin(checkpoint: Checkpoint, read: Collection[str]) -> Origin:
    hub = checkpoint.hub
    small = {name: path.read_bytes() for name, path in sorted(checkpoint.companions.items())}
    return Origin(
        hub.repo if hub else None,
        hub.commit if hub else None,
        {name: blake3(data).hexdigest() for name, data in small.items()},
        frozenset(str(checkpoint.folder / name) for name in checkpoint.shards),
        [name for path, name in checkpoint.remote.items() if path in read],
        checkpoint.folder == EXAMPLE,
    )


def _watch(
    build: Build, checkpoints: Collection[Checkpoint], read: Collection[str], started: int
) -> dict[str, str]:
    # A commit's files on the hub never change, and their pin is watched.
    on_hub = [checkpoint.folder for checkpoint in checkpoints if checkpoint.hub]
    paths = {path for path in map(Path, read) if not any(map(path.is_relative_to, on_hub))}
    watched = {}
    for path in paths.union(*(checkpoint.watched for checkpoint in checkpoints)):
        watched[str(path)] = state(str(path), not build.target.has_weights)
        known = signature(path)
        was_written = known is not None and started <= known[3] <= time.time_ns()
        if was_written and path.is_file() and not path.is_relative_to(build.cache.pins):
            raise changed_during_build(path)
    return watched


def _check_room(
    build: Build,
    blueprint: Blueprint,
    checkpoints: Collection[Checkpoint],
    extents: Mapping[str, list[Extent]],
) -> None:
    """What is certain to be needed. The plan checks again, once it knows what is cached."""
    needs = [
        (Path(path).parent, _total(extents.get(path, [])))
        for checkpoint in checkpoints
        for path in checkpoint.remote
    ]
    if not build.output.exists() and not build.staging.exists():
        needs.append((build.output.parent, blueprint.nbytes))
    check_room(needs)


def _hashing_jobs(
    build: Build, extents: Mapping[str, list[Extent]], signatures: Mapping[str, Signature]
) -> list[list[str]]:
    batches: list[list[str]] = []
    room = 0
    for path, wanted in extents.items():
        known = remembered(build.cache, path, signatures[path]) if path in signatures else {}
        if all(extent in known for extent in wanted):
            continue
        if room <= 0:
            batches.append([])
            room = HASHING_JOB_BYTES
        batches[-1].append(path)
        room -= _total(wanted)
    return batches


def _mention_twins(build: Build) -> None:
    if reason := twin_reason():
        try:
            (build.run_folder / "twins-mentioned").touch(exist_ok=False)
        except FileExistsError:
            return
        warn(f"Running on the NumPy kernels, which give the same bytes more slowly: {reason}")
