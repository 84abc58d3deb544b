"""Giving each part its key, and listing those that nobody has made yet."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from weightmill.store.blueprint import Blueprint, Span, outline
from weightmill.store.digests import digest_file, digest_of
from weightmill.store.link import sha256_of
from weightmill.store.parts import find_part
from weightmill.store.retiring import release_pages
from weightmill.store.signatures import Signature, check_unchanged, signature
from weightmill.targets import needs_llama_quantize
from weightmill.workflow.build import Build
from weightmill.workflow.disk import check_room
from weightmill.workflow.hashing import hash_tensors, signature_of
from weightmill.workflow.inventory import Inventory
from weightmill.workflow.provenance import describe_inputs
from weightmill.workflow.receipts import WHOLE, Receipt, inside, read_receipt, strays
from weightmill.workflow.staging import staged_files
from weightmill.workflow.tickets import Plan, Ticket


def plan_parts(build: Build, threads: int = 1) -> dict[str, Any]:
    blueprint: Blueprint = build.load("blueprint")
    inventory: Inventory = build.load("inventory")
    signatures = {path: signature_of(inventory, path) for path in inventory.extents}
    check_unchanged(signatures)
    if len(inventory.batches) == 1:
        hash_tensors(build, 0, threads)
    digests = {}
    for path, extents in inventory.extents.items():
        found = digest_file(build.cache, path, signatures[path], extents)
        digests.update({Span(path, *extent): found[extent] for extent in extents})
    build.save("inputs", describe_inputs(inventory, blueprint.names, digests))

    tickets = _tickets(blueprint, digests, signatures)
    key = _output_key(build, blueprint, tickets, digests)
    old = None if build.request.force else read_receipt(build.request.receipt)
    intact = _intact_files(build, old, key) if old else {}
    batches = old.batches if old else {}
    kept = {key: names for key, names in batches.items() if all(name in intact for name in names)}
    is_published = (
        old is not None and old.key == key and intact == old.files and not strays(old, build.output)
    )
    jobs = [] if is_published else _jobs(build, blueprint, tickets, kept)
    encoded = {job["number"] for job in jobs if job["rule"] != "assemble_files"}
    if not is_published:
        _check_room(build, blueprint, jobs, encoded)
        release_pages(build.output)
    plan = Plan(key, tickets, signatures, intact, kept, is_published, len(tickets) - len(encoded))
    build.save("plan", plan)
    for job in jobs:
        build.save(f"ticket-{job['number']}", tickets[job["number"]])
    size = 0 if is_published else blueprint.nbytes
    return {"jobs": [_claim(build, job, tickets[job["number"]]) for job in jobs], "bytes": size}


def _tickets(
    blueprint: Blueprint, digests: Mapping[Span, str], signatures: Mapping[str, Signature]
) -> list[Ticket]:
    tickets = []
    for part in blueprint.parts:
        key = digest_of(part.template, [digests[span] for span in part.spans])
        files_key = digest_of(key, part.files_template, [digests[span] for span in part.copied])
        read = {span.path: signatures[span.path] for span in (*part.spans, *part.copied)}
        tickets.append(Ticket(part.label, key, files_key, part.nbytes, read))
    return tickets


def _output_key(
    build: Build, blueprint: Blueprint, tickets: list[Ticket], digests: Mapping[Span, str]
) -> str:
    request = build.request
    return digest_of(
        [ticket.files_key for ticket in tickets],
        outline(blueprint.segments),
        [
            digests[segment] if isinstance(segment, Span) else segment.part
            for segment in blueprint.segments
            if not isinstance(segment, bytes)
        ],
        [(name, outline([data])) for name, data in sorted(blueprint.small_files.items())],
        # The fingerprint names llama-quantize's build, and the type that it is to make.
        request.fingerprint if needs_llama_quantize(build.target, request.settings) else None,
    )


def _intact_files(build: Build, old: Receipt, key: str) -> dict[str, str]:
    if WHOLE in old.files and old.key != key:
        return {}
    intact = {}
    for name, sha256 in old.files.items():
        path = inside(build.output, name)
        now, then = signature(path), old.signatures[name]
        if now is None or then is None or now[1] != then[1] or not os.path.isfile(path):
            continue
        if now == then or sha256_of(Path(path)) == sha256:
            intact[name] = sha256
    return intact


def _jobs(
    build: Build, blueprint: Blueprint, tickets: list[Ticket], kept: Mapping[str, list[str]]
) -> list[dict[str, Any]]:
    jobs = []
    force, is_folder = build.request.force, build.target.is_folder
    for number, (part, ticket) in enumerate(zip(blueprint.parts, tickets, strict=True)):
        if is_folder and (ticket.files_key in kept or staged_files(build, ticket.files_key)):
            continue
        is_cached = not force and part.nbytes + len(part.spans) > 0
        is_cached = is_cached and find_part(build.parts, ticket.key) is not None
        if is_folder or not is_cached:
            rule = "assemble_files" if is_cached else part.rule
            written = part.files_nbytes + (0 if is_cached else part.nbytes)
            read = sum(span.nbytes for span in set(part.spans))
            jobs.append({"number": number, "rule": rule, "read": read, "written": written})
    return jobs


def _claim(build: Build, job: dict[str, Any], ticket: Ticket) -> dict[str, Any]:
    """Models of one run that need the same part wait for one job: the first to claim it."""
    path = f"{build.folder}/{job['rule']}/{job['number']}.done"
    if build.request.settings.keep_parts and not build.target.is_folder:
        claim = build.run_folder / f"claim-{digest_of(str(build.cache.root), ticket.key)}"
        try:
            claim.symlink_to(path)
        except FileExistsError:
            path = os.readlink(claim)
    return job | {"path": path, "label": ticket.label}


def _check_room(
    build: Build, blueprint: Blueprint, jobs: list[dict[str, Any]], encoded: set[int]
) -> None:
    parts = [blueprint.parts[number].nbytes for number in encoded]
    if build.target.is_folder:
        output = sum(blueprint.parts[job["number"]].files_nbytes for job in jobs)
    else:
        output = blueprint.nbytes
    # Parts that are not kept are removed as they are used.
    cached = sum(parts) if build.request.settings.keep_parts else max(parts, default=0)
    check_room([(build.output.parent, output), (build.parts.root, cached)])
