"""One run of the workflow: what the rules' input functions answer.

Each rule that decides something has an order among its inputs: a small file with what its job is
to do. A stale result gets a new order, which Snakemake finds newer than the result. A current one
keeps its order, marked as ancient. So no rerun trigger and none of Snakemake's records is needed.
"""

import json
import os
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from weightmill import events
from weightmill.configuration.models import Model, Models
from weightmill.configuration.sheet import YIELDING_TARGETS
from weightmill.errors import WeightmillError
from weightmill.settings import Settings
from weightmill.store.atomic import write_bytes, write_record
from weightmill.store.checksums import parse_checksums
from weightmill.store.signatures import signature
from weightmill.targets import SUMMARY, TARGETS, needs_calibration, verified_with
from weightmill.workflow import fingerprint, locks, staleness, summary
from weightmill.workflow.build import Request, beside, lies_in, state_of
from weightmill.workflow.producers import is_plain, made_by_rules
from weightmill.workflow.receipt import read_receipt, receipt_of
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
    outputs: Sequence[str]  # of all rules, with their wildcards
    ancient: Callable[[str], str]


@dataclass(frozen=True)
class Standing:
    request: Request
    reasons: list[str]  # to plan again
    is_current: bool  # the output too
    inputs: list[str]  # of the plan


class Run:
    def __init__(self, models: Models, host: Callable[[], Host]) -> None:
        self.models, self.host = models, host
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
        return self.standings[state]

    def link_order(self, folder: str, target: str) -> str:
        is_stale = not self.standing(folder, target).is_current
        return self._order(state_of(folder, target) / "link.json", None, is_stale)

    def list_order(self, folder: str, target: str, rule: str) -> str:
        """`<rule>.sha256` is stale when a file that it lists has gone or changed."""
        sums = Path(f"{folder}{target}.steps/{rule}.sha256")
        made = signature(sums)
        listed = (
            [signature(sums.parent / name) for name in parse_checksums(sums.read_bytes())]
            if made
            else []
        )
        is_stale = not (made and listed and all(now and now[3] <= made[3] for now in listed))
        return self._order(state_of(folder, target) / f"{rule}.json", None, is_stale)

    def verdict(self, folder: str, target: str) -> tuple[bool, str]:
        state, host = state_of(folder, target), self.host()
        if state not in self.verdicts:
            others = [self.standing(folder, name) for name in verified_with(target)]
            request = self.standing(folder, target).request
            key = fingerprint.of_verdict(target, request.settings, host.uses_conda)
            force = host.forces(request.shown + PASSED)
            is_stale = force or not all(other.is_current for other in others)
            is_stale = is_stale or not is_verified(state, Path(request.path), key)
            order = self._order(
                state / "verify.json", {"fingerprint": key, "force": force}, is_stale
            )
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
        return [*inputs, self._order(state_of(folder, SUMMARY) / "summary.json", lines, is_stale)]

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
                unbuilt[output] = error or STOPPED
            elif self.verdicts.get(state, (False,))[0] and shown + PASSED not in made:
                unverified[output] = ("failed", error) if error else ("not run", STOPPED)
        with suppress(OSError):
            summary.write_summary(Path(path), lines, unbuilt, unverified)

    def _model(self, folder: str, target: str) -> Model:
        model = self.models.at(folder)
        if self.host().looks_back and os.path.exists(f"{folder}{target}.provenance.json"):
            return model  # The report shows all that was built, with whatever settings.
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
        settings, inputs, rebuilt = self._inputs(model, folder, target)
        request = Request(
            *(target, shown, os.path.abspath(shown), settings),
            fingerprint.of_output(TARGETS[target], settings, host.uses_conda),
            *(model.refusal, host.forces(shown), host.uses_conda),
        )
        output, seen = Path(request.path), staleness.read_seen(state)
        published = staleness.is_published(seen, output)
        reasons = [*rebuilt, *staleness.reasons(request, seen, published)]
        if model.refusal:
            reasons = ["its settings are refused"]
        elif seen and published and host.is_imported and self._is_touched(request, seen, reasons):
            reasons = []
        is_current = published and not reasons
        if model.uses_example:
            self._say(f"{shown}: no source is set, so this is the embedded example")
        if is_current and (receipt := read_receipt(receipt_of(output))):
            self._say(f"{shown}: up to date, sha256 {receipt.sha256}", "current")
        else:
            verb = "building" if host.executes else "would be built"
            self._say(f"{shown}: {verb} ({'; '.join(reasons) or 'not finished yet'})")
        if host.executes and not is_current:
            _check_writable(output, shown)
            locks.lease(settings.cache_dir)
        order = self._order(state / "request.json", request.as_json(), bool(reasons))
        return Standing(request, reasons, is_current, [order, *inputs])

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

    def _inputs(
        self, model: Model, folder: str, target: str
    ) -> tuple[Settings, list[str], list[str]]:
        """The settings, the local inputs, and which of those this run rebuilds."""
        host, settings, inputs, rebuilt = self.host(), model.settings, [], []
        for role in () if model.refusal else (*TARGETS[target].inputs, *TARGETS[target].files):
            if (value := getattr(settings, role)) is None:
                continue
            made = made_by_rules(value, host.is_made, host.outputs)
            ours = {path: os.path.split(path) for path in made if self._is_ours(path)}
            usable = [path for path in made if path not in ours or self._builds(*ours[path], value)]
            if usable:
                # A folder that a rule is yet to make can look like a hub id.
                changes: dict[str, Any] = {role: os.path.abspath(value)}
                settings = replace(settings, **changes)
                inputs += usable
                upstream = [
                    self.standing(os.path.join(ours[p][0], ""), ours[p][1])
                    for p in usable
                    if p in ours
                ]
                rebuilt += [f"the {role} is rebuilt" for each in upstream if not each.is_current]
            elif not made and _can_be_input(value):
                inputs.append(host.ancient(value))
        if needs_calibration(TARGETS[target], settings):
            settings = replace(settings, imatrix=os.path.abspath(f"{folder}imatrix.gguf"))
            inputs.append("{folder}imatrix.gguf")
            if not self.standing(folder, "imatrix.gguf").is_current:
                rebuilt.append("the imatrix is rebuilt")
        return settings, inputs, rebuilt

    def _is_ours(self, path: str) -> bool:
        """Whether this workflow's own rules match the path."""
        is_inside = not self.host().is_imported or lies_in(path, self.models.output_dir)
        return is_inside and os.path.basename(path) in TARGETS

    def _builds(self, folder: str, target: str, value: str) -> bool:
        """Whether this run's settings say how to make an output. If not, it is a plain input."""
        model = self.models.at(folder)
        if model is not self.models.main and model not in self._rows():
            return False
        own = [getattr(model.settings, role) for role in TARGETS[target].inputs]
        is_circular = state_of(folder, target) in self._visiting or any(
            each and lies_in(each, os.path.join(folder, target)) for each in own
        )
        is_unsaid = model.uses_example and os.path.exists(value)
        is_given = target == "imatrix.gguf" and model.settings.calibration is None
        return not (is_circular or is_unsaid or is_given)

    def _order(self, path: Path, content: object, is_stale: bool) -> str:
        if path not in self.orders:
            host, written = self.host(), path
            if is_stale and not host.executes:  # A run in progress may be reading the real one.
                written = path.with_suffix(".dry-run")
            order = json.loads(json.dumps(content))
            if is_stale or not path.exists() or (host.executes and _read_order(path) != order):
                path.parent.mkdir(parents=True, exist_ok=True)
                # Snakemake passes over a newer input whose content it has seen.
                text = json.dumps({"order": order, "given": time.time_ns()}, indent=1)
                write_bytes(written, text.encode())
            self.orders[path] = str(written) if is_stale else host.ancient(str(written))
        return self.orders[path]

    def _say(self, text: str, kind: events.Kind = "note") -> None:
        if not self.host().looks_back:
            events.post(kind, text)
            print(text, file=sys.stderr, flush=True)


def _read_order(path: Path) -> Any:
    with suppress(ValueError, KeyError, TypeError):
        return json.loads(path.read_bytes())["order"]
    return ...


def _can_be_input(path: str) -> bool:
    """Snakemake fails a job whose output is older than an input, as one from a fast clock is."""
    known = signature(path) if os.path.isabs(path) and is_plain(path) else None
    return known is not None and known[2] < time.time_ns() and not lies_in(os.getcwd(), path)


def _check_writable(output: Path, shown: str) -> None:
    """Snakemake would stop here too, without a remedy."""
    folder = next(parent for parent in output.parents if parent.exists())
    paths: Iterable[Path] = (folder, output, beside(output, ".steps"))
    if any(path.exists() and not os.access(path, os.W_OK) for path in paths):
        raise WeightmillError(
            f"{shown} is out of date, and it or its folder is read-only. Make it writable, or set "
            "another output_dir."
        )
