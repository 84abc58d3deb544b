"""The checks of models that give no logits to compare: embedders, rerankers, encoder-decoders."""

import math
from collections.abc import Mapping, Sequence
from itertools import permutations
from typing import Any

import numpy as np

from weightmill.dtypes import Array
from weightmill.verification.checks import Finding
from weightmill.verification.logits import CLEAR_LEAD, UNLIMITED, Limits

LEAST_COSINE = 0.9995
SCORE_ERROR = 0.01


def check_embeddings(
    names: Sequence[str], expected: Array, found: Array, limits: Limits
) -> Finding:
    if found.shape != expected.shape:
        return Finding([f"the vectors have {found.shape[-1]} values, not {expected.shape[-1]}"])
    with np.errstate(all="ignore"):
        lengths = np.linalg.norm(expected, axis=1) * np.linalg.norm(found, axis=1)
        cosines = np.nan_to_num((expected * found).sum(1, dtype=np.float64) / lengths, nan=-2.0)
    least = -1 if limits == UNLIMITED else LEAST_COSINE  # which only a NaN is under
    faults = [
        f"prompt '{names[n]}' has a cosine of {cosines[n]:.5f}, under the limit of {least:g}"
        for n in np.argsort(cosines)
        if cosines[n] < least
    ]
    figures = {
        "texts": len(names),
        "least_cosine": float(cosines.min()),
        "mean_cosine": float(cosines.mean()),
        "required_cosine": least,
    }
    return Finding(faults, figures)


def check_scores(names: Sequence[str], expected: Array, found: Array, limits: Limits) -> Finding:
    """Both are [documents, labels]. The first label ranks the documents."""
    if found.shape != expected.shape:
        return Finding([f"there are {found.shape[-1]} labels, not {expected.shape[-1]}"])
    limit = math.inf if limits == UNLIMITED else SCORE_ERROR
    errors = np.nan_to_num(np.abs(found - expected), nan=np.inf).max(1)
    faults = [
        f"document '{names[n]}' has the score {found[n, 0]:.4f}, and {expected[n, 0]:.4f} in the "
        f"source: the limit on the difference is {limit:.3g}"
        for n in np.argsort(-errors)
        if errors[n] >= limit
    ]
    swapped = [
        (a, b)
        for a, b in permutations(range(len(names)), 2)
        if expected[a, 0] > expected[b, 0] and not found[a, 0] > found[b, 0]
    ]
    faults += [
        f"document '{names[b]}' ranks above '{names[a]}', and below it in the source"
        for a, b in swapped
        if expected[a, 0] - expected[b, 0] > limit
    ]
    figures = {
        "documents": len(names),
        "same_order": not swapped,
        "largest_score_error": float(errors.max()),
        "limits": {"score_error": limit},
    }
    return Finding(faults, figures)


def check_choices(
    choices: Mapping[str, Sequence[int]], expected: Sequence[Array], limits: Limits
) -> Finding:
    """Each token that the output chose must be the source's best there, or nearly tied with it."""
    limit = CLEAR_LEAD * limits.typical_error
    faults, behind = [], list[float]()
    for (name, ids), logits in zip(choices.items(), expected, strict=True):
        gaps = (logits.max(1) - logits[np.arange(len(ids)), ids]) / logits.std(1)
        behind += gaps.tolist()
        if gaps[worst := int(gaps.argmax())] > limit:
            faults.append(
                f"prompt '{name}' goes on with token {ids[worst]} at position {worst}, which the "
                f"source puts {gaps[worst]:.3g} spreads behind token {logits[worst].argmax()}"
            )
    figures: dict[str, Any] = {
        "positions": len(behind),
        "top1_agreement": float(np.equal(behind, 0).mean()),
        "largest_gap": max(behind),
        "limits": {"gap": limit},
    }
    return Finding(faults, figures)
