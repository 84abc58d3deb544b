"""Runs the checks of a target. `tools.CHECKS` says where they are."""

import io
import sys
from contextlib import redirect_stderr
from functools import partial
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from weightmill import losses
from weightmill.errors import warn
from weightmill.formats.inputs import Sources
from weightmill.settings import Settings
from weightmill.sources.hub.client import download
from weightmill.targets import TARGETS
from weightmill.verification.accepted import with_losses
from weightmill.verification.checks import Check, Plan, run
from weightmill.verification.document import document
from weightmill.verification.folders import SUMS, sha256
from weightmill.verification.packings import by_library, check_widening
from weightmill.verification.source import Rederived
from weightmill.verification.tools import CHECKS, libraries


def verify(
    target: str, path: Path, sources: Sources, settings: Settings, *, foreign: bool = False
) -> dict[str, Any]:
    """The document for the finished output at `path`, whether it passed or not.

    A `foreign` output may be another program's, which owes us no checksums.
    """
    rederived = Rederived(sources.settings, foreign=foreign)
    # The file exists, so nothing is refused. The result says what a build would have refused.
    with losses.accepting(losses.LOSSES):
        checks = with_losses(
            _run(target, path, rederived, settings), losses.taken(), settings.accept
        )
        accepted = {loss: text for loss, text in losses.taken().items() if loss in settings.accept}
    for check in checks:
        if check.status == "not run":
            warn(f"The {check.name} check of {target} was not run: {check.reason}")
        for note in check.figures.get("notes", ()):
            warn(f"The {check.name} check of {target}: {note}.")
    places = {sys.executable: "python", str(path): target, f"{path.parent}/": ""}
    places |= {str(opened.folder): role for role, opened in rederived.opened.items()}
    summed = path / SUMS if TARGETS[target].is_folder else path
    return document(
        target,
        settings.dtype if TARGETS[target].dtypes else None,
        sha256(summed) if summed.exists() else None,
        checks,
        accepted,
        libraries(target),
        # A shorter path could be any word, and gives nothing away.
        {place: name for place, name in places.items() if place.count("/") > 1},
    )


def checks_of(target: str) -> ModuleType:
    return import_module(f"weightmill.{CHECKS[target].module}")


def plan_for(target: str, path: Path, sources: Rederived, settings: Settings) -> Plan:
    with redirect_stderr(io.StringIO()):  # the build has given the source's warnings
        plan: Plan = getattr(checks_of(target), CHECKS[target].plan)(path, sources, settings)
    return plan


def _run(target: str, path: Path, sources: Rederived, settings: Settings) -> list[Check]:
    plan = dict(plan_for(target, path, sources, settings))
    for opened in sources.opened.values():
        if opened.hub and opened.remote:  # no build has fetched the weights
            download(opened.hub, list(opened.remote.values()))
    if sources.packed and (samples := by_library(sources.packed, sources.opened["source"].tensors)):
        plan = {"widening": partial(check_widening, samples), **plan}
    if sources.foreign and not (path / SUMS).exists():
        plan.pop("checksums", None)
    return [run(name, check) for name, check in plan.items()]
