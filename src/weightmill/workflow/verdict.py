"""The job that verifies a published output, or takes the verdict from the cache."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from weightmill.errors import WeightmillError
from weightmill.store.atomic import write_bytes
from weightmill.store.digests import digest_of
from weightmill.targets import verified_with
from weightmill.workflow.build import Build, beside
from weightmill.workflow.stamps import Stamp

PASSED, FAILED = ".verify.json", ".verify.failed.json"


@dataclass(frozen=True)
class Inquiry:
    stamp: Stamp
    force: bool


def provenances(output: Path) -> list[Path]:
    return [output.with_name(f"{name}.provenance.json") for name in verified_with(output.name)]


def verify_output(build: Build) -> None:
    inquiry: Inquiry = build.load("inquiry")
    output, shown = build.output, build.request.shown
    key = digest_of(inquiry.stamp.key, [path.read_bytes() for path in provenances(output)])
    verdict = None if inquiry.force else build.cache.recall("verdicts", key)
    if verdict is None:
        verdict = _verify(build)
        if verdict["passed"] and verdict["complete"]:
            build.cache.remember("verdicts", key, verdict)
    text = json.dumps(verdict, indent=1, allow_nan=False).encode() + b"\n"
    if not verdict["passed"]:
        # Under a name of its own, because Snakemake removes the output of a job that fails.
        write_bytes(beside(output, FAILED), text)
        raise WeightmillError(f"{verdict['failure']}\nThe evidence is in {shown}{FAILED}.")
    write_bytes(beside(output, PASSED), text)
    beside(output, FAILED).unlink(missing_ok=True)
    inquiry.stamp.renew()
    build.save("verified", f"{shown}{PASSED}: {_outcome(verdict)}")


def _verify(build: Build) -> dict[str, Any]:
    from weightmill.formats.inputs import Sources
    from weightmill.verification.verify import verify

    settings = build.request.settings
    return verify(build.target.name, build.output, Sources(settings), settings)


def _outcome(verdict: dict[str, Any]) -> str:
    names: dict[str, list[str]] = {}
    for check in verdict["checks"]:
        names.setdefault(check["status"], []).append(check["name"])
    return "; ".join(f"{status}: {', '.join(checks)}" for status, checks in names.items())
