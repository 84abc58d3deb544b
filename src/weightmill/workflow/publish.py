"""Giving a finished output its name, its checksum and its provenance."""

import json
import os
from pathlib import Path

from weightmill.errors import WeightmillError
from weightmill.progress import human_size
from weightmill.store.atomic import remove, write_bytes
from weightmill.store.checksums import SUMS, checksum_line
from weightmill.store.retiring import freed_in_background
from weightmill.store.signatures import changed_during_build, signature
from weightmill.workflow.build import Build, beside
from weightmill.workflow.provenance import document
from weightmill.workflow.receipts import WHOLE, Receipt, inside, state, write_receipt
from weightmill.workflow.staging import Linked
from weightmill.workflow.tickets import Plan


def publish(build: Build) -> None:
    plan: Plan | None = build.note("plan")
    if plan is None:  # The output is up to date, and Snakemake recalls that a run was killed here.
        return
    linked: Linked = build.load("linked")
    watched: dict[str, str] = build.load("inventory").watched
    output, headers_only = build.output, not build.target.has_weights
    for path, was in watched.items():
        if not os.path.isdir(path) and state(path, headers_only) != was:
            raise changed_during_build(path)

    sha256 = linked.files[SUMS if build.target.is_folder else WHOLE]
    size = sum(os.path.getsize(inside(linked.path or output, name)) for name in linked.files)
    sidecars = {
        ".provenance.json": document(build, build.load("inputs"), sha256, size, linked.tools)
    }
    if not build.target.is_folder:
        sidecars[".sha256"] = checksum_line(sha256, output.name)
    # Everything is written before anything is renamed, so a full disk changes nothing.
    build.staging.mkdir(exist_ok=True)
    for ending, data in sidecars.items():
        write_bytes(build.staging / f"sidecar{ending}", data)
    _refuse_if_superseded(build)
    if linked.path is not None:
        for ending in sidecars:
            beside(output, ending).unlink(missing_ok=True)
        _drop_other_verdicts(output, sha256)
        _replace(build, linked.path)
    for ending in sidecars:
        os.replace(build.staging / f"sidecar{ending}", beside(output, ending))
    remove(build.staging)

    signatures = {name: signature(inside(output, name)) for name in linked.files}
    receipt = Receipt(
        *(build.request.shown, build.request.fingerprint, watched, headers_only, plan.key, sha256),
        *(linked.files, linked.batches, linked.tools, build.run_folder.name, signatures),
    )
    write_receipt(build.request.receipt, receipt)
    checksum = f"{SUMS} has sha256" if build.target.is_folder else "sha256"
    build.save(
        "published",
        f"{build.request.shown}: {human_size(size)} ({size:,} bytes), {checksum} {sha256}, "
        f"{plan.reused} of {len(plan.tickets)} parts reused",
    )


def _refuse_if_superseded(build: Build) -> None:
    """A job can outlive a run that was killed, and must not publish over a later one."""
    latest = build.run_folder.parent / "latest"
    if latest.exists() and latest.read_text() != build.run_folder.name:
        raise WeightmillError("A later run has taken over this folder.")


def _replace(build: Build, new: Path) -> None:
    if os.path.lexists(build.output) and (build.target.is_folder or build.output.is_dir()):
        remove(build.staging / "previous")
        os.rename(build.output, build.staging / "previous")
    with freed_in_background(build.output):
        os.replace(new, build.output)


def _drop_other_verdicts(output: Path, sha256: str) -> None:
    """A verdict on other bytes must not stand beside these."""
    for ending in (".verify.json", ".verify.failed.json"):
        try:
            if json.loads(beside(output, ending).read_bytes())["sha256"] == sha256:
                continue
        except (OSError, ValueError, KeyError, TypeError):
            pass
        beside(output, ending).unlink(missing_ok=True)
