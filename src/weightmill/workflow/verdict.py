"""The job that verifies a published output, or takes the verdict from the cache."""

import json
import sys
from pathlib import Path
from typing import Any

from blake3 import blake3

from weightmill import events
from weightmill.errors import WeightmillError
from weightmill.store.atomic import read_record, write_bytes, write_record
from weightmill.store.digests import digest_of
from weightmill.targets import verified_with
from weightmill.workflow import orders
from weightmill.workflow.build import Build, beside

PASSED, FAILED = ".verify.json", ".verify.failed.json"


def is_verified(state: Path, output: Path, fingerprint: str) -> bool:
    try:
        now = [_key(output, fingerprint), blake3(beside(output, PASSED).read_bytes()).hexdigest()]
    except OSError:
        return False
    return bool(read_record(state / "verified.json") == now)


def verify_output(build: Build) -> None:
    order = orders.read(build.state / "verify")
    output, shown = build.output, build.request.shown
    key = _key(output, order["fingerprint"])
    verdict = None if order["force"] else build.cache.recall("verdicts", key)
    if verdict is None:
        events.post("stage", f"{shown}: verifying", total=0)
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
    write_record(build.state / "verified.json", [key, blake3(text).hexdigest()])
    line = f"{shown}{PASSED}: {_outcome(verdict)}"
    if not events.post("result", line, output=shown + PASSED):
        print(line, file=sys.stderr, flush=True)


def _key(output: Path, fingerprint: str) -> str:
    paths = [output.with_name(f"{name}.provenance.json") for name in verified_with(output.name)]
    return digest_of(fingerprint, [blake3(path.read_bytes()).hexdigest() for path in paths])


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
