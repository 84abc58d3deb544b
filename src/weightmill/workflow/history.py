"""What earlier runs published, for `--report`, `--dag` and the like, which run no job."""

import os
from pathlib import Path

from weightmill.workflow import workspace
from weightmill.workflow.build import beside
from weightmill.workflow.receipts import read_receipt
from weightmill.workflow.run import job_folder
from weightmill.workflow.verdict import PASSED


def published() -> list[str]:
    """Every output of this working folder that is still there, with its verdict if it has one."""
    paths = []
    for receipt in filter(None, map(read_receipt, workspace.RECEIPTS.glob("*/*.json"))):
        if os.path.exists(receipt.output) and os.path.exists(f"{receipt.output}.provenance.json"):
            verdict = receipt.output + PASSED
            paths.append(verdict if os.path.exists(verdict) else receipt.output)
    return sorted(paths)


def last_step(folder: str, target: str) -> list[str]:
    """The marker of the last job that the output came from, if it is still there."""
    receipt = read_receipt(workspace.receipt_of(folder, target))
    jobs = [job_folder(receipt.run, folder, target)] if receipt else []
    markers = [job / f"{rule}.done" for job in jobs for rule in ("quantize_gguf", "link_output")]
    return [str(marker) for marker in markers if marker.exists()][:1]


def pages(folder: str, target: str) -> list[Path]:
    """Write the output's page for the report, and its plot if it has one."""
    from weightmill.report import page

    output, into = Path(folder + target), workspace.PAGES / workspace.model_of(folder) / target
    provenance, verdict = beside(output, ".provenance.json"), beside(output, PASSED)
    if not (output.exists() and provenance.exists()):
        return []
    verdicts = [path for path in (verdict, beside(output, ".verify.failed.json")) if path.exists()]
    page.write(str(output), output, provenance, verdicts[0] if verdicts else None, into)
    return [path for path in (into / page.PAGE, into / page.PLOT) if path.exists()]
