"""The ncnn graph with its weights, and the tokenizer."""

import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import redirect_stderr
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

import numpy as np

from weightmill.dtypes import Array
from weightmill.formats.inputs import Sources
from weightmill.formats.ncnn import graph as graph_writer
from weightmill.formats.ncnn import tokenizer as tokenizer_writer
from weightmill.formats.ncnn.model import HOST_THETA
from weightmill.formats.ncnn.param import Node, parse
from weightmill.formats.ncnn.read import (
    SUFFIXES,
    Files,
    check_weights,
    read,
    read_tokens,
    siblings,
    spelled,
)
from weightmill.formats.ncnn.tokenizer import delimiters, embedding_rows
from weightmill.layout import Export, Layout
from weightmill.models.decoder.model import Decoder, DecoderConfig, Rope
from weightmill.models.decoder.rope import frequencies
from weightmill.runtime.ncnn import GraphRunner
from weightmill.runtime.ncnn_codec import load_codec
from weightmill.settings import Settings
from weightmill.sources.tokenizers.load import read_vocabulary
from weightmill.sources.tokenizers.spelling import token_bytes
from weightmill.sources.tokenizers.vocabulary import TokenType, Vocabulary
from weightmill.tensors.recipes.tensor import Stored
from weightmill.verification.behaviour import Prompt, check_behaviour, subject_of
from weightmill.verification.checks import Finding, NotRun, Plan, Recognised
from weightmill.verification.fields import departure as field_departure
from weightmill.verification.fields import field_faults, same
from weightmill.verification.folders import differing_keys
from weightmill.verification.logits import limits_for
from weightmill.verification.prompts import PROMPTS
from weightmill.verification.source import Rederived
from weightmill.verification.tensors import check_tensors, with_head
from weightmill.verification.tokens import (
    SourceTokenizer,
    check_vocabulary,
    departure,
    source_tokenizers,
)

Parsed = TypeVar("Parsed")
ROTARY_TABLES = {"rope_cos": np.cos, "rope_sin": np.sin}
TABLE_ERROR = 1e-6  # a few roundings to float32 of values near 1


def recognise(path: Path, settings: Settings) -> Recognised | None:
    """By name, since two of the three files have no header."""
    if not path.name.endswith(SUFFIXES):
        return None
    return Recognised("model" + next(filter(path.name.endswith, SUFFIXES)), {})


def plan(path: Path, sources: Rederived, settings: Settings) -> Plan:
    model, files = sources.decoder(), siblings(path)

    def evaluate(prompts: Mapping[str, Prompt]) -> Iterator[Array]:
        runner = GraphRunner(files.graph)
        for prompt in prompts.values():
            runner.reset()
            yield runner.feed(prompt.ids)

    return {
        "tensors": lambda: check_tensors(with_head(model), read(files.graph).weights),
        "configuration": lambda: _check_configuration(files, model),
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


def _check_configuration(files: Files, model: Decoder) -> Finding:
    """Every number and connection of the graph. The runtime reads no node's name."""
    graph, config = parse(files.graph), model.config
    check_weights(graph, files)
    sizes = {"context": config.max_seq_len, "layers": config.n_layer, "heads": config.n_head}
    faults = list(differing_keys("the graph", graph.header._asdict(), sizes))
    expected = _read_back(partial(graph_writer.layout, model), parse)
    faults += field_faults("the graph's", expected.header._asdict(), graph.header._asdict())
    wanted, held = ({node.output: node for node in each.nodes} for each in (expected, graph))
    node_faults = [
        f"node {node.name!r:.60} is {_words(held.get(blob))}, not {_words(wanted.get(blob))}"
        for blob, node in {**wanted, **held}.items()
        if not same(_words(wanted.get(blob)), _words(held.get(blob)))
    ]
    tables = {
        node.name: Stored(node.name, "F32", node.array[0], str(files.weights), node.array[1])
        for node in graph.nodes
        if node.array and node.name in ROTARY_TABLES
    }
    figures = {"fields": len(graph.header), "nodes": len(graph.nodes)}
    return Finding([*faults, *_rotary_faults(tables, config), *node_faults], figures)


def _words(node: Node | None) -> list[Any]:
    return [node.op, *node.inputs, *node.parameters] if node else []


def _read_back(write: Callable[[], Layout], read: Callable[[Path], Parsed]) -> Parsed:
    """What the source maps to, through the reader that the output goes through."""
    with TemporaryDirectory(prefix="weightmill-") as folder, redirect_stderr(io.StringIO()):
        path = Path(folder, "expected")
        path.write_bytes(b"".join(piece.data for piece in write() if isinstance(piece, Export)))
        return read(path)


def _rotary_faults(tables: Mapping[str, Stored], config: DecoderConfig) -> Iterator[str]:
    """The prompts reach only the first rows of the tables, and scaling acts on the later ones."""
    rope = config.rope
    if rope is None or (not tables and rope == Rope(HOST_THETA)):
        return
    steps = frequencies(rope, config.head_dim)
    wanted = f"theta {rope.theta:g} with the scaling {rope.scaling}"
    for name, function in ROTARY_TABLES.items():
        if name not in tables or tables[name].shape != (config.max_seq_len, len(steps)):
            yield f"the graph has no {name} table for {wanted}"
            continue
        first = 0
        for rows in tables[name].chunks():
            angles = np.outer(np.arange(first, first + len(rows)), steps)
            right = np.abs(rows - function(angles) * rope.attention_factor) <= TABLE_ERROR
            if not right.all():
                yield f"{name} departs from {wanted} at position {first + right.all(1).argmin()}"
                break
            first += len(rows)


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
    wanted = _read_back(partial(tokenizer_writer.layout, vocabulary), read_tokens)
    if not (finding.faults or faults) and not same(wanted, records):
        faults.append(field_departure("the score and text of token", wanted, records))
    return Finding([*finding.faults, *faults], finding.figures)


def _check_ids(path: Path, sources: Sources, vocabulary: Vocabulary) -> Finding:
    """The format has no normaliser, so it gets each prompt as the source's ids spell it.

    Nor can it pre-split or search a lattice. Only a SentencePiece BPE must therefore get the
    same ids, and the others must get ids that spell the same text.
    """
    readings = source_tokenizers(sources, len(vocabulary.tokens))
    findings = [_compared(source, path, vocabulary) for source in readings]
    return min(findings, key=lambda finding: len(finding.faults))


def _compared(source: SourceTokenizer, path: Path, vocabulary: Vocabulary) -> Finding:
    codec = load_codec(path)
    spelling = token_bytes(vocabulary)
    exact = vocabulary.kind == "piece_bpe" and vocabulary.add_space_prefix
    framing = {vocabulary.special.get("bos"), vocabulary.special.get("eos")}
    framing |= {*delimiters(vocabulary)}

    def text_of(ids: Sequence[int]) -> bytes:
        return b"".join(spelling[number] if number < len(spelling) else b"?" for number in ids)

    faults, compared, alike = [], 0, 0
    for name, text in PROMPTS.items():
        expected = [number for number in source.encode(text, True) if number not in framing]
        if any(vocabulary.types[number] == TokenType.UNKNOWN for number in expected):
            continue
        normalised = text_of(expected).decode(errors="ignore")
        found = [number for number in codec.encode(normalised) if number not in framing]
        compared += 1
        alike += found == expected
        if found != expected and (exact or text_of(found).lstrip() != normalised.encode().lstrip()):
            faults.append(departure(name, expected, found))
    if not compared:
        raise NotRun("every prompt holds characters that the source's tokenizer does not know")
    figures = {
        "reference": source.name,
        "runtime": "weightmill's llama2.c reader",
        "required": "the same ids" if exact else "ids that spell the same text",
        "prompts": compared,
        "same_ids": alike,
    }
    return Finding(faults, figures)
