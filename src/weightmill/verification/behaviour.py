"""The logits check of a language model."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from weightmill.dtypes import Array
from weightmill.formats.inputs import Sources
from weightmill.models.decoder.model import Decoder
from weightmill.sources.tokenizers.codec import Codec
from weightmill.verification.checks import Finding, NotRun
from weightmill.verification.logits import Limits, check_logits
from weightmill.verification.prompts import MOST_TOKENS, PROMPTS
from weightmill.verification.reference import reference_logits, require_memory

# llama-results leaves no room for padding, and aborts on other lengths if the vocabulary is odd.
LENGTH_STEP = 4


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
    sources: Sources,
    subject: Subject,
    limits: Limits,
    runtime: str,
    evaluate: Evaluate,
    **rope: Any,
) -> Finding:
    """`rope` replaces rotary parameters in the reference."""
    prompts = fitted(subject, LENGTH_STEP)
    ids = {name: prompt.ids for name, prompt in prompts.items()}
    logits = sum(map(len, ids.values())) * subject.tokens
    require_memory(subject.weights, logits, sources.settings.verify_memory)
    reference, expected = reference_logits(sources, ids, **rope)
    require_finite(expected)
    finding = check_logits(ids, expected, evaluate(prompts), limits, routed=subject.routed)
    return Finding(finding.faults, {"reference": reference, "runtime": runtime, **finding.figures})


def require_finite(results: Iterable[Array]) -> None:
    if not all(np.isfinite(each).all() for each in results):
        raise NotRun("the source itself gives results that are NaN or infinite")


def fitted(subject: Subject, step: int = 1) -> dict[str, Prompt]:
    """Each prompt cut to a multiple of `step` ids. As text, because llama.cpp takes no ids."""
    prompts, most = {}, min(subject.context, MOST_TOKENS)
    for name, text in PROMPTS.items():
        while text and (len(ids := subject.encode(text)) > most or len(ids) % step):
            text = text[:-1]
        if text and ids:
            prompts[name] = Prompt(text, list(ids))
    if not prompts:
        raise NotRun("the source's tokenizer gives no ids that fit the model's context")
    return prompts
