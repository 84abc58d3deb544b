"""Giving a linked output its name. This only renames, since the target is absent meanwhile."""

import json
import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from weightmill import events
from weightmill.errors import WeightmillError
from weightmill.store.atomic import remove
from weightmill.store.signatures import signature
from weightmill.targets import ENCODING_RULES
from weightmill.workflow.build import Build, beside
from weightmill.workflow.manifest import NAME, Manifest, read_typed, write_manifest
from weightmill.workflow.ownership import TIMESTAMP, keep_late_files, restore
from weightmill.workflow.plan import read_plan
from weightmill.workflow.step_files import point_at, point_at_output


def publish(build: Build, output: Path, threads: int) -> None:
    """It takes no lock, because it must not wait."""
    output, linked = build.output, build.steps / "linked"
    if (manifest := read_typed(linked / NAME, Manifest)) is None:
        raise WeightmillError(f"{linked} changed during the build. Run again.")
    _drop_other_verdicts(output, manifest.sha256)
    if output.is_symlink():
        output.unlink()
    keep_late_files(build, linked / output.name)
    # Provenance first: it is what shows an output to be ours.
    for name in (f"{output.name}.provenance.json", output.name, f"{output.name}.sha256"):
        if (linked / name).exists():
            os.replace(linked / name, output.with_name(name))
    _tidy_steps(build, manifest)
    for line in (f"{build.request.shown}: {manifest.summary}", *manifest.closing):
        events.say("result", line, output=build.request.shown)


def _tidy_steps(build: Build, manifest: Manifest) -> None:
    """The steps hold no second copy, and the manifest gets the signatures that this leaves."""
    plan = read_plan(build)
    if (build.steps / "unkept").exists() and not build.target.is_folder:
        for rule in ENCODING_RULES:  # lists of parts that are gone
            remove(build.steps / f"{rule}.sha256")
    for name in ("linked", "previous", "unkept", *(plan.by_key[key].name for key in plan.batches)):
        remove(build.steps / name)
    files = dict(manifest.files)
    for name, was in files.items():
        if (now := signature(build.output.parent / name)) and now[:3] == was.signature[:3]:
            files[name] = replace(was, signature=now)  # Links and renames have moved its ctime.
    for key, names in manifest.batches.items():
        point_at_output(build, plan.by_key[key], {name: files[name] for name in names})
    for step in plan.steps:
        if not (build.steps / step.name).exists():
            point_at(build.steps / step.name, None)
    write_manifest(build, replace(manifest, files=files))


def settle(build: Build, removes_timestamp: bool) -> bool:
    """At the end of a run, note how Snakemake touched what it published. False if it did not.

    It touches the manifest last, so a later ctime is someone's write.
    """
    restore(build)
    manifest, touched = read_typed(build.steps / NAME, Manifest), signature(build.steps / NAME)
    if not (manifest and touched and manifest.run == build.request.run):
        return False
    files = dict(manifest.files)
    for name, was in files.items():
        now = signature(build.output.parent / name)
        if now and now[:2] == was.signature[:2] and now[3] <= touched[2] and "/" not in name:
            files[name] = replace(was, signature=now)
    write_manifest(build, replace(manifest, files=files))
    if removes_timestamp and (stamp := signature(build.output / TIMESTAMP)):
        (build.output / TIMESTAMP).unlink()  # or it would be uploaded with the folder
        os.utime(build.output, ns=(stamp[2], stamp[2]))
    return True


def _drop_other_verdicts(output: Path, sha256: str) -> None:
    """A verdict on other bytes must not stand beside these."""
    for ending in (".verify.json", ".verify.failed.json"):
        with suppress(OSError, ValueError, KeyError, TypeError):
            if json.loads(beside(output, ending).read_bytes())["sha256"] == sha256:
                continue
        beside(output, ending).unlink(missing_ok=True)
