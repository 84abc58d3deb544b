"""Holds an output's logits to the reference's. docs/verification.md explains the limits."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import astuple, dataclass
from typing import Any, NamedTuple

import numpy as np

from weightmill.dtypes import Array
from weightmill.verification.checks import Finding


class Limits(NamedTuple):
    # A position's logit error is counted in spreads: standard deviations of its reference logits.
    # Flat logits have a tiny KL divergence however wrong they are, but no tiny error in spreads.
    typical_error: float  # a prompt's median, which a few flips of MoE routing don't move
    kl: float  # a prompt's mean, in nats
    # Of one logit, in spreads. It binds dense models only: a near-tie between experts may break
    # either way, and then moves that position's logits by far more than rounding does.
    peak_error: float = math.inf


LIMITS = {"f32": Limits(2e-4, 1e-4, 2e-3), "f16": Limits(0.02, 0.005, 0.6)}
# For what is only measured. Its mapping is proved on the unquantised model.
UNLIMITED = Limits(math.inf, math.inf)
# For a runtime that is known to compute a right file a little otherwise than the source.
WIDER = Limits(0.3, 0.4)
# A flip between experts also reaches every later position, so this many prompts of a model with
# experts are held to the wider limits.
MOST_REROUTED = 2
# A top token is clear if it leads by this many times the typical error allowed.
CLEAR_LEAD = 4
LEAST_CLEAR_AGREEMENT = 0.9
FEWEST_CLEAR = 20


@dataclass(frozen=True)
class Positions:
    """One figure per position."""

    error: Array  # root mean square, in spreads
    peak: Array  # the largest error, in spreads
    largest: Array  # the largest error, in logits
    kl: Array
    agrees: Array
    lead: Array  # of the reference's top token over its second, in spreads
    reference_loss: Array  # of the next token, so one fewer
    output_loss: Array


def limits_for(*encodings: str) -> Limits:
    """Those of the coarsest. Coarser than f16, only the unquantised model is held to any."""
    rounded = {each for each in encodings if not re.fullmatch(r"f32|f64|[iu]\d+", each)}
    if not rounded:
        return LIMITS["f32"]
    return LIMITS["f16"] if rounded == {"f16"} else UNLIMITED


def check_logits(
    prompts: Mapping[str, Sequence[int]],
    reference: Iterable[Array],
    output: Iterable[Array],
    limits: Limits,
    *,
    routed: bool,
) -> Finding:
    """Both give [positions, vocabulary] for each prompt. `routed` is whether there are experts."""
    measured = {}
    for (name, ids), want, got in zip(prompts.items(), reference, output, strict=True):
        if got.shape != want.shape:
            return Finding([f"prompt '{name}' gives logits of shape {got.shape}, not {want.shape}"])
        if not np.isfinite(got).all():
            return Finding([f"prompt '{name}' gives logits that are NaN or infinite"])
        measured[name] = _positions(ids, want, got)
    if routed:
        limits = limits._replace(peak_error=math.inf)
    worst_first = sorted(measured, key=lambda name: -_excess(measured[name], limits)[0])
    faults = []
    for rank, name in enumerate(worst_first):
        rerouted = routed and rank < MOST_REROUTED
        excess, text = _excess(measured[name], max(limits, WIDER) if rerouted else limits)
        if excess > 1:
            faults.append(f"prompt '{name}' has {text}")
    whole = Positions(*map(np.concatenate, zip(*map(astuple, measured.values()), strict=True)))
    clear = whole.agrees[whole.lead > CLEAR_LEAD * limits.typical_error]
    if len(clear) >= FEWEST_CLEAR and clear.mean() < LEAST_CLEAR_AGREEMENT:
        least = min(measured, key=lambda name: measured[name].agrees.mean())
        faults.append(
            f"the top token differs at {np.sum(~clear)} of the {len(clear)} positions where it is "
            f"clear, most of all in prompt '{least}'"
        )
    figures = {
        **_figures(whole),
        "clear_top1_agreement": float(clear.mean()) if len(clear) else None,
        "limits": limits._asdict(),
        "worst_prompt": worst_first[0],
        "prompts": [{"name": name, **_figures(each)} for name, each in measured.items()],
    }
    return Finding(faults, figures)


def _positions(ids: Sequence[int], reference: Array, output: Array) -> Positions:
    rows = [_position(*pair) for pair in zip(reference, output, [*ids[1:], 0], strict=True)]
    error, peak, largest, kl, agrees, lead, reference_loss, output_loss = np.array(rows).T
    return Positions(
        error, peak, largest, kl, agrees > 0, lead, reference_loss[:-1], output_loss[:-1]
    )


def _position(reference: Array, output: Array, following: int) -> tuple[float, ...]:
    want, got = _log_softmax(reference), _log_softmax(output)
    # A shift of all logits changes no probability, and a runtime may report only probabilities.
    error = got - want
    error -= error.mean()
    spread = max(want.std(), 1e-30)
    largest = np.abs(error).max()
    second, first = np.partition(want, -2)[-2:]
    return (
        error.std() / spread,
        largest / spread,
        largest,
        max(0.0, np.sum(np.exp(want) * (want - got))),
        float(want[got.argmax()] == first),
        (first - second) / spread,
        -want[following],
        -got[following],
    )


def _log_softmax(logits: Array) -> Array:
    shifted: Array = logits.astype(np.float64) - float(logits.max())
    shifted -= np.log(np.exp(shifted).sum())
    return shifted


def _excess(each: Positions, limits: Limits) -> tuple[float, str]:
    """How many times its limit the prompt's worst figure is, and that figure in words."""
    figures = (
        ("a typical logit error of {:.3g} spreads", np.median(each.error), limits.typical_error),
        ("a KL divergence of {:.3g}", each.kl.mean(), limits.kl),
        ("a peak logit error of {:.3g} spreads", each.peak.max(), limits.peak_error),
    )
    return max(
        (float(value / limit), f"{text.format(value)}, over the limit of {limit:g}")
        for text, value, limit in figures
    )


def _figures(each: Positions) -> dict[str, Any]:
    return {
        "positions": len(each.kl),
        "top1_agreement": float(each.agrees.mean()),
        "kl_divergence": float(each.kl.mean()),
        "typical_error": float(np.median(each.error)),
        "peak_error": float(each.peak.max()),
        "largest_logit_error": float(each.largest.max()),
        "reference_perplexity": _perplexity(each.reference_loss),
        "perplexity": _perplexity(each.output_loss),
    }


def _perplexity(losses: Array) -> float | None:
    return math.exp(min(float(losses.mean()), 700.0)) if len(losses) else None
