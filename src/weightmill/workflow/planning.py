"""The plan's job: the files of the steps that need no job, and a record of what it saw."""

import json
import os
from collections.abc import Mapping
from contextlib import redirect_stderr
from dataclasses import replace
from io import StringIO

from blake3 import blake3

from weightmill import events
from weightmill.errors import WeightmillError, warn
from weightmill.store.atomic import remove, write_bytes, write_record
from weightmill.store.blueprint import Blueprint
from weightmill.store.parts import find_part
from weightmill.targets import ENCODING_RULES
from weightmill.tensors.kernels.backend import twin_reason
from weightmill.workflow import programs, staleness, steps
from weightmill.workflow.build import Build, Request
from weightmill.workflow.disk import check_room
from weightmill.workflow.keying import keyed, step_path
from weightmill.workflow.link import is_kept
from weightmill.workflow.plan import Plan, Step
from weightmill.workflow.receipt import intact_files
from weightmill.workflow.source import fetch_source, signatures_of, survey
from weightmill.workflow.staleness import Seen


def make_plan(build: Build, threads: int = 1) -> Plan:
    request = build.request
    build.steps.mkdir(parents=True, exist_ok=True)
    found = fetch_source(build)
    if build.target.has_weights and (reason := twin_reason()):
        warn(f"Running on the NumPy kernels, which give the same bytes more slowly: {reason}")
    signatures = signatures_of(found)
    plan, inputs = keyed(request, found, signatures, threads)
    output_state = staleness.output_state(build.output)
    steps.prune(build.steps, set() if request.force else {step.key for step in plan.steps})
    plan = _scheduled(build, plan, found.blueprint)
    build.save("layout", (found.blueprint.small_files, inputs))
    text = plan.pack().encode()
    write_bytes(build.steps / "plan.json", text)
    seen = Seen(
        *(staleness.settings_of(request), request.tools, found.watched, signatures),
        *(output_state, plan.key, blake3(text).hexdigest()),
        any(checkpoint.provisional for checkpoint in found.opened.values()),
    )
    write_record(build.state / staleness.NAME, vars(seen))
    return plan


def seen_again(request: Request, seen: Seen) -> Seen | None:
    """The record brought up to date, if inputs that were touched still give the same plan."""
    try:
        with redirect_stderr(StringIO()):
            found = survey(request, lambda name, value: None)
            signatures = signatures_of(found)
            plan, _ = keyed(request, found, signatures, os.cpu_count() or 1)
    except (WeightmillError, OSError):  # the plan's job will say why
        return None
    same = plan.key == seen.key
    return replace(seen, watched=found.watched, signatures=signatures) if same else None


def _scheduled(build: Build, plan: Plan, blueprint: Blueprint) -> Plan:
    """Give each step that is already made its file, so that Snakemake starts no job for it."""
    intact = intact_files(build.output)
    found = {step.name: _found(build, plan, step, blueprint, intact) for step in plan.steps}
    pending = [] if is_kept(build, plan) else [*plan.linked]
    linked = [found[name][0].name for name in pending]
    left: dict[str, Step] = {}
    while pending:
        step, is_made = found[pending.pop()]
        if not is_made and step.name not in left:
            left[step.name] = step
            pending += step.needs
    _check_room(build, plan, blueprint, list(left.values()), is_linked=bool(linked))
    encoded = [step for name, step in left.items() if name.startswith(ENCODING_RULES)]
    work = sum(step.read for step in encoded) or 1
    shared = [
        replace(step, share=min(1.0, round(step.read / work, 3))) for step, _ in found.values()
    ]
    if total := sum(_part_bytes(step, blueprint) for step in encoded):
        events.post("stage", steps.encoding_stage(build), total=total)
    return replace(plan, steps=shared, linked=linked, to_encode=sorted(s.name for s in encoded))


def _found(
    build: Build, plan: Plan, step: Step, blueprint: Blueprint, intact: Mapping[str, str]
) -> tuple[Step, bool]:
    """The step, under the rule that will make it, and whether it is made."""
    path = build.steps / step.name
    if build.request.force:
        return step, False
    if step.name.endswith(".json"):
        if not path.exists() and (figures := build.cache.recall("verdicts", step.key)):
            write_bytes(path, json.dumps(figures).encode())
        return step, path.exists()
    if step.name.endswith(".part"):
        entry = find_part(build.parts, step.key)
        steps.point_at(path, entry)
        return replace(step, bytes=sum(entry.sizes)) if entry else step, entry is not None
    # Files whose part is cached are only joined, and no rule that encodes is run for them.
    joined = replace(step, path=step_path(build.request, "assemble_files", step.key))
    for each in (step, joined):
        if steps.files_of(build.steps / each.name, intact) is not None:
            return each, True
        remove(build.steps / each.name)
    parts = blueprint.batches[step.number].parts
    is_cached = parts and all(find_part(build.parts, plan.part_keys[n]) for n in parts)
    return joined if is_cached else step, False


def _part_bytes(step: Step, blueprint: Blueprint) -> int:
    if step.name.endswith(".part"):
        return step.bytes
    return sum(blueprint.parts[n].nbytes for n in blueprint.batches[step.number].parts)


def _check_room(
    build: Build, plan: Plan, blueprint: Blueprint, left: list[Step], is_linked: bool
) -> None:
    parts = [_part_bytes(step, blueprint) for step in left if step.name.startswith(ENCODING_RULES)]
    output = sum(step.bytes for step in left if step.is_folder)
    if is_linked and not build.target.is_folder:
        output = plan.bytes
    # A program's unquantised model stands beside the output while it runs.
    output += max((step.read for step in left if step.rule in programs.MODULES), default=0)
    # Parts that are not kept are removed as they are used.
    cached = sum(parts) if build.request.settings.keep_parts else max(parts, default=0)
    check_room([(build.output.parent, output), (build.parts.root, cached)])
