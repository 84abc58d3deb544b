"""Runs the checks of a target, which are in the `verify` module beside its writer.

That module has:

- `plan(path, sources, settings)`, which gives the checks. A second target of the same format has
  its own, named after its writer: `tokenizer_plan` for `ncnn.tokenizer`.
- `recognise(path, settings)`, which tells whether someone's file is of that format.
- `LIBRARIES` and `PROGRAMS`, tuples of literal names, which `tools` reads without importing it.
"""

import io
import sys
from contextlib import redirect_stderr
from importlib import import_module
from pathlib import Path
from typing import Any

from weightmill.errors import warn
from weightmill.formats.inputs import Sources
from weightmill.settings import Settings
from weightmill.sources.hub.client import download
from weightmill.targets import TARGETS
from weightmill.verification.checks import Plan, run
from weightmill.verification.document import document
from weightmill.verification.folders import SUMS, sha256
from weightmill.verification.source import Rederived
from weightmill.verification.tools import checks_module, libraries


def verify(
    target: str, path: Path, sources: Sources, settings: Settings, *, foreign: bool = False
) -> dict[str, Any]:
    """The document for the finished output at `path`, whether it passed or not.

    A `foreign` output may be another program's, which owes us no checksums.
    """
    rederived = Rederived(sources.settings, foreign=foreign)
    plan = dict(plan_for(target, path, rederived, settings))
    for opened in rederived.opened.values():
        if opened.hub and opened.remote:  # no build has fetched the weights
            download(opened.hub, list(opened.remote.values()))
    summed = path / SUMS if TARGETS[target].is_folder else path
    if foreign and not summed.exists():
        plan.pop("checksums", None)
    checks = []
    for name, check in plan.items():
        checks.append(run(name, check))
        if checks[-1].status == "not run":
            warn(f"The {name} check of {target} was not run: {checks[-1].reason}")
        for note in checks[-1].figures.get("notes", ()):
            warn(f"The {name} check of {target}: {note}.")
    places = {sys.executable: "python", str(path): target, f"{path.parent}/": ""}
    places |= {str(opened.folder): role for role, opened in rederived.opened.items()}
    return document(
        target,
        settings.dtype if TARGETS[target].dtypes else None,
        sha256(summed) if summed.exists() else None,
        checks,
        libraries(target),
        # A shorter path could be any word, and gives nothing away.
        {place: name for place, name in places.items() if place.count("/") > 1},
    )


def plan_for(target: str, path: Path, sources: Rederived, settings: Settings) -> Plan:
    module = import_module(checks_module(target))
    writer = TARGETS[target].module.rpartition(".")[2]
    with redirect_stderr(io.StringIO()):  # the build has given the source's warnings
        plan: Plan = getattr(module, f"{writer}_plan", module.plan)(path, sources, settings)
    return plan
