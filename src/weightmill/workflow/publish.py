"""Giving a linked output its name. Snakemake has removed the old one, so this only renames."""

import json
import os
import sys
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from weightmill import events
from weightmill.errors import WeightmillError
from weightmill.store.atomic import remove, replacing, write_record
from weightmill.store.checksums import parse_checksums
from weightmill.store.signatures import signature
from weightmill.targets import ENCODING_RULES
from weightmill.workflow import receipt as receipts
from weightmill.workflow.build import Build, beside
from weightmill.workflow.plan import read_plan


def publish(build: Build) -> None:
    output, linked = build.output, build.steps / "linked"
    receipt = receipts.read_receipt(linked / receipts.NAME)
    if receipt is None:
        raise WeightmillError(f"{linked} changed during the build. Run again.")
    _drop_other_verdicts(output, receipt.sha256)
    if output.is_dir():
        output.rename(linked / "previous")
    # Provenance first: it is what shows an output to be ours.
    for name in (f"{output.name}.provenance.json", output.name, f"{output.name}.sha256"):
        if (linked / name).exists():
            os.replace(linked / name, output.with_name(name))
    remove(linked)
    _tidy_steps(build)
    signatures = {name: signature(output.parent / name) for name in receipt.names}
    published = replace(receipt, signatures=signatures, time_ns=time.time_ns())
    write_record(receipts.receipt_of(output), vars(published))
    line = f"{build.request.shown}: {receipt.summary}"
    if not events.post("result", line, output=build.request.shown):
        print(line, file=sys.stderr, flush=True)


def _tidy_steps(build: Build) -> None:
    """The steps hold no second copy: a folder's become links to its files, and unkept parts go."""
    if (build.steps / "unkept").exists() and not build.target.is_folder:
        for rule in ENCODING_RULES:  # lists of parts that are gone
            remove(build.steps / f"{rule}.sha256")
    remove(build.steps / "unkept")
    for step in read_plan(build.steps).steps:
        path = build.steps / step.name
        if step.is_folder:
            sums = beside(path, ".sha256")
            for name in parse_checksums(sums.read_bytes()):
                file, published = build.steps / name, build.output / name.partition("/")[2]
                # Without links, the copy stays.
                with suppress(OSError), replacing(file) as temporary:
                    temporary.symlink_to(os.path.relpath(published, file.parent))
        elif path.is_symlink() and not path.exists():
            path.unlink(missing_ok=True)
            beside(path, ".xxh3").unlink(missing_ok=True)


def _drop_other_verdicts(output: Path, sha256: str) -> None:
    """A verdict on other bytes must not stand beside these."""
    for ending in (".verify.json", ".verify.failed.json"):
        with suppress(OSError, ValueError, KeyError, TypeError):
            if json.loads(beside(output, ending).read_bytes())["sha256"] == sha256:
                continue
        beside(output, ending).unlink(missing_ok=True)
