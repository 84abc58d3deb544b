"""The plan's jobs: which steps are left to make, and the files of those that need no job."""

import json
import os
import re
import tempfile
import time
from collections.abc import Iterable
from contextlib import redirect_stderr, suppress
from dataclasses import replace
from io import StringIO
from pathlib import Path
from typing import TYPE_CHECKING

from weightmill import events
from weightmill.errors import WeightmillError, warn
from weightmill.store.atomic import write_bytes
from weightmill.store.blobs import Blob, discard_blob, find_blob, intact
from weightmill.store.segments import Span
from weightmill.targets import ENCODING_RULES
from weightmill.workflow import source, step_files
from weightmill.workflow.build import Build
from weightmill.workflow.manifest import Manifest, read_manifest, write_typed
from weightmill.workflow.ownership import check_replaceable, restore
from weightmill.workflow.plan import KEY_DIGITS, Plan, Step, blob_of
from weightmill.workflow.shards import peak_bytes

if TYPE_CHECKING:
    from weightmill.workflow.drafting import Draft

HASHING_JOB_BYTES = 16 << 30
SMALL_SOURCE_BYTES = 32 << 20


def plan(build: Build, output: Path, threads: int) -> None:
    with build.locked(alone=True), source.hashing_ahead(build, threads):
        make_plan(build, threads, is_first=True)


def replan(build: Build, output: Path, threads: int) -> None:
    """A layout that asks for more once it has seen the first results gets it in this job."""
    from weightmill.workflow.steps import make

    with build.locked(alone=True):
        while (made := make_plan(build, threads, is_first=False)).is_measuring:
            for step in made.inputs(made.pending):
                make(build, made, step, threads)
        write_bytes(output, json.dumps({"key": made.manifest.key}).encode())


def plan_sheet(build: Build, output: Path, threads: int) -> None:
    """Plan many targets, and encode those that are too small to be worth jobs of their own."""
    from concurrent.futures import ProcessPoolExecutor
    from multiprocessing import get_context

    with (
        tempfile.TemporaryDirectory() as tempfile.tempdir,  # A pool's processes clear up nothing.
        ProcessPoolExecutor(threads, get_context("fork")) as pool,
    ):
        planned = list(pool.map(_plan_row, build.load("targets")))
    write_bytes(output, json.dumps(planned).encode())


def _plan_row(state: str) -> bool:
    from weightmill.workflow.steps import make

    build = Build(Path(state))
    with suppress(Exception), build.locked(alone=True):  # Its own job meets any fault again.
        made = make_plan(build, threads=1, is_first=True)
        parts = [made.by_key[key] for key in made.pending if made.by_key[key].kind == "part"]
        if not made.shards and sum(step.read for step in parts) < SMALL_SOURCE_BYTES:
            for step in made.inputs(step.key for step in parts):
                make(build, made, step, threads=1)
        return True
    return False


def check_source(build: Build, output: Path, threads: int) -> None:
    """On a cluster, the submitting node downloads, and shares a large source's hashing out."""
    with build.locked(alone=True):
        extents = _draft(build, threads, finds_results=False).extents
        signatures = source.signatures_of(extents)
        batches: list[source.Extents] = []
        for path, wanted in source.unhashed(build, extents, signatures).items():
            if not batches or source.total(batches[-1]) >= HASHING_JOB_BYTES:
                batches.append({})
            batches[-1][path] = wanted
        build.save("hashing", batches)
        sizes = list(map(source.total, batches))
        listed = {"bytes": sum(sizes), "hashing": sizes if len(sizes) > 1 else []}
        listed["at"] = time.time_ns()  # or Snakemake could take the plan for current
        write_bytes(output, json.dumps(listed).encode())


def hash_tensors(build: Build, output: Path, threads: int) -> None:
    with build.locked(alone=False):
        batch = build.load("hashing")[int(output.stem.rpartition("-")[2])]
        extents = {path: list(map(tuple, some)) for path, some in batch.items()}
        digests = source.hash_source(build, extents, source.signatures_of(extents), threads)
        names = [[Path(span.path).name, span.offset, digest] for span, digest in digests.items()]
        write_bytes(output, json.dumps(names).encode())


def renewed(build: Build, manifest: Manifest) -> Manifest | None:
    """The manifest brought up to date, if inputs that were touched still give the same output."""
    from weightmill.workflow.drafting import Draft

    try:
        with redirect_stderr(StringIO()):
            draft = Draft(build, lambda name, value: None, os.cpu_count() or 1)
            digests = draft.digests()
            now = draft.manifest(digests, draft.keys(digests))
    except (WeightmillError, OSError):  # the plan's job will say why
        return None
    return replace(manifest, inputs=now.inputs) if now.key == manifest.key else None


def _draft(build: Build, threads: int, finds_results: bool) -> "Draft":
    # Here, so that NumPy loads while the hashing runs.
    from weightmill.workflow.drafting import Draft, fetched, refuse_inside_output

    if build.request.refusal:
        raise WeightmillError(build.request.refusal)
    for setting in (*build.target.inputs, *build.target.files, "cache_dir"):
        value = getattr(build.request.settings, setting)
        if value is not None and os.path.isabs(value):
            refuse_inside_output(build, f"The setting {setting}", value)
    restore(build)
    check_replaceable(build)
    build.cache.folder("pins")
    for old in (*build.state.glob("planned.json"), *build.state.glob("[0-9]*.json")):
        old.unlink()
    return fetched(lambda: Draft(build, build.save, threads, finds_results))


def make_plan(build: Build, threads: int, is_first: bool) -> Plan:
    build.steps.mkdir(parents=True, exist_ok=True)
    force = build.request.force
    draft = _draft(build, threads, finds_results=not (force and is_first))
    from weightmill.tensors.kernels.backend import twin_reason

    if build.target.has_weights and (reason := twin_reason()):
        warn(f"Running on the NumPy kernels, which give the same bytes more slowly: {reason}")
    digests = draft.digests()
    keys = draft.keys(digests)
    steps, wanted = _steps(draft, keys), [keys[number] for number in draft.wanted]
    step_files.prune(build, [] if force else steps.values())
    for step in _left(steps, wanted, ()) if force else ():
        discard_blob(blob_of(build, step.key, step.kind, step.bytes))
    shards = {} if draft.is_measuring else draft.shards()
    made = _find_made(build, steps, is_streamed=bool(shards))
    left = _left(steps, wanted, made)
    pending = [step.key for step in left]
    work = sum(step.read for step in left if step.maker in ENCODING_RULES) or 1
    for key, step in steps.items():
        share = min(1.0, round(step.read / work, 3))
        steps[key] = replace(step, share=share, needs=[] if key in made else step.needs)
    made_plan = Plan(
        build.target.name,
        draft.nbytes,
        [step for step in steps.values() if step.rule],
        [step for step in steps.values() if not step.rule],
        keys,
        [keys[number] for number in draft.batches],
        wanted,
        pending,
        draft.is_measuring,
        _reuse(steps, left),
        shards,
        draft.signatures,
        draft.manifest(digests, keys),
    )
    _check_room(build, made_plan, left)
    if nbytes := sum(step.bytes for step in left if step.kind == "part"):
        events.post("stage", f"{build.request.shown}: encoding", total=nbytes)
    build.save("planned", made_plan.manifest.run)
    write_typed(build.steps / "plan.json", made_plan)
    return made_plan


def _steps(draft: "Draft", keys: list[str]) -> dict[str, Step]:
    """By key. Two types of a release may have a part in common."""
    steps: dict[str, Step] = {}
    for number, node in draft.graph.nodes.items():
        key = keys[number]
        read = sum(each.nbytes for each in set(node.reads) if isinstance(each, Span))
        others = [steps[keys[each]] for each in set(node.reads) if isinstance(each, int)]
        read += sum(step.read for step in others if not step.rule or node.kind == "results")
        words = re.sub(
            r"\b(\d)\b", r"0\1", re.sub(r"\.[a-z]+\b| to\b|^the ", "", node.label.lower())
        )
        label = re.sub(r"[^a-z0-9_]+", "-", words)[:48].strip("-")
        name = f"{node.rule or 'link_output'}-{label}-{key[:KEY_DIGITS]}"
        path = f"{draft.build.request.shown}.steps/{name}{'.part' if node.kind == 'part' else ''}"
        needs = [keys[each] for each in node.needs]
        if key not in steps or (node.rule and not steps[key].rule):
            steps[key] = Step(
                node.rule,
                path,
                key,
                node.nbytes,
                node.label,
                node.kind,
                number,
                needs,
                read,
                demands=node.demands,
            )
    return steps


def _find_made(build: Build, steps: dict[str, Step], is_streamed: bool) -> set[str]:
    """Give each step that is already made its file, so that Snakemake starts no job for it."""
    made: set[str] = set()
    published = None if build.request.force else read_manifest(build)
    for key, step in steps.items():
        if step.kind != "files":
            blob = find_blob(blob_of(build, key, step.kind, step.bytes))
            if step.rule:
                step_files.point_at(build.steps / step.name, blob)
        elif not (blob := _published(build, step, published) or find_blob(build.steps / step.name)):
            discard_blob(build.steps / step.name)
            # Files whose parts are cached are only joined, and no rule that encodes is run.
            if step.rule and step.needs and (is_streamed or made.issuperset(step.needs)):
                name = step.name.replace(step.rule, "assemble_files", 1)
                steps[key] = replace(step, path=step.path.removesuffix(step.name) + name)
                if not (blob := find_blob(build.steps / name)):
                    discard_blob(build.steps / name)
        if blob:
            made.add(key)
    return made


def _published(build: Build, step: Step, manifest: Manifest | None) -> Blob | None:
    if manifest is None or step.key not in manifest.batches:
        return None
    files = {name: manifest.files[name] for name in manifest.batches[step.key]}
    found = intact(build.output.parent, files)
    return step_files.point_at_output(build, step, found) if len(found) == len(files) else None


def _left(steps: dict[str, Step], wanted: Iterable[str], made: Iterable[str]) -> list[Step]:
    """The wanted steps that are not made, each after those that it needs."""
    left: dict[str, Step] = {}
    done = set(made)

    def visit(key: str) -> None:
        if key not in done:
            done.add(key)
            for needed in steps[key].needs:
                visit(needed)
            left[key] = steps[key]

    for key in wanted:
        visit(key)
    return list(left.values())


def _reuse(steps: dict[str, Step], left: list[Step]) -> str:
    parts = {step.key for step in left if step.kind == "part"}
    count = sum(step.rule in ENCODING_RULES for step in steps.values())
    encoded = sum(
        step.rule in ENCODING_RULES and (not step.needs or not parts.isdisjoint(step.needs))
        for step in left
    )
    return f", {count - encoded} of {count} parts reused" if count else ""


def _check_room(build: Build, made: Plan, left: list[Step]) -> None:
    blobs = [step.bytes for step in left if step.kind != "files"]
    # Parts that are not kept are removed as they are used.
    cached = sum(blobs) if build.request.settings.keep_parts else max(blobs, default=0)
    output = sum(step.bytes for step in left if step.kind == "files")
    # A measurement's own model stands beside the output while it runs.
    models = [
        step.bytes for step in made.inner if step.kind == "files" and step.key not in made.batches
    ]
    output += max(models, default=0) if any(step.kind == "results" for step in left) else 0
    output += peak_bytes(build, made)
    source.check_room([(build.output.parent, output), (build.parts.root, cached)])
