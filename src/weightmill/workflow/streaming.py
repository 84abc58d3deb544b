"""The job that takes a hub source through the disk a few shards at a time.

It encodes the parts of every target that the run builds from those shards, so each is fetched once.
"""

import json
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from weightmill.errors import WeightmillError
from weightmill.progress import Progress
from weightmill.store.atomic import remove, write_bytes
from weightmill.store.blobs import find_blob
from weightmill.workflow import shards
from weightmill.workflow.build import Build
from weightmill.workflow.encoding import encode
from weightmill.workflow.plan import Plan, Step, plan_in, read_plan
from weightmill.workflow.step_files import point_at

Task = tuple[list[str], Any]  # some shards, and a function of their places


def stream_source(build: Build, output: Path, threads: int) -> None:
    bytes(16 << 20)  # as in `make_step`
    with ExitStack() as locks:
        locks.enter_context(build.locked(alone=False))
        plan = read_plan(build)
        tasks = list(_tasks(build, plan, threads))
        known = dict(plan.shards)
        for other, its_plan in _others(build, plan, locks) if tasks else ():
            known |= its_plan.shards
            tasks += [
                (paths, partial(_try, run)) for paths, run in _tasks(other, its_plan, threads)
            ]
        tasks.sort(key=lambda task: task[0])
        last = shards.last_uses(paths for paths, _ in tasks)
        folder, order = build.steps / "shards", list(last)
        progress = Progress(f"{build.request.shown}: streaming", sum(known[p].size for p in order))
        fetches: dict[str, Future[str]] = {}
        pool = ThreadPoolExecutor(1)
        locks.callback(pool.shutdown, wait=False, cancel_futures=True)
        for number, (paths, run) in enumerate(tasks):
            # One shard comes while those before it are encoded.
            needed = max((order.index(path) + 1 for path in paths), default=0)
            for path in order[len(fetches) : needed + 1]:
                fetches[path] = pool.submit(shards.fetch, known[path], folder, progress)
            run({path: fetches[path].result() for path in paths})
            for path in paths:
                if last[path] == number:
                    remove(folder / known[path].identity)
        remove(folder)
        for step in plan.steps:
            if step.kind == "part":
                point_at(build.steps / step.name, find_blob(build.parts.blob(step.key)))
        write_bytes(output, json.dumps({"fetched": [known[p].name for p in order]}).encode())


def _tasks(build: Build, plan: Plan, threads: int) -> Iterator[Task]:
    def digest(path: str, places: dict[str, str]) -> None:
        shards.take_digests(build, plan.shards[path], places[path], threads)

    def part(step: Step, places: dict[str, str]) -> None:
        encode(build, plan, step, build.parts, threads, places)

    for path, shard in plan.shards.items():
        if not shards.is_digested(build, shard):
            yield [path], partial(digest, path)
    for paths, step in shards.pending_parts(build, plan):
        if not find_blob(build.parts.blob(step.key)):
            yield paths, partial(part, step)


def _others(build: Build, plan: Plan, locks: ExitStack) -> Iterator[tuple[Build, Plan]]:
    """The targets that this run has planned from the same shards, and has not yet streamed."""
    for path in sorted(build.state.parent.parent.glob("*/*/request.json")):
        other = Build(path.parent)
        if other == build or other.load("request").get("run") != build.request.run:
            continue
        its_plan = plan_in(other.steps)
        is_due = its_plan and its_plan.manifest.run == build.request.run
        if not (its_plan and is_due and its_plan.shards.keys() & plan.shards.keys()):
            continue
        if not (other.steps / "stream_source.json").exists():
            locks.enter_context(other.locked(alone=False))
            yield other, its_plan


def _try(run: Any, places: dict[str, str]) -> None:
    try:
        run(places)
    except WeightmillError:  # That target's own job meets it again, and names it.
        return
