"""What earlier runs published, for the report."""

import os
from pathlib import Path

from weightmill.errors import WeightmillError
from weightmill.targets import TARGETS
from weightmill.workflow.build import Build, beside, state_of
from weightmill.workflow.ownership import check_ours
from weightmill.workflow.verdict import FAILED, PASSED
from weightmill.workflow_files import STATE


def published(folder: str) -> list[str]:
    """Every output that this working folder built, or that stands in the output folder."""
    paths = {Build(path.parent).load("request")["shown"] for path in STATE.glob("*/*/request.json")}
    for pattern in ("*.provenance.json", "*/*.provenance.json"):
        found = (path.relative_to(folder or ".") for path in Path(folder).glob(pattern))
        paths |= {f"{folder}{path}".removesuffix(".provenance.json") for path in found}
    ours = {state_of(*os.path.split(path)): path for path in sorted(paths)}
    return [path for path in ours.values() if os.path.basename(path) in TARGETS]


def is_ours(build: Build) -> bool:
    try:
        check_ours(build)
    except WeightmillError:
        return False
    return True


def pages(shown: str) -> list[tuple[str, str]]:
    """Write the output's page, and its plot if it has one. Each comes with its category."""
    from weightmill.report import page

    output, into = Path(shown), state_of(*os.path.split(shown)) / "report"
    provenance = beside(output, ".provenance.json")
    if not (output.exists() and provenance.exists()):
        return []
    verdicts = [path for path in (beside(output, PASSED), beside(output, FAILED)) if path.exists()]
    page.write(shown, output, provenance, verdicts[0] if verdicts else None, into)
    made = [path for path in (into / page.PAGE, into / page.PLOT) if path.exists()]
    return [(str(path), page.label(shown)) for path in made]
