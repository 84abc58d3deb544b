"""One run of the workflow: what the rules' input functions answer."""

import os
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from weightmill import events
from weightmill.configuration.models import Model, Models
from weightmill.configuration.sheet import YIELDING_TARGETS
from weightmill.errors import WeightmillError
from weightmill.settings import Settings
from weightmill.store.atomic import write_record
from weightmill.store.checksums import parse_checksums
from weightmill.store.signatures import signature
from weightmill.targets import SUMMARY, TARGETS, needs_calibration, verified_with
from weightmill.workflow import fingerprint, locks, orders, staleness, summary
from weightmill.workflow.build import Request, beside, lies_in, state_of
from weightmill.workflow.ownership import check_ours
from weightmill.workflow.producers import can_be_input, made_by_rules
from weightmill.workflow.receipt import read_receipt, receipt_of, renew
from weightmill.workflow.verdict import PASSED, is_verified

# Snakemake cannot take back its word that later rules must run. So up to this many touched bytes
# are hashed before the DAG is built, when the later rules are a user's own.
MOST_BYTES_HASHED_EARLY = 16 << 30
STOPPED = "The run stopped first. --keep-going builds all that can be built."


@dataclass(frozen=True)
class Host:
    """What Snakemake has been asked. It is not known until the Snakefile has been parsed."""

    executes: bool  # jobs will really run
    looks_back: bool  # the DAG is only to be shown, as in a report
    is_imported: bool
    uses_conda: bool
    forces: Callable[[str], bool]  # whether the file at a path is to be made again regardless
    is_made: Callable[[str], bool]  # whether any rule has the path as an output
    outputs: Sequence[str]  # with their wildcards, of all rules that read no target of ours
    ancient: Callable[[str], str]


@dataclass(frozen=True)
class Standing:
    request: Request
    is_current: bool
    is_planned_again: bool
    waits_for: list[str]  # the roles of inputs that this run makes again
    inputs: list[str]  # of the plan
    held: list[str]  # those that rules make. Later jobs read them too, so a temp() one must stay


@dataclass
class _Inputs:
    settings: Settings
    made: list[str] = field(default_factory=list)  # the paths that rules make
    plain: list[str] = field(default_factory=list)
    rebuilt: list[str] = field(default_factory=list)  # the roles that this run makes again
    absent: list[str] = field(default_factory=list)  # and those whose rule has left no file
    is_others: bool = False  # whether a rule that is not ours makes one, and so may yet change it


class Run:
    def __init__(self, models: Models, folders: str, host: Callable[[], Host]) -> None:
        """`folders` is the regular expression of the folders that our rules match."""
        self.models, self.folders, self.host = models, folders, host
        self.standings: dict[Path, Standing] = {}  # by state folder
        self.verdicts: dict[Path, tuple[bool, str]] = {}  # whether each is stale, and its order
        self.orders: dict[Path, str] = {}
        self.summary: tuple[str, list[summary.Line]] | None = None
        self._visiting: list[Path] = []

    def standing(self, folder: str, target: str) -> Standing:
        state = state_of(folder, target)
        if state not in self.standings:
            self._visiting.append(state)
            self.standings[state] = self._assess(self._model(folder, target), folder, target)
            self._visiting.pop()
        if (shown := self.standings[state].request.shown) != folder + target:
            raise WeightmillError(f"{shown} and {folder}{target} are one output. Spell it one way.")
        return self.standings[state]

    def link_order(self, folder: str, target: str) -> str:
        standing, path = self.standing(folder, target), state_of(folder, target) / "link"
        if not (standing.is_current or standing.is_planned_again or path in self.orders):
            self._announce(folder + target, "not finished yet")
        return self._order(path, None, not standing.is_current)

    def holds_foreign_files(self, folder: str, target: str) -> bool:
        try:
            check_ours(self.standing(folder, target).request)
        except WeightmillError:
            return True
        return False

    def list_order(self, folder: str, target: str, rule: str) -> str:
        """`<rule>.sha256` is stale when a file that it lists has gone or changed."""
        sums = Path(f"{folder}{target}.steps/{rule}.sha256")
        made = signature(sums)
        names = parse_checksums(sums.read_bytes()) if made else {}
        listed = [signature(sums.parent / name) for name in names]
        is_stale = not (made and listed and all(now and now[3] <= made[3] for now in listed))
        return self._order(state_of(folder, target) / rule, None, is_stale)

    def verdict(self, folder: str, target: str) -> tuple[bool, str]:
        state, host = state_of(folder, target), self.host()
        if state not in self.verdicts:
            others = [self.standing(folder, name) for name in verified_with(target)]
            request = self.standing(folder, target).request
            key = fingerprint.of_verdict(target, request.settings, host.uses_conda)
            force = host.forces(request.shown + PASSED)
            is_stale = force or not all(other.is_current for other in others)
            is_stale = is_stale or not is_verified(state, Path(request.path), key)
            order = self._order(state / "verify", {"fingerprint": key, "force": force}, is_stale)
            self.verdicts[state] = is_stale, order
            if is_stale and not host.executes:
                self._say(f"{request.shown}{PASSED}: to be verified")
            elif not is_stale:
                self._say(f"{request.shown}{PASSED}: up to date", "current")
        return self.verdicts[state]

    def sheet(self, folder: str) -> list[str]:
        """The summary's inputs. Paths below `folder` start with its wildcard."""
        if (model := self.models.at(folder)) is not self.models.main:
            raise WeightmillError(model.refusal or f"{SUMMARY} is not a target of one row.")
        path = Path(folder + SUMMARY)
        if path.exists() and not (path.is_file() and summary.is_ours(path)):
            raise WeightmillError(f"{path} is not a summary that weightmill wrote. Move it.")
        lines: list[summary.Line] = []
        inputs, is_stale = [], self.host().forces(str(path))
        for row in self.models.rows:
            inner = row.folder.removeprefix(self.models.main.folder)
            for target in row.settings.targets:
                lines.append([row.name, folder + inner + target])
                inputs.append(f"{{folder}}{inner}{target}{PASSED if row.settings.verify else ''}")
                is_stale |= not self.standing(folder + inner, target).is_current
                is_stale |= row.settings.verify and self.verdict(folder + inner, target)[0]
        is_stale = (
            is_stale or not path.exists() or path.read_bytes() != summary.table(lines, {}, {})
        )
        self.summary = str(path), lines
        return [*inputs, self._order(state_of(folder, SUMMARY) / "summary", lines, is_stale)]

    def summarize_failure(self, found: Sequence[events.Event]) -> None:
        """A summary stands, with each row's result or its error."""
        if self.summary is None:
            return
        path, lines = self.summary
        made = {event["output"] for event in found if event["kind"] == "result"}
        unbuilt, unverified = {}, {}
        for _, output in lines:
            state = state_of(*os.path.split(output))
            shown = self.standings[state].request.shown
            errors = {
                e["text"]: None for e in found if e["kind"] == "error" and e["output"] == shown
            }
            error = " ".join(errors)
            if not self.standings[state].is_current and shown not in made:
                waiting = [f"Its {role} was not built." for role in self.standings[state].waits_for]
                unbuilt[output] = error or " ".join(waiting) or STOPPED
            elif self.verdicts.get(state, (False,))[0] and shown + PASSED not in made:
                unverified[output] = ("failed", error) if error else ("not run", STOPPED)
        with suppress(OSError):
            summary.write_summary(Path(path), lines, unbuilt, unverified)

    def _model(self, folder: str, target: str) -> Model:
        model = self.models.at(folder)
        if model is not self.models.main and model not in self._rows():
            raise WeightmillError(model.refusal)
        is_yielding = model is self.models.main and target in YIELDING_TARGETS
        if is_yielding and any(row.name.lower() == target for row in self._rows()):
            raise WeightmillError(
                f"{folder}{target} is the folder of a row of {self.models.sheet}. Rename the row "
                "to build the target of that name."
            )
        return model

    def _rows(self) -> list[Model]:
        with suppress(WeightmillError):
            return self.models.rows if self.models.sheet.exists() else []
        return []

    def _assess(self, model: Model, folder: str, target: str) -> Standing:
        host, state, shown = self.host(), state_of(folder, target), folder + target
        if host.executes:
            locks.lock_output_folder(self.models.output_dir.resolve())
        inputs = self._inputs(model, folder, target)
        settings = inputs.settings
        request = Request(
            *(target, shown, os.path.abspath(shown), settings),
            fingerprint.of_output(TARGETS[target], settings, host.uses_conda),
            *(model.refusal, host.forces(shown), host.uses_conda),
        )
        output, seen = Path(request.path), staleness.read_seen(state)
        published = staleness.is_published(seen, output)
        if not published and host.is_imported and host.executes:  # A later rule may link to it.
            published = renew(output, MOST_BYTES_HASHED_EARLY) and staleness.is_published(
                seen, output
            )
        reasons = [f"the {role} is rebuilt" for role in inputs.rebuilt if seen]
        # Whether an input that a rule made must be made again is for Snakemake to say.
        excused = [f"the {role} changed" for role in inputs.absent if published]
        reasons += [
            why for why in staleness.reasons(request, seen, published) if why not in excused
        ]
        if model.refusal:
            reasons = ["its settings are refused"]
        elif seen and published and host.is_imported and self._is_touched(request, seen, reasons):
            reasons = []
        is_current = published and not reasons
        if model.uses_example:
            self._say(f"{shown}: no source is set, so this is the embedded example")
        if reasons:
            self._announce(shown, "; ".join(reasons))
        elif is_current and not inputs.is_others and (receipt := read_receipt(receipt_of(output))):
            self._say(f"{shown}: up to date, sha256 {receipt.sha256}", "current")
        if host.executes and not is_current:
            _check_writable(output, shown)
        if host.executes and (inputs.is_others or not is_current):
            locks.lease(settings.cache_dir)
        order = self._order(state / "request", request.as_json(), bool(reasons))
        held = list(map(host.ancient, inputs.made))
        return Standing(
            request,
            is_current,
            bool(reasons),
            inputs.rebuilt,
            [order, *inputs.made, *inputs.plain],
            held,
        )

    def _is_touched(self, request: Request, seen: staleness.Seen, reasons: list[str]) -> bool:
        """Whether the only reason is inputs that have new timestamps and their old content."""
        changed = staleness.changed_inputs(seen, request.target)
        if not changed or set(reasons) != {f"the {role} changed" for role in changed.values()}:
            return False
        size = sum(known[1] for known in map(signature, changed) if known)
        if size > MOST_BYTES_HASHED_EARLY or not self.host().executes:
            return False
        from weightmill.workflow.planning import seen_again

        if same := seen_again(request, seen):
            write_record(state_of(*os.path.split(request.shown)) / staleness.NAME, vars(same))
        return same is not None

    def _inputs(self, model: Model, folder: str, target: str) -> _Inputs:
        host, found = self.host(), _Inputs(model.settings)
        for role in () if model.refusal else (*TARGETS[target].inputs, *TARGETS[target].files):
            if (value := getattr(model.settings, role)) is None:
                continue
            matched = made_by_rules(value, host.is_made, host.outputs)
            made = [path for path in matched if not self._is_ours(path)]
            found.is_others |= bool(made)
            for path in matched:
                if path not in made and (upstream := self._upstream(path, value)):
                    made.append(upstream.request.shown)
                    found.rebuilt += [] if upstream.is_current else [role]
            if made:
                # A folder that a rule is yet to make can look like a hub id.
                changes: dict[str, Any] = {role: os.path.abspath(value)}
                found.settings = replace(found.settings, **changes)
                found.made += made
                found.absent += [] if any(map(os.path.exists, made)) else [role]
            elif not matched and can_be_input(value):
                found.plain.append(host.ancient(value))
        if needs_calibration(TARGETS[target], found.settings):
            matrix = os.path.abspath(f"{folder}imatrix.gguf")
            found.settings = replace(found.settings, imatrix=matrix)
            found.made.append("{folder}imatrix.gguf")
            found.rebuilt += [] if self.standing(folder, "imatrix.gguf").is_current else ["imatrix"]
        return found

    def _is_ours(self, path: str) -> bool:
        """Whether this workflow's own rules match the path."""
        folder, name = os.path.split(path.rstrip("/"))
        return name in TARGETS and bool(re.fullmatch(self.folders, os.path.join(folder, "")))

    def _upstream(self, path: str, value: str) -> Standing | None:
        """None if this run's settings do not say how to make that output. It is then only read."""
        folder, target = os.path.split(path.rstrip("/"))
        model, state = self.models.at(folder), state_of(folder, target)
        own = [getattr(model.settings, role) for role in TARGETS[target].inputs]
        if (
            (model is not self.models.main and model not in self._rows())
            or state in self._visiting
            or any(each and lies_in(each, path) for each in own)
            or (model.uses_example and os.path.exists(value))
            or (target == "imatrix.gguf" and model.settings.calibration is None)
        ):
            return None
        return self.standings.get(state) or self.standing(model.folder, target)

    def _order(self, path: Path, content: object, is_stale: bool) -> str:
        if path not in self.orders:
            given = str(orders.give(path, content, is_stale, self.host().executes))
            self.orders[path] = given if is_stale else self.host().ancient(given)
        return self.orders[path]

    def _announce(self, shown: str, why: str) -> None:
        self._say(f"{shown}: {'building' if self.host().executes else 'would be built'} ({why})")

    def _say(self, text: str, kind: events.Kind = "note") -> None:
        if not self.host().looks_back:
            events.post(kind, text)
            print(text, file=sys.stderr, flush=True)


def _check_writable(output: Path, shown: str) -> None:
    """Snakemake would stop here too, without a remedy."""
    folder = next(parent for parent in output.parents if parent.exists())
    paths: Iterable[Path] = (folder, output, beside(output, ".steps"))
    if any(path.exists() and not os.access(path, os.W_OK) for path in paths):
        raise WeightmillError(
            f"{shown} is out of date, and it or its folder is read-only. Make it writable, or set "
            "another output_dir."
        )
