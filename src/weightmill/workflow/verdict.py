"""The job that verifies a published output, or takes the verdict from the cache."""

import json
from pathlib import Path
from typing import Any

from weightmill import events
from weightmill.errors import WeightmillError
from weightmill.store.atomic import read_record, write_bytes, write_record
from weightmill.store.code import code_digest
from weightmill.store.digests import digest_of, digest_of_file
from weightmill.targets import verified_with
from weightmill.verification.tools import CHECKS, available
from weightmill.workflow.build import Build, beside
from weightmill.workflow.manifest import NOT_IN_VERDICTS, environments
from weightmill.workflow.shards import whole_source_needed

PASSED, FAILED = ".verify.json", ".verify.failed.json"


def verification_of(build: Build) -> str:
    """A digest of the code, the programs and the settings that would verify the target."""
    request = build.request
    if request.target not in CHECKS:
        raise WeightmillError(f"{request.shown} is a measurement, which has no verification.")
    tools, code = available(request.target, request.settings), code_digest(("",), NOT_IN_VERDICTS)
    accept = request.settings.accept
    return digest_of(request.target, tools, code, environments(request.uses_conda), accept)


def is_verified(build: Build) -> bool:
    try:
        now = [_key(build), digest_of_file(beside(build.output, PASSED))]
    except OSError:
        return False
    return bool(read_record(build.state / "verified.json") == now)


def verify_output(build: Build, output: Path, threads: int) -> None:
    from weightmill.verification.document import outcome

    shown, failed = build.request.shown, beside(build.output, FAILED)
    with build.locked(alone=False):
        key = _key(build)
        verdict = None if build.request.forces_verification else build.cache.recall("verdicts", key)
        if verdict is None:
            events.post("stage", f"{shown}: verifying", total=0)
            verdict = _verify(build)
            if verdict["status"] == "passed":
                build.cache.remember("verdicts", key, verdict)
        text = json.dumps(verdict, indent=1, allow_nan=False).encode() + b"\n"
        if not verdict["passed"]:
            # Under a name of its own, because Snakemake removes the output of a job that fails.
            write_bytes(failed, text)
            raise WeightmillError(f"{verdict['failure']}\nThe evidence is in {shown}{FAILED}.")
        write_bytes(output, text)
        failed.unlink(missing_ok=True)
        write_record(build.state / "verified.json", [key, digest_of_file(output)])
    events.say("result", f"{shown}{PASSED}: {outcome(verdict)}", output=shown + PASSED)


def _key(build: Build) -> str:
    names = (f"{name}.provenance.json" for name in verified_with(build.output.name))
    origins = [digest_of_file(build.output.with_name(name)) for name in names]
    return digest_of(build.request.verification, origins)


def _verify(build: Build) -> dict[str, Any]:
    from weightmill.formats.inputs import Sources
    from weightmill.verification.verify import verify

    settings = build.request.settings
    if not settings.keep_source:
        origin = json.loads(beside(build.output, ".provenance.json").read_bytes())
        if origin["inputs"].get("source", {}).get("kind") == "hub":
            raise whole_source_needed("Verification")
    return verify(build.target.name, build.output, Sources(settings), settings)
