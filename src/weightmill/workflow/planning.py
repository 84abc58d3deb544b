"""The plan's job: a key for each step, and the files of those that need no job."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import redirect_stderr
from dataclasses import replace
from io import StringIO
from pathlib import Path
from typing import Any

from blake3 import blake3

from weightmill import __version__, events
from weightmill.errors import WeightmillError, warn
from weightmill.formats.provenance import describe_inputs
from weightmill.store.atomic import remove, write_bytes, write_record
from weightmill.store.blueprint import Blueprint, Files, Span, outline
from weightmill.store.digests import digest_of
from weightmill.store.parts import find_part
from weightmill.store.signatures import Signature, check_unchanged
from weightmill.targets import ENCODING_RULES, TARGETS
from weightmill.tensors.kernels.backend import twin_reason
from weightmill.workflow import programs, staleness, steps
from weightmill.workflow.build import Build, Request
from weightmill.workflow.disk import check_room
from weightmill.workflow.link import is_kept
from weightmill.workflow.plan import KEY_DIGITS, Plan, Step
from weightmill.workflow.source import Survey, fetch_source, hash_source, signatures_of, survey
from weightmill.workflow.staleness import Seen


def make_plan(build: Build, threads: int = 1) -> Plan:
    request = build.request
    build.steps.mkdir(parents=True, exist_ok=True)
    found = fetch_source(build)
    if build.target.has_weights and (reason := twin_reason()):
        warn(f"Running on the NumPy kernels, which give the same bytes more slowly: {reason}")
    signatures = signatures_of(found)
    plan, inputs = _keyed(request, found, signatures, threads)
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
            plan, _ = _keyed(request, found, signatures, os.cpu_count() or 1)
    except (WeightmillError, OSError):  # the plan's job will say why
        return None
    same = plan.key == seen.key
    return replace(seen, watched=found.watched, signatures=signatures) if same else None


def _keyed(
    request: Request, found: Survey, signatures: Mapping[str, Signature], threads: int
) -> tuple[Plan, dict[str, Any]]:
    """The plan as if nothing were cached, and the inputs as provenance has them."""
    check_unchanged(signatures)
    blueprint, target = found.blueprint, TARGETS[request.target]
    digests = hash_source(request, found.extents, signatures, threads)
    inputs = describe_inputs(found.opened, blueprint.names, digests)
    part_keys: list[str] = []

    def batch_key(batch: Files) -> str:
        reads = [
            digests[read] if isinstance(read, Span) else part_keys[read] for read in batch.reads
        ]
        return digest_of(batch.template, reads)

    for part in blueprint.parts:
        if part.model is None:
            part_keys.append(digest_of(part.template, [digests[span] for span in part.spans]))
        else:
            tool = programs.identity(request, part.rule or "")
            part_keys.append(
                digest_of(part.template, batch_key(blueprint.batches[part.model]), tool)
            )
    batch_keys = list(map(batch_key, blueprint.batches))
    listed = list(
        {step.name: step for step in _steps(request, blueprint, part_keys, batch_keys)}.values()
    )
    if target.is_folder:
        linked = [step.name for step in listed if not step.name.endswith(".part")]
        size = sum(batch.nbytes for batch in blueprint.batches if batch.rule)
    else:
        linked, size = [step.name for step in listed], blueprint.batches[-1].nbytes
    key = digest_of(
        [batch_keys, [step.key for step in listed], __version__],
        [(name, outline([data])) for name, data in sorted(blueprint.small_files.items())],
        [getattr(request.settings, name) for name in target.settings],
        [(role, each["kind"], each["commit"], each["digest"]) for role, each in inputs.items()],
        # A release's card is written by the link.
        request.tools if target.name == "release" else None,
    )
    return Plan(target.name, key, size, listed, linked, part_keys, batch_keys, []), inputs


def _steps(
    request: Request, blueprint: Blueprint, part_keys: list[str], batch_keys: list[str]
) -> Iterator[Step]:
    def name(rule: str | None, key: str, ending: str = "") -> str:
        return f"{rule}-{key[:KEY_DIGITS]}{ending}"

    def step(rule: str, key: str, ending: str, **fields: Any) -> Step:
        path = f"{request.shown}.steps/{name(rule, key, ending)}"
        return Step(rule, path, key, **{"needs": [], "read": 0, "share": 0.0} | fields)

    parts, reference = blueprint.parts, blueprint.reference
    names = [name(part.rule, key, ".part") for part, key in zip(parts, part_keys, strict=True)]
    reads = [sum(span.nbytes for span in set(part.spans)) for part in parts]
    can_measure = reference is not None and programs.can_run(request, "measure_reference")
    for number, part in enumerate(parts):
        if part.rule and (number != reference or can_measure):
            read = reads[number] if part.model is None else blueprint.batches[part.model].nbytes
            fields = {"bytes": part.nbytes, "label": part.label, "read": read}
            yield step(part.rule, part_keys[number], ".part", number=number, **fields)
    for number, batch in enumerate(blueprint.batches):
        if batch.rule is None:
            continue
        needs = [names[part] for part in batch.parts if parts[part].rule]
        read = sum(reads[part] for part in batch.parts if not parts[part].rule)
        fields = {"number": number, "label": batch.label}
        key = batch_keys[number]
        yield (
            files := step(batch.rule, key, "", bytes=batch.nbytes, needs=needs, read=read, **fields)
        )
        if batch.dtype and reference is not None and can_measure:
            # Not the header's, so that another name is not measured again.
            key = digest_of(part_keys[reference], batch.dtype, [part_keys[n] for n in batch.parts])
            needs = [files.name, names[reference]]
            yield step(
                "measure_quality", key, ".json", bytes=0, needs=needs, read=batch.nbytes, **fields
            )


def _scheduled(build: Build, plan: Plan, blueprint: Blueprint) -> Plan:
    """Give each step that is already made its file, so that Snakemake starts no job for it."""
    found = [_found(build, plan, step, blueprint) for step in plan.steps]
    by_name = {old.name: step for old, (step, _) in zip(plan.steps, found, strict=True)}
    is_made = {step.name: made for step, made in found}
    linked = [] if is_kept(build, plan) else [by_name[name].name for name in plan.linked]
    left: dict[str, Step] = {}
    pending = [*linked]
    named = {step.name: step for step, _ in found}
    while pending:
        if not is_made[name := pending.pop()] and name not in left:
            left[name] = named[name]
            pending += left[name].needs
    _check_room(build, plan, blueprint, list(left.values()), is_linked=bool(linked))
    encoded = [step for name, step in left.items() if name.startswith(ENCODING_RULES)]
    work = sum(step.read for step in encoded) or 1
    shared = [replace(step, share=min(1.0, round(step.read / work, 3))) for step in named.values()]
    if total := sum(_part_bytes(step, blueprint) for step in encoded):
        events.post("stage", steps.encoding_stage(build), total=total)
    return replace(plan, steps=shared, linked=linked, to_encode=sorted(s.name for s in encoded))


def _found(build: Build, plan: Plan, step: Step, blueprint: Blueprint) -> tuple[Step, bool]:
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
    joined = replace(
        step, path=str(Path(step.path).with_name(f"assemble_files-{step.name[-KEY_DIGITS:]}"))
    )
    for each in (step, joined):
        if steps.files_of(build.steps / each.name) is not None:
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
