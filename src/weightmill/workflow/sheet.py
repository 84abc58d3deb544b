"""The sheet of models in a run: what its summary waits for, and what it says of a failure."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from weightmill import events
from weightmill.errors import WeightmillError
from weightmill.targets import SUMMARY
from weightmill.verification.tools import CHECKS
from weightmill.workflow import summary, verdict
from weightmill.workflow.build import Build, state_of
from weightmill.workflow.plan import plan_in
from weightmill.workflow.run import Run, Status
from weightmill.workflow.verdict import PASSED

# Snakemake goes over the whole DAG after each checkpoint, so from this many on they are one.
MANY_TARGETS = 8
STOPPED = "The run stopped first. --keep-going builds all that can be built."


class Sheet:
    def __init__(self, run: Run, folder: str) -> None:
        if (model := run.models.at(folder)) is not run.models.main:
            raise WeightmillError(model.refusal or f"{SUMMARY} is not a target of one row.")
        self.run, self.path = run, Path(folder + SUMMARY)
        if self.path.exists() and not (self.path.is_file() and summary.is_ours(self.path)):
            raise WeightmillError(f"{self.path} is not a summary that weightmill wrote. Move it.")
        self.lines: list[summary.Line] = []
        self.statuses: list[Status] = []
        self.inputs: list[str] = []  # those below `folder` start with its wildcard
        for row in run.models.rows:
            inner = row.folder.removeprefix(run.models.main.folder)
            for target in row.settings.targets:
                self.lines.append([row.name, folder + inner + target])
                self.statuses.append(run.status(folder + inner, target))
                if is_verified := row.settings.verify and target in CHECKS:
                    run.verdict_stamp(folder + inner, target)
                self.inputs.append(f"{{folder}}{inner}{target}{PASSED if is_verified else ''}")
        self.build = build = Build(state_of(folder, SUMMARY))
        self.stamp = run.stamp(build, "summary", ["a row changed"] * self._is_stale())
        free = [each for each in self.statuses if each.reasons and not each.made]
        free = [each for each in free if not (each.build.request.force or each.is_wanted)]
        self.planned_together = free if run.host().executes and len(free) >= MANY_TARGETS else []
        if run.host().executes:
            build.save("lines", self.lines)
            build.save("targets", [str(each.build.state) for each in self.planned_together])
            (run.stamps / build.state.parent.name / "planned.json").unlink(missing_ok=True)

    def _is_stale(self) -> bool:
        if self.run.host().forces(str(self.path)) or not self.path.exists():
            return True
        if any(each.reasons or each.is_unverified for each in self.statuses):
            return True
        return self.path.read_bytes() != summary.table(self.lines, {}, {})

    def take_plans(self) -> None:
        """A row that `plan_sheet` could not plan gets a job of its own, which names the cause."""
        for status in self.planned_together:
            plan = plan_in(status.build.steps)
            if plan and plan.manifest.run == self.run.name and not status.is_wanted:
                status.is_planned = status.has_new_plan = True

    def summarize_failure(self, found: Sequence[events.Event]) -> None:
        """A summary stands, with each row's result or the cause of its failure."""
        made = {event["output"] for event in found if event["kind"] == "result"}
        errors: dict[str, dict[str, None]] = {}
        for event in found:
            if event["kind"] == "error":
                errors.setdefault(event.get("output", ""), {})[event["text"]] = None
        unbuilt, unverified = {}, {}
        for (_, output), status in zip(self.lines, self.statuses, strict=True):
            shown, cause = status.build.request.shown, _cause(status, errors)
            if status.reasons and shown not in made:
                unbuilt[output] = cause or STOPPED
            elif status.is_unverified and shown + PASSED not in made:
                has_failed = cause and os.path.exists(shown + verdict.FAILED)
                unverified[output] = ("failed" if has_failed else "not run", cause or STOPPED)
        with suppress(OSError):
            summary.write_summary(self.path, self.lines, unbuilt, unverified)


def _cause(status: Status, errors: dict[str, dict[str, None]]) -> str:
    request = status.build.request
    if own := " ".join(errors.get(request.shown, ())) or request.refusal:
        return own
    causes = {role: _cause(each, errors) for role, each in status.upstream.items() if each.reasons}
    return " ".join(f"Its {role} was not built: {cause}" for role, cause in causes.items() if cause)
