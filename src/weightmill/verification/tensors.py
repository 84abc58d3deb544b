"""The tensor check: every tensor of an output, held to the source."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass
from typing import Any

from weightmill.formats.contents import Weight
from weightmill.models.decoder.model import Decoder
from weightmill.tensors.recipes.tensor import Tensor
from weightmill.verification.bounds import Tolerance, tolerance
from weightmill.verification.checks import Finding
from weightmill.verification.difference import Difference, difference

MOST_LISTED = 10
MOST_LAYERS = 512
LAYER = re.compile(r"(?:l|layer)(\d+)\b|(.*?)\b(?:layers|blocks?|blk|h|mtp_layers)\.(\d+)\.")


@dataclass(frozen=True)
class Measured:
    name: str
    encoding: str
    error: Difference
    within: bool


def with_head(model: Decoder) -> dict[str, Tensor]:
    """The model's tensors for a format that writes the output matrix even when it is tied."""
    return {**model.tensors, "lm_head": model.tensors.get("lm_head", model.tensors["wte"])}


def check_tensors(
    expected: Mapping[str, Tensor],
    actual: Mapping[str, Weight],
    exact: Container[str] = (),
    allowance: Callable[[Tensor, Weight], Tolerance] = tolerance,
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
        error = difference(true, weight.values, allowed.each)
        measured.append(Measured(name, weight.encoding, error, allowed.allows(error)))
    ranked = sorted(measured, key=lambda each: (each.within, -each.error.relative, each.name))
    faults += [_fault(each, expected[each.name]) for each in ranked if not each.within]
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
        "worst": [_row(each) for each in ranked[:MOST_LISTED] if each.error.changed],
        "layers": _layers(measured),
    }
    return Finding(faults, figures)


def layer_of(name: str) -> tuple[str, int] | None:
    """The stack (empty, or such as `encoder`) and the number of a tensor's layer."""
    match = LAYER.match(name)
    if match is None:
        return None
    stack = (match[2] or "").removeprefix("model.").removeprefix("transformer.").rstrip(".")
    return stack, int(match[1] or match[3])


def _fault(each: Measured, true: Tensor) -> str:
    origin = "" if true.name == each.name else f" ({true.name} in the source)"
    return (
        f"{each.name}{origin} is {each.error.relative:.1%} off, with {each.error.beyond_bound} of "
        f"{each.error.elements} values beyond the error bound of {each.encoding}"
    )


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
