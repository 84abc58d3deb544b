"""The logits check of a language model."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from weightmill.dtypes import Array
from weightmill.formats.inputs import Sources
from weightmill.models.decoder.model import Decoder
from weightmill.sources.tokenizers.codec import Codec
from weightmill.sources.tokenizers.vocabulary import Vocabulary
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

    vocabulary: Vocabulary
    context: int
    weights: int
    routed: bool


def subject_of(model: Decoder) -> Subject:
    config = model.config
    weights = sum(tensor.size for tensor in model.tensors.values())
    routed = config.experts is not None and any(config.experts.mask)
    return Subject(model.vocabulary, config.max_seq_len, weights, routed)


def check_behaviour(
    sources: Sources, subject: Subject, limits: Limits, runtime: str, evaluate: Evaluate
) -> Finding:
    prompts = _fitted(Codec(subject.vocabulary), min(subject.context, MOST_TOKENS))
    if not prompts:
        raise NotRun("the source's tokenizer gives no ids that fit the model's context")
    ids = {name: prompt.ids for name, prompt in prompts.items()}
    logits = sum(map(len, ids.values())) * len(subject.vocabulary.tokens)
    require_memory(subject.weights, logits, sources.settings.verify_memory)
    reference, expected = reference_logits(sources, ids)
    if not all(np.isfinite(each).all() for each in expected):
        raise NotRun("the source itself gives logits that are NaN or infinite")
    finding = check_logits(ids, expected, evaluate(prompts), limits, routed=subject.routed)
    return Finding(finding.faults, {"reference": reference, "runtime": runtime, **finding.figures})


def _fitted(codec: Codec, most: int) -> dict[str, Prompt]:
    """Each prompt cut as text, because llama.cpp takes no ids."""
    prompts = {}
    for name, text in PROMPTS.items():
        while text and (len(ids := codec.encode(text)) > most or len(ids) % LENGTH_STEP):
            text = text[:-1]
        if text and ids:
            prompts[name] = Prompt(text, ids)
    return prompts
