"""The result of one check."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from weightmill.errors import WeightmillError

MOST_FAULTS_NAMED = 3


class NotRun(Exception):
    """A check cannot run here, through no fault of the output. The text says why."""


@dataclass(frozen=True)
class Finding:
    """What a check that ran has found. It passed if there is no fault."""

    faults: Sequence[str]  # the worst first
    figures: Mapping[str, Any] = field(default_factory=dict)
    notes: Sequence[str] = ()  # what is no fault of the output, and its user should know


@dataclass(frozen=True)
class Check:
    name: str
    status: Literal["passed", "failed", "not run"]
    reason: str | None
    figures: Mapping[str, Any]


class Recognised(NamedTuple):
    """What a file is, and the settings that it shows."""

    target: str
    settings: Mapping[str, Any]


# The checks of a target by name, in the order that they run.
Plan = Mapping[str, Callable[[], Finding]]


def run(name: str, check: Callable[[], Finding]) -> Check:
    try:
        finding = check()
    except NotRun as reason:
        return Check(name, "not run", str(reason), {})
    except WeightmillError as refusal:  # a reader or a runtime rejected the output
        return Check(name, "failed", str(refusal), {})
    figures = {**finding.figures, **({"notes": finding.notes} if finding.notes else {})}
    if not finding.faults:
        return Check(name, "passed", None, figures)
    reason_text = "; ".join(finding.faults[:MOST_FAULTS_NAMED])
    if len(finding.faults) > MOST_FAULTS_NAMED:
        reason_text += f"; and {len(finding.faults) - MOST_FAULTS_NAMED} more"
    return Check(name, "failed", reason_text, figures)
