"""The logits check of a language model."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from weightmill.dtypes import Array
from weightmill.models.decoder.model import Decoder
from weightmill.sources.tokenizers.codec import Codec
from weightmill.verification.checks import Finding, NotRun
from weightmill.verification.logits import UNLIMITED, Limits, check_logits
from weightmill.verification.prompts import MOST_TOKENS, PROMPTS
from weightmill.verification.reference import reference_logits, require_memory
from weightmill.verification.source import Rederived

# llama-results leaves no room for padding, and aborts on other lengths if the vocabulary is odd.
LENGTH_STEP = 4
OF_THE_PROOF = ("limits", "required_cosine", "worst_prompt", "clear_top1_agreement")


class Prompt(NamedTuple):
    text: str
    ids: list[int]


# Gives an output's logits for each prompt in turn. Ids and columns are the source's.
Evaluate = Callable[[Mapping[str, Prompt]], Iterable[Array]]


@dataclass(frozen=True)
class Subject:
    """What the check needs to know of a model."""

    encode: Callable[[str], Sequence[int]]
    tokens: int
    context: int
    weights: int
    routed: bool


def subject_of(model: Decoder) -> Subject:
    config = model.config
    weights = sum(tensor.size for tensor in model.tensors.values())
    routed = config.experts is not None and any(config.experts.mask)
    encode = Codec(model.vocabulary).encode
    return Subject(encode, len(model.vocabulary.tokens), config.max_seq_len, weights, routed)


def check_behaviour(
    sources: Rederived,
    subject: Subject,
    limits: Limits,
    runtime: str,
    evaluate: Evaluate,
    unquantised: Evaluate | None = None,
) -> Finding:
    """`unquantised` runs the output with the source's values in place of its rounded ones.

    If it is given, the limits bind that, and the output itself must only run.
    """
    if unquantised is not None:
        proof = check_behaviour(sources, subject, limits, runtime, unquantised)
        return proved(check_behaviour(sources, subject, UNLIMITED, runtime, evaluate), proof)
    prompts = fitted(subject, LENGTH_STEP)
    ids = {name: prompt.ids for name, prompt in prompts.items()}
    logits = sum(map(len, ids.values())) * subject.tokens
    require_memory(subject.weights, logits, sources.settings.verify_memory)
    reference, expected = sources.once(f"logits {ids}", lambda: reference_logits(sources, ids))
    require_finite(expected)
    finding = check_logits(ids, expected, evaluate(prompts), limits, routed=subject.routed)
    return Finding(finding.faults, {"reference": reference, "runtime": runtime, **finding.figures})


def proved(measured: Finding, proof: Finding) -> Finding:
    """The output's own figures, with the verdict on its unquantised model."""
    of_proof = {key: value for key, value in proof.figures.items() if key in OF_THE_PROOF}
    numbers = {key: value for key, value in proof.figures.items() if isinstance(value, float)}
    return Finding(
        [*measured.faults, *(f"unquantised, {fault}" for fault in proof.faults)],
        {**measured.figures, **of_proof, "unquantised": numbers},
        proof.notes,
    )


def require_finite(results: Iterable[Array]) -> None:
    if not all(np.isfinite(each).all() for each in results):
        raise NotRun("the source itself gives results that are NaN or infinite")


def fitted(subject: Subject, step: int = 1) -> dict[str, Prompt]:
    """Each prompt cut to a multiple of `step` ids. As text, because llama.cpp takes no ids."""
    prompts, most = {}, min(subject.context, MOST_TOKENS)
    for name, text in PROMPTS.items():
        while text and (ids := subject.encode(text)):
            if not (excess := len(ids) - min(len(ids), most) // step * step):
                break
            text = text[: -max(1, excess * len(text) // len(ids))]
        if text and ids:
            prompts[name] = Prompt(text, list(ids))
    if not prompts:
        raise NotRun("the source's tokenizer gives no ids that fit the model's context")
    return prompts
