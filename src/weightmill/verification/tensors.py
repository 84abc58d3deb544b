"""The tensor check: every tensor of an output, held to the source."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from weightmill.formats.contents import Weight
from weightmill.models.decoder.model import Decoder
from weightmill.tensors.recipes.codes import codes_of
from weightmill.tensors.recipes.tensor import Tensor
from weightmill.verification.bounds import Tolerance, tolerance
from weightmill.verification.checks import Finding
from weightmill.verification.difference import Difference, difference
from weightmill.verification.rounding import Quantised, Rounding, check_rounding
from weightmill.verification.slopes import Change, change_of, together

MOST_LISTED = 10
MOST_LAYERS = 512
# The share of an adapter's change that a file must show, and the standard errors that it is given.
LEAST_CHANGE, MOST_CHANGE, CHANGE_DOUBTS = 0.6, 1.5, 5
LAYER = re.compile(r"(?:l|layer)(\d+)\b|(.*?)\b(?:layers|blocks?|blk|h|mtp_layers)\.(\d+)\.")


@dataclass(frozen=True)
class Measured:
    name: str
    encoding: str
    error: Difference
    faults: Sequence[str]  # each goes on from the tensor's name
    slope: float | None
    is_nearest: bool
    change: Change | None


def with_head(model: Decoder) -> dict[str, Tensor]:
    """The model's tensors for a format that writes the output matrix even when it is tied."""
    return {**model.tensors, "lm_head": model.tensors.get("lm_head", model.tensors["wte"])}


def check_tensors(
    expected: Mapping[str, Tensor],
    actual: Mapping[str, Weight],
    exact: Container[str] = (),
    allowance: Callable[[Tensor, Weight], Tolerance | Quantised] = tolerance,
) -> Finding:
    """Tensors named in `exact` get no allowance for rounding."""
    missing = sorted(expected.keys() - actual.keys())
    extra = sorted(actual.keys() - expected.keys())
    faults = [f"{name} is missing from the output" for name in missing]
    faults += [f"{name} is in the output but not in the source" for name in extra]
    measured = []
    for name, true in expected.items():
        if (weight := actual.get(name)) is None:
            continue
        if weight.values.shape != true.shape:
            faults.append(f"{name} has shape {weight.values.shape}, not {true.shape}")
            continue
        allowed = Tolerance(None) if name in exact else allowance(true, weight)
        measured.append(_measure(name, true, weight, allowed))
    ranked = sorted(measured, key=lambda each: (not each.faults, -each.error.relative, each.name))
    faults += [_fault(each, expected[each.name]) for each in ranked if each.faults]
    adapter = _check_adapter(measured)
    slopes = [each.slope for each in measured if each.slope is not None]
    total = Difference()
    for each in measured:
        total.add(each.error)
    figures = {
        "tensors": len(measured),
        "elements": total.elements,
        "encodings": dict(sorted(Counter(each.encoding for each in measured).items())),
        "faulty_tensors": len(faults),
        "missing": missing[:MOST_LISTED],
        "extra": extra[:MOST_LISTED],
        "relative_error": total.relative,
        "largest_error": total.largest,
        **({"least_slope": min(slopes), "largest_slope": max(slopes)} if slopes else {}),
        **adapter.figures,
        "worst": [_row(each) for each in ranked[:MOST_LISTED] if each.error.changed],
        "layers": _layers(measured),
    }
    return Finding([*adapter.faults, *faults], figures, adapter.notes)


def layer_of(name: str) -> tuple[str, int] | None:
    """The stack (empty, or such as `encoder`) and the number of a tensor's layer."""
    match = LAYER.match(name)
    if match is None:
        return None
    stack = (match[2] or "").removeprefix("model.").removeprefix("transformer.").rstrip(".")
    return stack, int(match[1] or match[3])


def _measure(name: str, true: Tensor, weight: Weight, allowed: Tolerance | Quantised) -> Measured:
    if isinstance(allowed, Quantised):
        found = check_rounding(true, weight.values, allowed)
        # A file that keeps a packed source's codes lacks the rounding of that source's library.
        if found.faults and (coded := codes_of(true)):
            unrounded = check_rounding(replace(coded, dtype="F32"), weight.values, allowed)
            found = found if unrounded.faults else unrounded
    else:
        error = difference(true, weight.values, allowed.each)
        beyond = f"has {error.beyond_bound} of {error.elements} values beyond the bound of its type"
        found = Rounding(error, [beyond] if error.beyond_bound else [], None, is_nearest=False)
    with np.errstate(all="ignore"):
        change = change_of(true, weight.values)
    faults = list(found.faults)
    if change and _departs(change) and not found.is_nearest:
        faults.insert(0, _holds(change))
    return Measured(
        name, weight.encoding, found.error, faults, found.slope, found.is_nearest, change
    )


def _check_adapter(measured: Sequence[Measured]) -> Finding:
    """All tensors together show a change that is too small for any one to show."""
    changes = [each.change for each in measured if each.change]
    if not changes:
        return Finding([])
    whole = together(changes)
    figures = {"adapter_slope": whole.slope, "adapter_slope_error": whole.doubt}
    unproven = [each.change for each in measured if each.change and not each.is_nearest]
    if unproven and _departs(rest := together(unproven)):
        return Finding([f"the output {_holds(rest)}"], figures)
    if whole.slope + CHANGE_DOUBTS * whole.doubt >= LEAST_CHANGE:
        return Finding([], figures)
    note = f"the output {_holds(whole)}, and rounding has lost the rest. Use more bits"
    return Finding([], figures, [note])


def _departs(change: Change) -> bool:
    leeway = CHANGE_DOUBTS * change.doubt
    least, most = LEAST_CHANGE * min(1, change.in_bf16), MOST_CHANGE * max(1, change.in_bf16)
    return not least - leeway <= change.slope <= most + leeway


def _holds(change: Change) -> str:
    return f"holds {max(0, change.slope):.0%} of the adapter's change"


def _fault(each: Measured, true: Tensor) -> str:
    origin = "" if true.name == each.name else f" ({true.name} in the source)"
    off = f"is {each.error.relative:.1%} off in {each.encoding}"
    return f"{each.name}{origin} {off}, and {', and '.join(each.faults[:2])}"


def _row(each: Measured) -> dict[str, Any]:
    return {
        "name": each.name,
        "encoding": each.encoding,
        "relative_error": each.error.relative,
        "largest_error": each.error.largest,
        "values_beyond_bound": each.error.beyond_bound,
    }


def _layers(measured: list[Measured]) -> list[dict[str, Any]]:
    groups: defaultdict[tuple[str, int], list[Measured]] = defaultdict(list)
    for each in measured:
        if place := layer_of(each.name):
            groups[place].append(each)
    rows = []
    for stack, number in sorted(groups)[:MOST_LAYERS]:
        members, total = groups[stack, number], Difference()
        for each in members:
            total.add(each.error)
        worst = max(members, key=lambda each: (each.error.relative, each.name))
        rows.append(
            {
                "stack": stack,
                "layer": number,
                "relative_error": total.relative,
                "worst_tensor": worst.name if worst.error.changed else None,
                "worst_relative_error": worst.error.relative,
            }
        )
    return rows
