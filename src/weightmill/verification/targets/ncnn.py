"""The ncnn graph with its weights, and the tokenizer."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from weightmill.dtypes import Array
from weightmill.formats.ncnn_reader import read, read_tokens, siblings, spelled
from weightmill.formats.ncnn_tokenizer import delimiters, embedding_rows
from weightmill.runtime.ncnn import GraphRunner
from weightmill.runtime.ncnn_codec import load_codec
from weightmill.settings import Settings
from weightmill.sources import Sources
from weightmill.tokenizers.load import read_vocabulary
from weightmill.tokenizers.spelling import token_bytes
from weightmill.tokenizers.vocabulary import TokenType, Vocabulary
from weightmill.verification.behaviour import Prompt, check_behaviour, subject_of
from weightmill.verification.checks import Finding, NotRun, Plan
from weightmill.verification.logits import limits_for
from weightmill.verification.prompts import PROMPTS
from weightmill.verification.tensors import check_tensors, with_head
from weightmill.verification.tokens import check_vocabulary, departure, source_tokenizer


def plan(path: Path, sources: Sources, settings: Settings) -> Plan:
    model, files = sources.decoder(), siblings(path)

    def evaluate(prompts: Mapping[str, Prompt]) -> Iterator[Array]:
        runner = GraphRunner(files.graph)
        for prompt in prompts.values():
            runner.reset()
            yield runner.feed(prompt.ids)

    return {
        "tensors": lambda: check_tensors(with_head(model), read(files.graph).weights),
        **tokenizer_plan(files.tokenizer, sources, settings),
        "logits": lambda: check_behaviour(
            sources, subject_of(model), limits_for("f32"), "weightmill's graph runner", evaluate
        ),
    }


def tokenizer_plan(path: Path, sources: Sources, settings: Settings) -> Plan:
    checkpoint = sources.source
    if checkpoint.pap is None:
        vocabulary = read_vocabulary(checkpoint, embedding_rows(checkpoint))
    else:
        vocabulary = sources.decoder().vocabulary
    return {
        "vocabulary": lambda: _check_records(path, vocabulary),
        "token_ids": lambda: _check_ids(path, sources, vocabulary),
    }


def _check_records(path: Path, vocabulary: Vocabulary) -> Finding:
    expected, records = list(token_bytes(vocabulary)), read_tokens(path)
    for number, text in delimiters(vocabulary).items():
        expected[number] = text.strip()
    finding = check_vocabulary(expected, spelled(records))
    scored = enumerate(zip(records, vocabulary.scores, vocabulary.types, strict=False))
    faults = [
        f"token {number} has the score {record.score:g}, and {score:g} in the source"
        for number, (record, score, kind) in scored
        if kind == TokenType.NORMAL and record.score != float(np.float32(score))
    ]
    return Finding([*finding.faults, *faults], finding.figures)


def _check_ids(path: Path, sources: Sources, vocabulary: Vocabulary) -> Finding:
    """The format has no normaliser, so it gets each prompt as the source's ids spell it.

    Nor can it pre-split or search a lattice. Only a SentencePiece BPE must therefore get the
    same ids, and the others must get ids that spell the same text.
    """
    source, codec = source_tokenizer(sources.source, vocabulary), load_codec(path)
    spelling = token_bytes(vocabulary)
    exact = vocabulary.kind == "piece_bpe" and vocabulary.add_space_prefix
    framing = {vocabulary.special.get("bos"), vocabulary.special.get("eos")}
    framing |= {*delimiters(vocabulary)}

    def text_of(ids: Sequence[int]) -> bytes:
        return b"".join(spelling[number] if number < len(spelling) else b"?" for number in ids)

    faults, compared, same = [], 0, 0
    for name, text in PROMPTS.items():
        expected = [number for number in source.encode(text) if number not in framing]
        if any(vocabulary.types[number] == TokenType.UNKNOWN for number in expected):
            continue
        normalised = text_of(expected).decode(errors="ignore")
        found = [number for number in codec.encode(normalised) if number not in framing]
        compared += 1
        same += found == expected
        if found != expected and (exact or text_of(found).lstrip() != normalised.encode().lstrip()):
            faults.append(departure(name, expected, found))
    if not compared:
        raise NotRun("every prompt holds characters that the source's tokenizer does not know")
    figures = {
        "reference": source.name,
        "runtime": "weightmill's llama2.c reader",
        "required": "the same ids" if exact else "ids that spell the same text",
        "prompts": compared,
        "same_ids": same,
    }
    return Finding(faults, figures)
