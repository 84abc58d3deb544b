"""model.pap, in both versions."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from weightmill.dtypes import Array
from weightmill.errors import WeightmillError
from weightmill.formats.contents import Weight
from weightmill.formats.inputs import Sources
from weightmill.formats.pap.read import read, read_decoder
from weightmill.models.decoder.model import Decoder, DecoderConfig
from weightmill.runtime.decoder import Runner
from weightmill.settings import Settings
from weightmill.sources.tokenizers.byte_level import from_bytes
from weightmill.sources.tokenizers.codec import Codec
from weightmill.sources.tokenizers.spelling import token_bytes
from weightmill.sources.tokenizers.vocabulary import Vocabulary
from weightmill.tensors.recipes.tensor import Tensor
from weightmill.tensors.recipes.views import take, transpose
from weightmill.verification.behaviour import Prompt, check_behaviour, subject_of
from weightmill.verification.checks import Finding, Plan
from weightmill.verification.logits import limits_for
from weightmill.verification.tensors import check_tensors, with_head
from weightmill.verification.tokens import check_ids, check_vocabulary, source_tokenizer

RUNTIME = "weightmill's runner"
TABLES = ("wte", "wpe")  # the only matrices that the file does not transpose


def plan(path: Path, sources: Sources, settings: Settings) -> Plan:
    model = sources.decoder()
    contents, written = cache(partial(read, path)), cache(partial(read_decoder, path))
    with path.open("rb") as file:
        version_1 = file.read(8)[4:] == (1).to_bytes(4, "little")

    @cache
    def source_ids() -> Array:
        """The source's id of each token of the file."""
        return _renumbering(model.vocabulary) if version_1 else np.arange(model.config.vocab_size)

    def tensors() -> Finding:
        expected = with_head(model) if version_1 else dict(model.tensors)
        for name in expected.keys() & {"wte", "lm_head"}:
            expected[name] = take(expected[name], source_ids())
        return check_tensors(*_as_stored(expected, contents().weights))

    def vocabulary() -> Finding:
        spelled = token_bytes(model.vocabulary)
        return check_vocabulary([spelled[number] for number in source_ids()], contents().tokens)

    def token_ids() -> Finding:
        source = source_tokenizer(sources.source, model.vocabulary)
        codec = Codec(_of_same_size(written(), model).vocabulary)
        return check_ids(source, RUNTIME, lambda text: source_ids()[codec.encode(text)].tolist())

    def evaluate(prompts: Mapping[str, Prompt]) -> Iterator[Array]:
        runner, file_ids = Runner(_of_same_size(written(), model)), np.argsort(source_ids())
        for prompt in prompts.values():
            runner.reset()
            yield runner.feed(file_ids[prompt.ids].tolist())[:, file_ids]

    return {
        "tensors": tensors,
        "configuration": lambda: _check_config(model.config, written().config, version_1),
        "vocabulary": vocabulary,
        "token_ids": token_ids,
        "logits": lambda: check_behaviour(
            sources, subject_of(model), limits_for(settings.dtype), RUNTIME, evaluate
        ),
    }


def _renumbering(vocabulary: Vocabulary) -> Array:
    """Version 1 has the bytes, then what each merge makes, then the rest in the source's order."""
    ids = {token: number for number, token in reversed(list(enumerate(vocabulary.tokens)))}
    made = [from_bytes(bytes([byte])) for byte in range(256)]
    made += [first + second for first, second in vocabulary.merges]
    if not ids.keys() >= set(made):
        raise WeightmillError("the file is version 1, which cannot hold the source's tokenizer")
    first = [ids[token] for token in made]
    return np.array([*first, *sorted(set(range(len(vocabulary.tokens))) - set(first))])


def _of_same_size(written: Decoder, source: Decoder) -> Decoder:
    found, expected = written.config.vocab_size, source.config.vocab_size
    if found != expected:
        raise WeightmillError(f"the output has {found} tokens, and the source {expected}")
    return written


def _as_stored(
    expected: Mapping[str, Tensor], actual: Mapping[str, Weight]
) -> tuple[dict[str, Tensor], dict[str, Weight]]:
    """A q8 error is bounded by its block, and blocks run through the matrix as it is stored."""
    expected, actual = dict(expected), dict(actual)
    for name, weight in actual.items():
        fits = name in expected and expected[name].shape == weight.values.shape
        if (
            fits
            and weight.encoding == "q8"
            and len(weight.values.shape) == 2
            and name not in TABLES
        ):
            expected[name] = transpose(expected[name])
            actual[name] = replace(weight, values=transpose(weight.values))
    return expected, actual


def _check_config(source: DecoderConfig, written: DecoderConfig, version_1: bool) -> Finding:
    """A wrong number here could hide in the error of a quantised model's logits."""
    expected, found = _flat(asdict(source)), _flat(asdict(written))
    if version_1:  # it records no family, and has a head of its own even when tied
        del expected["family"], expected["tied"]
    faults = [
        f"{key} is {found.get(key)}, and the source has {value}"
        for key, value in expected.items()
        if not _same(value, found.get(key))
    ]
    return Finding(faults, {"fields": len(expected)})


def _flat(fields: Mapping[str, Any]) -> dict[str, Any]:
    flat = {}
    for key, value in fields.items():
        if isinstance(value, Mapping):
            flat.update({f"{key}.{inner}": item for inner, item in value.items()})
        else:
            flat[key] = value
    return flat


def _same(expected: object, found: object) -> bool:
    if isinstance(expected, float) and isinstance(found, float):
        return math.isclose(expected, found, rel_tol=1e-6)  # the header holds float32
    return expected == found
