"""Running a measurement, and giving it the files that it declares."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from blake3 import blake3

from weightmill import events
from weightmill.errors import WeightmillError
from weightmill.measuring import Job
from weightmill.progress import Progress
from weightmill.store.atomic import TEMPORARY_SUFFIX, remove
from weightmill.store.blobs import Blob, adopt_folder, find_blob
from weightmill.store.cache import Cache
from weightmill.store.segments import Span
from weightmill.store.signatures import check_unchanged, signature
from weightmill.workflow.build import Build
from weightmill.workflow.encoding import assemble, join
from weightmill.workflow.manifest import check_inputs
from weightmill.workflow.plan import Plan, Step, blob_of, read_plan
from weightmill.workflow.step_files import point_at

TOOLS = "digests"  # where the cache notes which programs made a measurement


def run_step(build: Build, output: Path, threads: int) -> None:
    with build.locked(alone=False):
        plan = read_plan(build)
        point_at(output, measure(build, plan, plan.named(output.name), threads))


def measure(build: Build, plan: Plan, step: Step, threads: int) -> Blob:
    path = blob_of(build, step.key, step.kind, step.bytes)
    home = Cache(path.parent.parent)
    with home.alone_on(step.key):
        if blob := find_blob(path):
            return blob
        # Under the key, so that the next job finds what a killed one had done.
        bench = home.folder("parts") / f".{step.key}{TEMPORARY_SUFFIX}"
        for name in ("results", "scratch"):
            home.folder(f"parts/{bench.name}")
            home.folder(f"parts/{bench.name}/{name}")
        (bench / "started").unlink(missing_ok=True)  # which dates the folder for `weightmill gc`
        (bench / "started").touch()
        for leftover in bench.glob(f"*/**/.*{TEMPORARY_SUFFIX}"):
            remove(leftover)
        with opened(build, plan, step, bench / "results", bench / "scratch", threads) as (it, job):
            events.post("stage", f"{build.request.shown}: measuring {step.label}", total=0)
            try:
                it.run(job)
            finally:
                _check_inputs(build, plan, bench)
        build.cache.remember(TOOLS, step.key, {p: program_digest(p) for p in step.demands.programs})
        blob = adopt_folder(path, bench / "results")
        remove(bench)
        return blob


def _check_inputs(build: Build, plan: Plan, bench: Path) -> None:
    try:
        check_unchanged(plan.signatures)
        check_inputs(plan.manifest, build)
    except WeightmillError:
        remove(bench)
        raise


@contextmanager
def opened(
    build: Build, plan: Plan, work: Step | dict[str, Any], folder: Path, scratch: Path, threads: int
) -> Iterator[tuple[Any, Job]]:
    """A measurement or a folder's documents as the format declared them, and their job."""
    from weightmill.layout import Batch
    from weightmill.store.spelling import revive

    steps: dict[int, Step] = {}  # by the identity of the field that stands for each

    def declared(work: dict[str, Any]) -> Any:
        text, names, spans = work["spelled"]
        return revive(text, names, [Span(*span) for span in spans], map(field, work["steps"]))

    @cache
    def field(number: int) -> Any:
        step, its_work = plan.numbered(number), build.load(number)
        is_batch = step.kind == "files"
        value = Batch(step.label, dict.fromkeys(its_work, ())) if is_batch else declared(its_work)
        steps[id(value)] = step
        return value

    with TemporaryDirectory(prefix="scratch-", dir=build.steps) as models:

        def path(value: object) -> Path:
            step = steps[id(value)]
            if step.kind == "results":
                return measure(build, plan, step, threads).path
            if step.key in plan.batches:
                return assemble(build, plan, step, threads).path
            if not (place := Path(models, step.name)).exists():
                join(build, plan, step, place, Cache(Path(models)), threads)
            return place

        def progress(nbytes: int) -> Progress:
            label = work.label if isinstance(work, Step) else "documents"
            return Progress(f"{build.request.shown}: measuring {label}", nbytes)

        request = build.request
        job = Job(folder, scratch, threads, request.settings, request.shown, path, progress)
        yield declared(build.load(work.number) if isinstance(work, Step) else work), job


def program_digest(name: str) -> str:
    """Of a program of llama.cpp and the libraries that do its work. It prints no version."""
    path = Path(os.path.realpath(shutil.which(name) or name))
    libraries = {
        library.resolve()
        for folder in (path.parent, path.parent.parent / "lib")
        for pattern in ("libllama*", "libggml*")
        for library in folder.glob(pattern)
    }
    files = [file for file in (path, *sorted(libraries)) if file.is_file()]
    return _digest(tuple(files), str(list(map(signature, files))))


@cache
def _digest(files: tuple[Path, ...], version: str) -> str:
    hasher = blake3()
    for file in files:
        hasher.update_mmap(file)
    return hasher.hexdigest()
