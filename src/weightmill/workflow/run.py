"""One run of the workflow: which targets are stale, and what each rule's job must wait for."""

import os
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from weightmill import events
from weightmill.configuration.models import Model, Models
from weightmill.errors import WeightmillError
from weightmill.store.checksums import parse_checksums
from weightmill.store.digests import digest_of
from weightmill.store.signatures import signature
from weightmill.targets import TARGETS, prerequisites, verified_with
from weightmill.workflow import locks, verdict, worker
from weightmill.workflow import manifest as manifests
from weightmill.workflow.build import Build, Request, lies_in, state_of
from weightmill.workflow.manifest import DAMAGED, Manifest, why_stale
from weightmill.workflow.ownership import restore
from weightmill.workflow.plan import plan_in
from weightmill.workflow.producers import can_be_input, made_by_rules
from weightmill.workflow.stamps import stamp
from weightmill.workflow.verdict import PASSED
from weightmill.workflow_files import STATE

# Snakemake cannot take back its word that later rules must run. So up to this many touched bytes
# are hashed before the DAG is built, when the later rules are a user's own.
MOST_BYTES_HASHED_EARLY = 16 << 30


@dataclass(frozen=True)
class Host:
    """What Snakemake has been asked. It is not known until the Snakefile has been parsed."""

    executes: bool = True  # jobs will really run
    looks_back: bool = False  # the DAG is only to be shown, as in a report
    is_imported: bool = False
    uses_conda: bool = False
    is_local: bool = True
    forces: Callable[[str], bool] = lambda path: False  # whether it is to be made regardless
    is_made: Callable[[str], bool] = lambda path: False  # whether any rule has it as an output
    outputs: Sequence[str] = ()  # with their wildcards, of all rules that read no target of ours
    has_jobs: bool = True  # whether they are processes, which need locks and a worker


@dataclass
class Status:
    build: Build
    reasons: list[str]  # why the target is stale
    is_planned: bool  # whether its plan.json is that of the request
    upstream: dict[str, "Status"]  # by role, our own targets that it reads
    made: list[str]  # the inputs that rules make, ours or the user's
    plain: list[str]  # the other local inputs
    is_wanted: bool = False  # whether the run needs the target itself, and not just a step of it
    has_new_plan: bool = False  # whether this run's `plan_sheet` has planned it
    is_unverified: bool = False

    @property
    def is_built(self) -> bool:
        return self.is_wanted and bool(self.reasons)


class Run:
    def __init__(self, models: Models, folders: str, host: Callable[[], Host]) -> None:
        """`folders` is the regular expression of the folders that our rules match."""
        self.models, self.folders, self.host = models, folders, host
        self.shows_dag = False
        self.name = os.urandom(8).hex()
        self.stamps = STATE / "stamps" / digest_of(folders)[:8]
        self.statuses: dict[Path, Status] = {}  # by state folder
        self._stamped: dict[str, tuple[str, bool]] = {}
        self._said: set[str] = set()
        self._visiting: list[Path] = []
        self._holds_output: dict[str, bool] = {}  # for each path, or else it is an output

    def status(self, folder: str, target: str) -> Status:
        state = state_of(folder, target)
        if state not in self.statuses:
            self._visiting.append(state)
            self.statuses[state] = self._assess(self._model(folder, target), folder, target)
            self._visiting.pop()
        if (shown := self.statuses[state].build.request.shown) != folder + target:
            raise WeightmillError(f"{shown} and {folder}{target} are one output. Spell it one way.")
        return self.statuses[state]

    def plan_stamp(self, folder: str, target: str) -> str:
        """A target that is wanted is planned afresh, and one step of it only if the plan is old."""
        status = self.status(folder, target)
        is_stale = not status.is_planned and bool(
            status.reasons or (status.build.steps / "plan.json").exists()
        )
        return self.stamp(status.build, "plan", status.reasons or ["no plan"] if is_stale else [])

    def want(self, folder: str, target: str) -> list[str]:
        """Have a stale target built. Returns the stamp for its link, if that needs one."""
        status, host = self.status(folder, target), self.host()
        build = status.build
        if not status.reasons:
            if host.executes and not (status.is_planned or status.is_wanted):
                (build.steps / "plan.json").unlink(missing_ok=True)  # It is made again if needed.
            status.is_wanted = True
            self.stamp(build, "plan", [])
            return []
        status.is_wanted = True
        verb = "building" if host.executes else "would be built"
        self._say(f"{build.request.shown}: {verb} ({'; '.join(status.reasons)})")
        if host.looks_back and not status.is_planned and self.shows_dag:
            plan = f"{build.request.shown}.steps/plan.json"
            self._say(f"To see the conversion rules of {target} too, build {plan} first.", None)
        if status.has_new_plan or (status.is_planned and not host.executes):
            return [self.stamp(build, "link", status.reasons)]
        self.stamp(build, "plan", status.reasons)
        return []

    def streamed_plans(self) -> list[str]:
        """Those of the targets that this run builds with keep_source=false."""
        requests = (status.build.request for status in self.statuses.values() if status.is_built)
        return [
            f"{each.shown}.steps/plan.json" for each in requests if not each.settings.keep_source
        ]

    def list_stamp(self, folder: str, target: str, rule: str) -> str:
        """`<rule>.sha256` is stale when a file that it lists has gone or changed."""
        build = self.status(folder, target).build
        made = signature(sums := build.steps / f"{rule}.sha256")
        listed = (
            [signature(build.steps / name) for name in parse_checksums(sums.read_bytes())]
            if made
            else []
        )
        is_current = made and listed and all(now and now[3] <= made[3] for now in listed)
        return self.stamp(build, rule, [] if is_current else ["its files changed"])

    def verdict_stamp(self, folder: str, target: str) -> str:
        status, host = self.status(folder, target), self.host()
        if status.build.request.verification is None:
            shown = status.build.request.shown + PASSED
            request = replace(
                status.build.request,
                verification=verdict.verification_of(status.build),
                forces_verification=host.forces(shown),
            )
            status.build = status.build.ask(request)
            if host.executes:
                status.build.save_request()
            status.is_unverified = (
                request.forces_verification
                or any(self.status(folder, name).reasons for name in verified_with(target))
                or not verdict.is_verified(status.build)
            )
            if not status.is_unverified:
                self._say(f"{shown}: up to date", "current")
            elif not host.executes:
                self._say(f"{shown}: to be verified")
        return self.stamp(status.build, "verify", ["to be verified"] * status.is_unverified)

    @cached_property
    def _rows(self) -> set[int]:
        with suppress(WeightmillError):
            return set(map(id, self.models.rows if self.models.sheet.exists() else ()))
        return set()

    def _is_known(self, model: Model) -> bool:
        return model is self.models.main or id(model) in self._rows

    def _model(self, folder: str, target: str) -> Model:
        model, path = self.models.at(folder), os.path.abspath(folder)
        is_misnamed = model.refusal and Path(model.folder).name != Path(path).name
        if is_misnamed or not self._is_known(model):
            raise WeightmillError(model.refusal)
        for each, holds_output in ((path, True), (os.path.join(path, target), False)):
            if self._holds_output.setdefault(each, holds_output) != holds_output:
                raise WeightmillError(
                    f"{each} is both a target and a row's folder. Rename the row."
                )
        return model

    def _assess(self, model: Model, folder: str, target: str) -> Status:
        host, shown = self.host(), folder + target
        request = Request(
            target,
            shown,
            os.path.abspath(shown),
            model.settings,
            manifests.code_of_outputs(host.uses_conda),
            self.name,
            model.refusal,
            host.forces(shown),
            host.uses_conda,
            host.is_local,
        )
        status = Status(Build(state_of(folder, target)).ask(request), [], False, {}, [], [])
        absent = self._find_inputs(status, folder)
        build = status.build
        if host.executes:
            if host.has_jobs:
                locks.lock_output_folder(self.models.output_dir.resolve())
            restore(build)
            build.save_request()
        manifest = manifests.read_manifest(build)
        reasons = [
            f"the {role} is rebuilt"
            for role, it in status.upstream.items()
            if it.reasons and manifest
        ]
        reasons += why_stale(manifest, build, absent)
        if manifest and reasons and (same := self._unchanged(build, manifest, reasons, absent)):
            manifest, reasons = same, []
            if host.executes:
                manifests.write_manifest(build, same)
        status.reasons = reasons
        status.is_planned = _is_planned(build, absent) and not any(
            it.reasons for it in status.upstream.values()
        )
        if model.uses_example:
            self._say(f"{shown}: no source is set, so this is the embedded example")
        if reasons and host.executes:
            _check_writable(build)
        if host.executes and host.has_jobs and (reasons or status.made):
            locks.lease(build.request.settings.cache_dir)
            worker.serve_this_process(lambda: worker.start([target]))
        if manifest and not reasons and len(status.made) == len(status.upstream):
            for line in (f"{shown}: up to date, sha256 {manifest.sha256}", *manifest.closing):
                self._say(line, "current")
        return status

    def _unchanged(
        self, build: Build, manifest: Manifest, reasons: list[str], absent: list[str]
    ) -> Manifest | None:
        """The manifest with new signatures, if files that were touched have their old content."""
        host, changed = self.host(), manifests.changed_inputs(manifest, build)
        is_touched = {*reasons} == {f"the {role} changed" for role in changed.values()}
        size = sum(known[1] for known in map(signature, changed) if known)
        if host.is_imported and host.executes and is_touched and size <= MOST_BYTES_HASHED_EARLY:
            from weightmill.workflow.planning import renewed

            manifest = renewed(build, manifest) or manifest
            reasons = why_stale(manifest, build, absent)
        if reasons == [DAMAGED]:
            manifest = manifests.rehashed(manifest, build)
            reasons = why_stale(manifest, build, absent)
        return None if reasons else manifest

    def _find_inputs(self, status: Status, folder: str) -> list[str]:
        """Fill in what the target reads. Returns the roles whose rule has left no file."""
        host, build, absent = self.host(), status.build, []
        if build.request.refusal:
            return []
        settings, first = (
            build.request.settings,
            prerequisites(build.target, build.request.settings),
        )
        paths: dict[str, Any] = {}
        for role in (*build.target.inputs, *build.target.files):
            value = getattr(settings, role)
            if value is None or (role in build.target.files and not os.path.isabs(value)):
                continue
            matched = made_by_rules(value, host.is_made, host.outputs)
            made = [path for path in matched if not self._is_ours(path)]
            for path in matched:
                if path not in made and (upstream := self._upstream(path, value)):
                    made.append(upstream.build.request.shown)
                    status.upstream[role] = upstream
            if made:
                paths[role] = os.path.abspath(
                    value
                )  # One that is yet to be made looks like a hub id.
                status.made += made
                absent += [] if any(map(os.path.exists, made)) else [role]
            elif not matched and can_be_input(value):
                status.plain.append(value)
        for role, name in first.items():
            paths[role], status.upstream[role] = (
                os.path.abspath(folder + name),
                self.status(folder, name),
            )
            status.made.append(f"{{folder}}{name}")
        status.build = build.ask(replace(build.request, settings=replace(settings, **paths)))
        return absent

    def _is_ours(self, path: str) -> bool:
        """Whether this workflow's own rules match the path."""
        folder, name = os.path.split(path.rstrip("/"))
        return name in TARGETS and bool(re.fullmatch(self.folders, os.path.join(folder, "")))

    def _upstream(self, path: str, value: str) -> Status | None:
        """None if this run's settings do not say how to make that output. It is then only read."""
        folder, target = os.path.split(path.rstrip("/"))
        model, state = self.models.at(folder), state_of(folder, target)
        own = [
            getattr(model.settings, role)
            for role in (*TARGETS[target].inputs, *TARGETS[target].files)
        ]
        if (
            not self._is_known(model)
            or state in self._visiting
            or any(each and lies_in(each, path) for each in own)
            or (model.uses_example and os.path.exists(value))
            or (target in ("imatrix.gguf", "calibration") and model.settings.calibration is None)
        ):
            return None
        return self.statuses.get(state) or self.status(model.folder, target)

    def stamp(self, build: Build, what: str, reasons: Sequence[str]) -> str:
        """The first to ask decides, except that a wanted target's plan may yet become stale."""
        name, executes = f"{what}-{digest_of(str(build.state))[:16]}", self.host().executes
        path, is_stale = self._stamped.get(name, ("", False))
        if not path or (reasons and not is_stale and executes and self._is_wanted(build)):
            # A run in progress may be reading the real one.
            file = self.stamps / f"{'dry-' * bool(reasons and not executes)}{name}" / "stamp"
            if executes or reasons or not file.exists():
                stamp(file, "; ".join(reasons))
            self._stamped[name] = str(file), bool(reasons)
        return self._stamped[name][0]

    def _is_wanted(self, build: Build) -> bool:
        return build.state in self.statuses and self.statuses[build.state].is_built

    def _say(self, text: str, kind: events.Kind | None = "note") -> None:
        if not (kind and self.host().looks_back) and text not in self._said:
            self._said.add(text)
            events.post(kind or "note", text)
            print(text, file=sys.stderr, flush=True)


def _is_planned(build: Build, absent: list[str]) -> bool:
    plan = plan_in(build.steps)
    if plan is None or why_stale(plan.manifest, build, absent):
        return False
    # Another working folder may have planned it, and then has the work of its steps.
    has_work = (build.state / "planned.json").exists() and build.load(
        "planned"
    ) == plan.manifest.run
    return has_work and all(signature(path) == was for path, was in plan.signatures.items())


def _check_writable(build: Build) -> None:
    """Snakemake would stop here too, without a remedy."""
    folder = next(parent for parent in build.output.parents if parent.exists())
    paths = (folder, build.output, build.steps)
    if any(path.exists() and not os.access(path, os.W_OK) for path in paths):
        raise WeightmillError(
            f"{build.request.shown} is out of date, and it or its folder is read-only. Make it "
            "writable, or set another output_dir."
        )
