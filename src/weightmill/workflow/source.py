"""The bytes that a layout reads: downloading them, watching them, and taking their digests."""

import json
import os
import shutil
import signal
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from weightmill.errors import WeightmillError
from weightmill.progress import Progress, human_size
from weightmill.store.digests import Extent, digest_file, remembered
from weightmill.store.segments import Span
from weightmill.store.signatures import Signature, changed_during_build, signature
from weightmill.workflow.build import Build
from weightmill.workflow.manifest import LARGEST_HEADER_BYTES, state

if TYPE_CHECKING:
    from weightmill.sources.checkpoints.checkpoint import Checkpoint

READ_IN_PART = ("merged", "experts", "mmproj.gguf", "adapter.gguf")
Extents = dict[str, list[Extent]]  # what is read of each file


def extents_of(spans: Iterable[Span]) -> Extents:
    extents: Extents = {}
    for span in spans:
        extents.setdefault(span.path, []).append((span.offset, span.nbytes))
    return extents


def total(extents: Extents) -> int:
    return sum(length for some in extents.values() for _, length in some)


def signatures_of(paths: Iterable[str]) -> dict[str, Signature]:
    signatures = {}
    for path in paths:
        if (known := signature(path)) is None:
            raise changed_during_build(path)
        signatures[path] = known
    return signatures


def unhashed(build: Build, extents: Extents, signatures: Mapping[str, Signature]) -> Extents:
    return {
        path: wanted
        for path, wanted in extents.items()
        if not remembered(build.cache, path, signatures[path]).keys() >= set(wanted)
    }


def hash_source(
    build: Build, extents: Extents, signatures: Mapping[str, Signature], threads: int
) -> dict[Span, str]:
    """The digest of each tensor. Only files that have changed are read."""
    nbytes = total(unhashed(build, extents, signatures))
    progress = Progress(f"{build.request.shown}: hashing", nbytes) if nbytes else None
    digests = {}
    for path, wanted in extents.items():
        found = digest_file(build.cache, path, signatures[path], wanted, threads, progress)
        digests.update({Span(path, *extent): found[extent] for extent in wanted})
    return digests


@contextmanager
def hashing_ahead(build: Build, threads: int) -> Iterator[None]:
    """Hash a local checkpoint on the cores that would idle while it is laid out.

    No result depends on this: the digests reach the plan through the cache. It takes a process,
    since a thread would wait for the interpreter's lock at every read.
    """
    if threads == 1 or not os.path.isabs(build.request.settings.source):
        yield
        return
    if (child := os.fork()) == 0:
        hash_checkpoint(build, threads)
        os._exit(0)
    try:
        yield
    finally:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)


def hash_checkpoint(build: Build, threads: int) -> None:
    """Every tensor of a local folder, if the target reads them all."""
    with suppress(BaseException):  # The plan meets any fault again, and names it.
        if build.target.has_weights and build.target.name not in READ_IN_PART:
            files = Path(build.request.settings.source).glob("model*.safetensors")
            signatures = signatures_of(sorted(map(str, files)))
            extents = {path: _tensors_in(path) for path in signatures}
            hash_source(build, extents, signatures, threads)


def _tensors_in(path: str) -> list[Extent]:
    with open(path, "rb") as file:
        size = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(min(size, LARGEST_HEADER_BYTES)))
    header.pop("__metadata__", None)
    spans = [entry["data_offsets"] for entry in header.values()]
    return [(8 + size + start, end - start) for start, end in spans]


def download(
    build: Build, opened: Iterable["Checkpoint"], extents: Extents, output_bytes: int
) -> bool:
    """Fetch those of these files that are still on the hub, and say whether there were any."""
    remote = [(each, [path for path in each.remote if path in extents]) for each in opened]
    paths = [path for _, some in remote for path in some]
    if not paths:
        return False
    from weightmill.sources.hub import client

    sizes = {path: total({path: extents[path]}) for path in paths}
    needs = [(Path(path).parent, size) for path, size in sizes.items() if not signature(path)]
    check_room([*needs, (build.output.parent, 0 if build.output.exists() else output_bytes)])
    progress = Progress(f"{build.request.shown}: downloading", sum(sizes.values()))
    for checkpoint, some in remote:
        if checkpoint.hub:
            client.download(checkpoint.hub, [checkpoint.remote[path] for path in some], progress)
    return True


def watch(
    build: Build, opened: Mapping[str, "Checkpoint"], read: Collection[str], started: int
) -> dict[str, tuple[str, str]]:
    """The manifest's inputs. A commit's files on the hub never change, and their pin is watched."""
    on_hub = [checkpoint.folder for checkpoint in opened.values() if checkpoint.hub]
    roles = {
        path: "source" for path in map(Path, read) if not any(map(path.is_relative_to, on_hub))
    }
    for role, checkpoint in opened.items():
        roles |= dict.fromkeys(checkpoint.watched, role)
        shards = (checkpoint.folder / name for name in checkpoint.shards)
        roles |= {path: role for path in shards if path in roles}
    inputs = {}
    for path, role in roles.items():
        inputs[str(path)] = (role, state(str(path), not build.target.has_weights))
        known = signature(path)
        was_written = known is not None and started <= known[3] <= time.time_ns()
        if was_written and path.is_file() and not path.is_relative_to(build.cache.pins):
            raise changed_during_build(path)
    return inputs


def check_room(needs: Iterable[tuple[Path, int]]) -> None:
    """Each need is a folder, which may not exist yet, and the bytes that it will gain."""
    disks: dict[int, tuple[Path, int]] = {}
    for folder, count in needs:
        existing = next(path for path in (folder, *folder.parents) if path.exists())
        device = os.stat(existing).st_dev
        first, sum_so_far = disks.get(device, (existing, 0))
        disks[device] = (first, sum_so_far + count)
    for folder, needed in disks.values():
        free = shutil.disk_usage(folder).free
        if needed > free:
            raise WeightmillError(
                f"Too little disk at {folder}: {needed:,} bytes ({human_size(needed)}) needed, "
                f"{free:,} ({human_size(free)}) free. Make room (weightmill gc), move output_dir "
                "or cache_dir, or set keep_parts=false, and keep_source=false for a hub source."
            )
