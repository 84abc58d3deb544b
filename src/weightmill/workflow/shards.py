"""The shards of a streamed source, which are on disk only while parts are made of them."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from weightmill.errors import WeightmillError
from weightmill.progress import Progress
from weightmill.store.digests import Extent, digest_extents
from weightmill.workflow.build import Build
from weightmill.workflow.plan import Plan, Shard, Step


def whole_source_needed(purpose: str) -> WeightmillError:
    return WeightmillError(
        f"{purpose} needs the whole source on disk at once, and keep_source=false holds only a few "
        "shards. Set keep_source=true, or do without it: evaluation=none for a release, "
        "imatrix=FILE for a matrix, verify=false for a sheet."
    )


def placeholder(shard: Shard, extent: Extent) -> str:
    """What keys a tensor in place of its digest, which is known only once it has been fetched."""
    return f"{shard.identity}:{extent[0]}:{extent[1]}"


def known_digests(build: Build, shard: Shard) -> dict[str, str]:
    return build.cache.recall("digests", shard.identity) or {}


def is_digested(build: Build, shard: Shard) -> bool:
    known = known_digests(build, shard)
    return all(placeholder(shard, extent) in known for extent in shard.extents)


def take_digests(build: Build, shard: Shard, place: str, threads: int) -> None:
    """For the provenance, while the shard is here."""
    with build.cache.alone_on(shard.identity):
        known = known_digests(build, shard)
        extents = [extent for extent in shard.extents if placeholder(shard, extent) not in known]
        for extent, digest in digest_extents(place, extents, threads).items():
            known[placeholder(shard, extent)] = digest
        build.cache.remember("digests", shard.identity, known)


def fetch(shard: Shard, folder: Path, progress: Progress | None = None) -> str:
    """The shard's place, once it has the hub's hash. One in the hub's cache is read there."""
    from weightmill.sources.checkpoints.checkpoint import HubOrigin
    from weightmill.sources.hub.client import fetch_into

    origin = HubOrigin(shard.repo, shard.commit)
    return str(fetch_into(origin, shard.name, folder / shard.identity, progress))


def shards_of(plan: Plan, work: Mapping[str, Any]) -> list[str]:
    """Those that a part's recipes read."""
    paths = {span[0] for *_, spans in work["recipes"] for span in spans} if plan.shards else set()
    return sorted(paths & plan.shards.keys())


@contextmanager
def on_disk(
    build: Build, plan: Plan, paths: Sequence[str], places: Mapping[str, str] | None
) -> Iterator[Mapping[str, str]]:
    """A part that is made outside the stream, such as a damaged one, fetches its own shards."""
    if places is not None or not paths:
        yield places or {}
        return
    with TemporaryDirectory(prefix="scratch-", dir=build.steps) as folder:
        yield {path: fetch(plan.shards[path], Path(folder)) for path in paths}


def pending_parts(build: Build, plan: Plan) -> list[tuple[list[str], Step]]:
    """Each with its shards."""
    steps = (plan.by_key[key] for key in plan.pending if plan.shards)
    return [
        (shards_of(plan, build.load(step.number)), step) for step in steps if step.kind == "part"
    ]


def last_uses(groups: Iterable[Sequence[str]]) -> dict[str, int]:
    """For each shard, in the order in which they are needed, the last group that holds it."""
    return {path: number for number, group in enumerate(groups) for path in group}


def peak_bytes(build: Build, plan: Plan) -> int:
    """The most of the source that is on disk at once, with the shard that is fetched ahead."""
    groups = sorted(paths for paths, _ in pending_parts(build, plan))
    sizes = {path: 0 if os.path.exists(path) else each.size for path, each in plan.shards.items()}
    last, peak = last_uses(groups), 0
    held: set[str] = set()
    for number, group in enumerate(groups):
        held = {path for path in (*held, *group) if last[path] >= number}
        peak = max(peak, sum(sizes[path] for path in held) + max(sizes.values()))
    return peak


def digests_of(build: Build, shard: Shard, threads: int) -> dict[str, str]:
    """By placeholder. The stream has taken them, unless the cache was cleared since."""
    if not is_digested(build, shard):
        with TemporaryDirectory(prefix="scratch-", dir=build.steps) as folder:
            take_digests(build, shard, fetch(shard, Path(folder)), threads)
    return known_digests(build, shard)
