"""One run of the workflow: which outputs are stale, and what their jobs are told.

A stale output is forced, and depends on markers in a folder that is new with each run. An output
that is up to date depends on nothing. Timestamps decide neither.
"""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from weightmill.configuration.models import Models
from weightmill.errors import WeightmillError
from weightmill.store.cache import Cache
from weightmill.store.digests import digest_of
from weightmill.targets import SUMMARY, TARGETS, needs_llama_quantize, verified_with
from weightmill.workflow import fingerprint, workspace
from weightmill.workflow.build import Build, Request, beside
from weightmill.workflow.receipts import is_current, read_receipt
from weightmill.workflow.stamps import Stamp
from weightmill.workflow.summary import Line, Summary
from weightmill.workflow.verdict import PASSED, Inquiry, provenances


@dataclass(frozen=True)
class Orders:
    """What the command line asks of Snakemake."""

    executes: bool  # jobs will really run
    forces: Callable[[str], bool]  # whether the file at a path is to be made again regardless
    uses_conda: bool
    remake: Callable[[str], object]  # has Snakemake run the job of a path that exists
    forget: Callable[[str], object]  # drops Snakemake's own record of a path


def job_folder(run: str, folder: str, name: str) -> Path:
    return workspace.RUNS / run / workspace.model_of(folder) / name


class Run:
    def __init__(self, config: Mapping[str, Any], orders: Callable[[], Orders]) -> None:
        self.models = Models(config)
        self.id = os.urandom(4).hex()
        self.orders = orders  # not known until the Snakefile has been parsed
        self.requests: dict[Path, Request] = {}  # by job folder
        self.stale: dict[Path, bool] = {}
        self.inquiries: dict[Path, bool] = {}  # whether each is stale
        self.summary: Summary | None = None
        self.started = False
        self._has_output_lock = False
        self._leased: set[str] = set()

    def folder(self, folder: str, name: str) -> Path:
        return job_folder(self.id, folder, name)

    def last_step(self, folder: str, target: str) -> list[str]:
        """What publishing waits for: nothing, if the output is up to date."""
        if not self.is_stale(folder, target):
            return []
        jobs = self.folder(folder, target)
        is_quantized = needs_llama_quantize(TARGETS[target], self.requests[jobs].settings)
        return [str(jobs / ("quantize_gguf.done" if is_quantized else "link_output.done"))]

    def is_stale(self, folder: str, target: str) -> bool:
        jobs = self.folder(folder, target)
        if jobs not in self.stale:
            self._lock_outputs()
            request = self.requests[jobs] = self._request(folder, target)
            receipt = None if request.force or request.refusal else read_receipt(request.receipt)
            output = Path(request.path)
            self.stale[jobs] = not (receipt and is_current(receipt, request.fingerprint, output))
            if self.stale[jobs]:
                self._order(request.shown, jobs, request=request)
        return self.stale[jobs]

    def needs_verdict(self, folder: str, target: str) -> bool:
        jobs = self.folder(folder, target)
        if jobs not in self.inquiries:
            changing = [self.is_stale(folder, name) for name in verified_with(target)]
            request, orders = self.requests[jobs], self.orders()
            output = Path(request.path)
            stamp = Stamp(
                workspace.receipt_of(folder, target).with_suffix(".verified"),
                fingerprint.of_verdict(target, request.settings, orders.uses_conda),
                [beside(output, PASSED), *provenances(output)],
            )
            force = orders.forces(request.shown + PASSED)
            self.inquiries[jobs] = force or any(changing) or not stamp.holds()
            if self.inquiries[jobs]:
                inquiry = Inquiry(stamp, force)
                self._order(request.shown + PASSED, jobs, request=request, inquiry=inquiry)
        return self.inquiries[jobs]

    def sheet(self, folder: str) -> list[str]:
        """The paths below `folder` that the summary lists."""
        refusal = None
        try:
            if (model := self.models.at(folder)) is not self.models.main:
                raise WeightmillError(model.refusal or f"{SUMMARY} is not a target of one row.")
            rows = self.models.rows
        except WeightmillError as error:
            rows, refusal = [], str(error)
        lines, paths, changing = [], [], []
        for row in rows:
            inner = row.folder.removeprefix(self.models.main.folder)
            for target in row.settings.targets:
                output = Path(folder, inner, target).absolute()
                lines.append(Line(row.name, output, row.settings.verify))
                paths.append(inner + target + (PASSED if row.settings.verify else ""))
                is_changing = self.needs_verdict if row.settings.verify else self.is_stale
                changing.append(is_changing(folder + inner, target))
        path = Path(folder, SUMMARY).absolute()
        read = [beside(line.output, ".provenance.json") for line in lines]
        read += [beside(line.output, PASSED) for line in lines if line.verified]
        stamp = Stamp(
            workspace.receipt_of(folder, SUMMARY).with_suffix(".stamp"),
            digest_of(lines),
            [path, *read],
        )
        is_stale = bool(refusal) or any(changing) or not stamp.holds()
        if is_stale or self.orders().forces(folder + SUMMARY):
            self.summary = Summary(path, lines, stamp, refusal)
            self._order(folder + SUMMARY, self.folder(folder, SUMMARY), summary=self.summary)
        return paths

    def _request(self, folder: str, target: str) -> Request:
        model, orders = self.models.at(folder), self.orders()
        return Request(
            target,
            folder + target,
            os.path.abspath(folder + target),
            model.settings,
            fingerprint.of_output(TARGETS[target], model.settings, orders.uses_conda),
            str(workspace.receipt_of(folder, target)),
            model.refusal,
            orders.forces(folder + target),
            orders.uses_conda,
        )

    def _lock_outputs(self) -> None:
        if self.orders().executes and not self._has_output_lock:
            self._has_output_lock = True
            workspace.lock_output_folder(self.models.output_dir)

    def _order(self, path: str, jobs: Path, **notes: Any) -> None:
        self.orders().remake(path)
        if not self.orders().executes:
            return
        if os.path.exists(path) and not os.access(path, os.W_OK):
            # Snakemake would stop here too, without a remedy.
            raise SystemExit(
                f"error: {path} is out of date, and is read-only. Make it writable, or set "
                "another output_dir."
            )
        if not self.started:
            self.started = True
            workspace.take_over(self.id, self.orders().forget)
        request = notes.get("request")
        if request and not request.refusal and request.settings.cache_dir not in self._leased:
            self._leased.add(request.settings.cache_dir)
            workspace.lease(Cache(Path(request.settings.cache_dir)), self.id)
        for name, note in notes.items():
            Build(jobs).save(name, note)
