"""What earlier runs published, for the report."""

import os
from pathlib import Path

from weightmill.workflow.build import Build, beside, state_of
from weightmill.workflow.verdict import FAILED, PASSED
from weightmill.workflow_files import STATE


def published() -> list[str]:
    """Every output of this working folder that is still there."""
    paths = []
    for request in STATE.glob("*/*/request.order"):
        output = Build(request.parent).request.shown
        if os.path.exists(output) and os.path.exists(f"{output}.provenance.json"):
            paths.append(output)
    return sorted(paths)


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
