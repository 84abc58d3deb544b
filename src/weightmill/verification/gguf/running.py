"""A GGUF file at work in llama.cpp, beside the source at the same work."""

import gc
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from blake3 import blake3
from gguf import Keys, PoolingType

from weightmill.dtypes import Array
from weightmill.errors import WeightmillError
from weightmill.formats.gguf.header import pack_fields
from weightmill.formats.gguf.model import GgufModel
from weightmill.runtime import llama_cpp
from weightmill.verification import tasks
from weightmill.verification.behaviour import (
    LENGTH_STEP,
    Prompt,
    Subject,
    check_behaviour,
    fitted,
    proved,
    require_finite,
)
from weightmill.verification.checks import Finding, NotRun
from weightmill.verification.gguf.unquantised import fields_in, unquantised
from weightmill.verification.logits import UNLIMITED, WIDER, Limits, check_logits, limits_for
from weightmill.verification.prompts import DOCUMENTS, MOST_TOKENS, QUERY
from weightmill.verification.reference import (
    attempting,
    require_memory,
    require_program,
    require_torch,
)
from weightmill.verification.source import Rederived
from weightmill.verification.tokens import departure

RUNTIME = "llama.cpp"
PACKAGE = "llama.cpp, for example from conda-forge"
SOURCE_GGUF = "llama.cpp on the source GGUF"
POOLINGS = {PoolingType.MEAN: "mean", PoolingType.CLS: "cls", PoolingType.LAST: "lasttoken"}
MOST_GENERATED = 16
ROUNDED_RAMP = (
    "this llama.cpp rounds the ends of YaRN's ramp, though the file and the source say not to"
)
TIED_SCORES = (
    "the indexer chooses among a prompt's tokens, and the runtimes break ties in its scores apart"
)
WIDENED = (
    f"the logits are held to the wider limits of {WIDER.typical_error} spreads and {WIDER.kl} nats"
)
Result = TypeVar("Result")


@dataclass(frozen=True)
class Trial:
    path: Path
    sources: Rederived
    source_file: Path | None  # if the source is a GGUF
    fields: Mapping[str, Any]  # those that the source maps to
    subject: Subject
    limits: Limits


def task_of(fields: Mapping[str, Any]) -> tuple[str, Callable[[Trial], Finding]]:
    """The name of the check that shows what the model is for, and that check."""
    pooling = _pooling(fields)
    if pooling == PoolingType.RANK:
        return "scores", _scores
    if pooling in POOLINGS or _field(fields, Keys.Attention.CAUSAL) is False:
        return "embeddings", _embeddings
    if _field(fields, Keys.LLM.DECODER_START_TOKEN_ID) is not None:
        return "generation", _generation
    return "logits", _logits


def check_running(trial: Trial, model: GgufModel, encodings: Collection[str]) -> Finding:
    """`trial` has the limits of the unquantised model, and `encodings` are those of its file."""
    check, own = task_of(trial.fields)[1], limits_for(*encodings)
    if own != UNLIMITED:
        return check(replace(trial, limits=max(own, trial.limits)))
    measured, fields = check(replace(trial, limits=UNLIMITED)), fields_in(trial.path)

    def prove() -> Finding:
        with unquantised(fields, model) as path:
            if trial.source_file is None:
                return check(replace(trial, path=path))
            # llama.cpp rounds its activations to suit a file's types, so the source is widened too.
            with unquantised(fields_in(trial.source_file), model) as source_file:
                return check(replace(trial, path=path, source_file=source_file))

    return proved(measured, trial.sources.once(blake3(pack_fields(fields)).digest(), prove))


def _logits(trial: Trial) -> Finding:
    require_program(llama_cpp.EVALUATE, PACKAGE)

    def evaluate(prompts: Mapping[str, Prompt], path: Path = trial.path) -> Iterator[Array]:
        for name, prompt in prompts.items():
            ids, logits = llama_cpp.evaluate(path, prompt.text, flags=_ramp_flags(trial.fields))
            if ids != prompt.ids:
                raise WeightmillError(departure(name, prompt.ids, ids))
            yield logits

    if trial.source_file is None:
        check = partial(check_behaviour, trial.sources, trial.subject)
        finding = check(trial.limits, RUNTIME, evaluate)
        if finding.faults and (cause := _known_difference(trial.fields)):
            wider = check(max(trial.limits, WIDER), RUNTIME, evaluate)
            return replace(wider, notes=[f"{cause}, so {WIDENED}"])
        return finding
    prompts = fitted(trial.subject, LENGTH_STEP)
    with attempting("llama.cpp cannot run the source"):
        expected = list(evaluate(prompts, trial.source_file))
    require_finite(expected)
    ids = {name: prompt.ids for name, prompt in prompts.items()}
    found, routed = evaluate(prompts), trial.subject.routed
    return _by(SOURCE_GGUF, check_logits(ids, expected, found, trial.limits, routed=routed))


def _ramp_flags(fields: Mapping[str, Any]) -> list[str]:
    """Most graphs do not read YaRN's betas from a file, so its user is told to give them."""
    flags = []
    for end in ("fast", "slow"):
        if beta := _field(fields, "{arch}.rope.scaling.yarn_beta_" + end):
            flags += [f"--yarn-beta-{end}", str(beta)]
    return flags


def _known_difference(fields: Mapping[str, Any]) -> str | None:
    """Why llama.cpp may compute a right file a little otherwise than transformers the source."""
    if _field(fields, "{arch}.rope.scaling.yarn_truncate") is False:
        return ROUNDED_RAMP
    chosen = _field(fields, "{arch}.attention.indexer.top_k") or MOST_TOKENS
    return TIED_SCORES if chosen < MOST_TOKENS else None


def _embeddings(trial: Trial) -> Finding:
    require_program(llama_cpp.EMBED, PACKAGE)
    if (pooling := POOLINGS.get(_pooling(trial.fields))) is None:
        raise NotRun("the source names no pooling, so it has no vector for a text")
    prompts = fitted(trial.subject)
    texts, ids = zip(*prompts.values(), strict=True)
    reference, expected = _reference(
        trial,
        lambda path: llama_cpp.embed(path, texts),
        lambda torch_tasks: torch_tasks.embeddings(trial.sources, ids, pooling),
    )
    found = llama_cpp.embed(trial.path, texts)
    return _by(reference, tasks.check_embeddings(list(prompts), expected, found, trial.limits))


def _scores(trial: Trial) -> Finding:
    require_program(llama_cpp.EMBED, PACKAGE)
    pairs = [(QUERY, document) for document in DOCUMENTS.values()]
    template = trial.fields.get(Keys.Tokenizer.CHAT_TEMPLATE_N.format(name="rerank"))
    is_causal = _field(trial.fields, Keys.Attention.CAUSAL) is not False
    reference, expected = _reference(
        trial,
        lambda path: llama_cpp.rank(path, pairs),
        lambda torch_tasks: torch_tasks.scores(trial.sources, pairs, template, is_causal=is_causal),
    )
    found = llama_cpp.rank(trial.path, pairs)
    return _by(reference, tasks.check_scores(list(DOCUMENTS), expected, found, trial.limits))


def _generation(trial: Trial) -> Finding:
    """None of llama.cpp's programs shows the logits of an encoder-decoder."""
    require_program(llama_cpp.COMPLETE, PACKAGE)
    if trial.source_file is not None:
        raise NotRun("llama.cpp shows no logits of an encoder-decoder, to judge the output's by")
    prompts, end = fitted(trial.subject), [trial.fields[Keys.Tokenizer.EOS_ID]]
    choices = {
        name: [*llama_cpp.complete(trial.path, text, MOST_GENERATED)[1:], *end][:MOST_GENERATED]
        for name, (text, _) in prompts.items()
    }
    pairs = [(prompts[name].ids, answer) for name, answer in choices.items()]
    reference, expected = _in_transformers(
        trial, lambda torch_tasks: torch_tasks.decoder_logits(trial.sources, pairs)
    )
    require_finite(expected)
    return _by(reference, tasks.check_choices(choices, expected, trial.limits))


def _reference(
    trial: Trial, of_gguf: Callable[[Path], Array], of_model: Callable[[Any], tuple[str, Array]]
) -> tuple[str, Array]:
    if trial.source_file is None:
        name, expected = trial.sources.once("task", lambda: _in_transformers(trial, of_model))
    else:
        with attempting("llama.cpp cannot run the source"):
            name, expected = SOURCE_GGUF, of_gguf(trial.source_file)
    require_finite(expected)
    return name, expected


def _in_transformers(trial: Trial, compute: Callable[[Any], Result]) -> Result:
    """`compute` is given the module `torch_tasks`, which only then can be imported."""
    require_memory(trial.subject.weights, 0, trial.sources.settings.verify_memory)
    require_torch("The reference")
    from weightmill.verification import torch_models, torch_tasks

    with attempting("transformers cannot run the source"), torch_models.quietly():
        result = compute(torch_tasks)
    gc.collect()  # the model's modules refer to each other, and the output needs their memory
    return result


def _by(reference: str, finding: Finding) -> Finding:
    return Finding(finding.faults, {"reference": reference, "runtime": RUNTIME, **finding.figures})


def _field(fields: Mapping[str, Any], template: str) -> Any:
    return fields.get(template.format(arch=fields[Keys.General.ARCHITECTURE]))


def _pooling(fields: Mapping[str, Any]) -> Any:
    return _field(fields, Keys.LLM.POOLING_TYPE)
