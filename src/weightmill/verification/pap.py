"""model.pap, in both versions."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from weightmill.dtypes import Array
from weightmill.errors import WeightmillError
from weightmill.formats.contents import Weight
from weightmill.formats.pap.file import PapFile, parse
from weightmill.formats.pap.header import DTYPES, MAGIC, TABLES, header_of
from weightmill.formats.pap.json import canonical_json
from weightmill.formats.pap.read import read, read_decoder
from weightmill.formats.pap.tokenizer import tokenizer_metadata
from weightmill.models.decoder.model import Decoder
from weightmill.runtime.decoder import Runner
from weightmill.settings import Settings
from weightmill.sources.tokenizers.byte_level import from_bytes
from weightmill.sources.tokenizers.codec import Codec
from weightmill.sources.tokenizers.spelling import token_bytes
from weightmill.sources.tokenizers.vocabulary import TokenType, Vocabulary
from weightmill.tensors.recipes.tensor import Tensor
from weightmill.tensors.recipes.views import take, transpose
from weightmill.verification.behaviour import Prompt, check_behaviour, subject_of
from weightmill.verification.checks import Finding, Plan, Recognised
from weightmill.verification.declared import Declared, declared_by, declared_faults
from weightmill.verification.fields import departure, field_faults, flattened
from weightmill.verification.folders import starts_with
from weightmill.verification.logits import LIMITS, UNLIMITED, limits_for
from weightmill.verification.source import Rederived
from weightmill.verification.tensors import check_tensors, with_head
from weightmill.verification.tokens import (
    Chat,
    chat_of,
    check_ids,
    check_vocabulary,
    source_tokenizers,
)

RUNTIME = "weightmill's runner"
# Version 1 records no family, and has a head of its own even when tied.
HARMLESS_IN_VERSION_1 = "family|tied|tie_weights"


def recognise(path: Path, settings: Settings) -> Recognised | None:
    if not starts_with(path, MAGIC):
        return None
    return Recognised("model.pap", {"dtype": DTYPES[parse(path).header.dtype]})


def plan(path: Path, sources: Rederived, settings: Settings) -> Plan:
    model = sources.decoder()
    declared = None if sources.source.pap else declared_by(sources.source)
    contents, written = cache(partial(read, path)), cache(partial(read_decoder, path))
    version_1 = starts_with(path, MAGIC + (1).to_bytes(4, "little"))

    @cache
    def source_ids() -> Array:
        """The source's id of each token of the file."""
        return _renumbering(model.vocabulary) if version_1 else np.arange(model.config.vocab_size)

    def unrounded() -> dict[str, Tensor]:
        """The source's tensors as the file should have them."""
        expected = with_head(model) if version_1 else dict(model.tensors)
        for name in expected.keys() & {"wte", "lm_head"}:
            expected[name] = take(expected[name], source_ids())
        return expected

    def vocabulary() -> Finding:
        spelled = token_bytes(model.vocabulary)
        finding = check_vocabulary([spelled[number] for number in source_ids()], contents().tokens)
        faults = _tokenizer_faults(model.vocabulary, written().vocabulary, declared, version_1)
        return Finding([*finding.faults, *faults], finding.figures)

    def token_ids() -> Finding:
        held = _of_same_size(written(), model).vocabulary
        codec, source = Codec(held), chat_of(declared) if declared else _chat(model.vocabulary)
        return check_ids(
            source_tokenizers(sources, model.config.vocab_size),
            RUNTIME,
            lambda text, framed: source_ids()[codec.encode(text, framed)].tolist(),
            None if version_1 else (source, _chat(held)),
        )

    def evaluate(tensors: Mapping[str, Tensor], prompts: Mapping[str, Prompt]) -> Iterator[Array]:
        held, file_ids = _of_same_size(written(), model), np.argsort(source_ids())
        fitting = {n: t for n, t in tensors.items() if t.shape == held.tensors.get(n, t).shape}
        runner = Runner(replace(held, tensors={**held.tensors, **fitting}))
        for prompt in prompts.values():
            runner.reset()
            yield runner.feed(file_ids[prompt.ids].tolist())[:, file_ids]

    def logits() -> Finding:
        check = partial(check_behaviour, sources, subject_of(model))
        limits, own = (
            limits_for(*(place.dtype for place in parse(path).places)),
            partial(evaluate, {}),
        )
        if limits != UNLIMITED:
            return check(limits, RUNTIME, own)
        return check(LIMITS["f32"], RUNTIME, own, partial(evaluate, unrounded()))

    return {
        "tensors": lambda: check_tensors(*_as_stored(unrounded(), contents().weights)),
        "configuration": lambda: _check_config(model, written(), parse(path)),
        "vocabulary": vocabulary,
        "token_ids": token_ids,
        "logits": logits,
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


def _check_config(source: Decoder, written: Decoder, file: PapFile) -> Finding:
    """A wrong number here could hide in the error of a quantised model's logits."""
    version, vocabulary = file.header.version, source.vocabulary
    special = vocabulary.types.count(TokenType.CONTROL)
    if version == 1:
        special = len(vocabulary.tokens) - 256 - len(vocabulary.merges)
    dtype = max((place.dtype for place in file.places), key=DTYPES.index)
    header = header_of(source.config, version, dtype, len(vocabulary.merges), special)._asdict()
    expected, found = header | asdict(source.config), file.header._asdict() | asdict(written.config)
    harmless = HARMLESS_IN_VERSION_1 if version == 1 else "(?!)"
    faults = list(field_faults("", expected, found, harmless))
    return Finding(faults, {"fields": len(flattened(expected))})


def _tokenizer_faults(
    source: Vocabulary, written: Vocabulary, declared: Declared | None, version_1: bool
) -> Iterator[str]:
    """Beside its tokens, version 1 holds only the merges."""
    if list(source.merges) != list(written.merges):
        yield departure("merges", list(source.merges), list(written.merges))
    if version_1:
        return
    yield from field_faults(
        "the tokenizer's", _tokenizer_fields(source), _tokenizer_fields(written)
    )
    if declared:
        roles = {role: n for role, n in written.special.items() if role in ("unk", "pad", "eos")}
        template = written.chat_templates.get("default")
        yield from declared_faults(declared, written.tokens, written.types, roles, template)
        for number in sorted(declared.stops(written.tokens, eot=False) - {*written.stop_ids}):
            yield f"generation would not stop at token {number}"


def _tokenizer_fields(vocabulary: Vocabulary) -> dict[str, Any]:
    definition = json.loads(canonical_json(vocabulary.definition))
    if definition:  # as a list, since a token may be named anything
        tokens = definition["model"].get("vocab", ())
        definition["model"]["vocab"] = sorted(tokens.items()) if type(tokens) is dict else tokens
    return {
        **tokenizer_metadata(vocabulary, token_bytes(vocabulary)),
        "types": list(map(int, vocabulary.types)),
        "scores": np.array(vocabulary.scores, np.float32),
        "definition": definition,
        "sentencepiece": vocabulary.sentencepiece,
    }


def _chat(vocabulary: Vocabulary) -> Chat:
    roles = {role: vocabulary.special.get(role) for role in ("bos", "eos")}
    tokens = {role: vocabulary.tokens[n] for role, n in roles.items() if n is not None}
    return Chat(vocabulary.chat_templates.get("default"), tokens)
