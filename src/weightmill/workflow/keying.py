"""The plan as if nothing were cached: a key and a file for each step."""

from collections.abc import Iterator, Mapping
from typing import Any

from weightmill import __version__
from weightmill.formats.provenance import describe_inputs
from weightmill.store.blueprint import Blueprint, Files, Span, outline
from weightmill.store.digests import digest_of
from weightmill.store.signatures import Signature, check_unchanged
from weightmill.targets import TARGETS
from weightmill.workflow import programs
from weightmill.workflow.build import Request
from weightmill.workflow.plan import KEY_DIGITS, Plan, Step
from weightmill.workflow.source import Survey, hash_source


def keyed(
    request: Request, found: Survey, signatures: Mapping[str, Signature], threads: int
) -> tuple[Plan, dict[str, Any]]:
    """The plan, and the inputs as provenance has them."""
    check_unchanged(signatures)
    blueprint, target = found.blueprint, TARGETS[request.target]
    digests = hash_source(request, found.extents, signatures, threads)
    inputs = describe_inputs(found.opened, blueprint.names, digests)
    part_keys, batch_keys = _keys(request, blueprint, digests)
    named = {step.name: step for step in _steps(request, blueprint, part_keys, batch_keys)}
    if target.is_folder:
        linked = [name for name in named if not name.endswith(".part")]
        size = sum(batch.nbytes for batch in blueprint.batches if batch.rule)
    else:
        linked, size = list(named), blueprint.batches[-1].nbytes
    key = digest_of(
        [batch_keys, list(named), __version__],
        [(name, outline([data])) for name, data in sorted(blueprint.small_files.items())],
        [getattr(request.settings, name) for name in target.settings],
        [(role, each["kind"], each["commit"], each["digest"]) for role, each in inputs.items()],
        request.tools if target.name == "release" else None,  # The link writes its card.
    )
    steps = list(named.values())
    return Plan(target.name, key, size, steps, linked, part_keys, batch_keys, []), inputs


def step_path(request: Request, rule: str, key: str, ending: str = "") -> str:
    return f"{request.shown}.steps/{rule}-{key[:KEY_DIGITS]}{ending}"


def _keys(
    request: Request, blueprint: Blueprint, digests: Mapping[Span, str]
) -> tuple[list[str], list[str]]:
    parts: list[str] = []

    def batch_key(batch: Files) -> str:
        reads = [digests[read] if isinstance(read, Span) else parts[read] for read in batch.reads]
        return digest_of(batch.template, reads)

    for part in blueprint.parts:
        if part.model is None:
            parts.append(digest_of(part.template, [digests[span] for span in part.spans]))
        else:
            model = batch_key(blueprint.batches[part.model])
            tool = programs.identity(request, part.rule or "")
            parts.append(digest_of(part.template, model, tool))
    return parts, list(map(batch_key, blueprint.batches))


def _steps(
    request: Request, blueprint: Blueprint, part_keys: list[str], batch_keys: list[str]
) -> Iterator[Step]:
    reference = blueprint.reference
    can_measure = reference is not None and programs.can_run(request, "measure_reference")
    reads = [sum(span.nbytes for span in set(part.spans)) for part in blueprint.parts]
    parts: dict[int, Step] = {}
    for number, (part, key) in enumerate(zip(blueprint.parts, part_keys, strict=True)):
        if part.rule and (number != reference or can_measure):
            read = reads[number] if part.model is None else blueprint.batches[part.model].nbytes
            path = step_path(request, part.rule, key, ".part")
            parts[number] = Step(part.rule, path, key, part.nbytes, part.label, number, [], read)
    yield from parts.values()
    for number, (batch, key) in enumerate(zip(blueprint.batches, batch_keys, strict=True)):
        if batch.rule is None:
            continue
        needs = [parts[each].name for each in batch.parts if each in parts]
        read = sum(reads[each] for each in batch.parts if each not in parts)
        path = step_path(request, batch.rule, key)
        files = Step(batch.rule, path, key, batch.nbytes, batch.label, number, needs, read)
        yield files
        if batch.dtype and reference in parts:
            # The key leaves the header out, so that another name is not measured again.
            key = digest_of(parts[reference].key, batch.dtype, [part_keys[n] for n in batch.parts])
            rule, needs = "measure_quality", [files.name, parts[reference].name]
            path = step_path(request, rule, key, ".json")
            yield Step(rule, path, key, 0, batch.label, number, needs, batch.nbytes)
