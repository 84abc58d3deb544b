"""Runs the checks of a target."""

import io
import sys
from contextlib import redirect_stderr
from pathlib import Path
from typing import Any

from weightmill.errors import warn
from weightmill.formats.inputs import Sources
from weightmill.settings import Settings
from weightmill.targets import TARGETS
from weightmill.verification.checks import Plan, run
from weightmill.verification.document import document
from weightmill.verification.folders import SUMS, sha256
from weightmill.verification.source import Rederived
from weightmill.verification.tools import libraries


def verify(target: str, path: Path, sources: Sources, settings: Settings) -> dict[str, Any]:
    """The document for the finished output at `path`, whether it passed or not."""
    rederived = Rederived(sources.settings)
    with redirect_stderr(io.StringIO()):  # the build has given the source's warnings
        plan = _plan(target, path, rederived, settings)
    checks = []
    for name, check in plan.items():
        checks.append(run(name, check))
        if checks[-1].status == "not run":
            warn(f"The {name} check of {target} was not run: {checks[-1].reason}")
    places = {sys.executable: "python", str(path): target, f"{path.parent}/": ""}
    places |= {str(opened.folder): role for role, opened in rederived.opened.items()}
    summed = path / SUMS if TARGETS[target].is_folder else path
    return document(
        target,
        settings.dtype if TARGETS[target].dtypes else None,
        sha256(summed) if summed.exists() else None,
        checks,
        libraries(target),
        # A shorter path could be any word, and gives nothing away.
        {place: name for place, name in places.items() if place.count("/") > 1},
    )


def _plan(target: str, path: Path, sources: Sources, settings: Settings) -> Plan:
    match target:
        case "model.pap":
            from weightmill.formats.pap.verify import plan
        case "model.gguf":
            from weightmill.formats.gguf.verify import plan
        case "model.ncnn.param" | "model.ncnn.bin":
            from weightmill.formats.ncnn.verify import plan
        case "model_tokenizer.bin":
            from weightmill.formats.ncnn.verify import tokenizer_plan as plan
        case "ggml-model.bin":
            from weightmill.formats.whisper.verify import plan
        case "bf16":
            from weightmill.formats.bf16.verify import plan
        case "merged":
            from weightmill.formats.merged.verify import plan
        case "experts":
            from weightmill.formats.experts.verify import plan
        case _:
            raise ValueError(f"{target} has no checks")
    return plan(path, sources, settings)
