"""Reads the three ncnn files back."""

import math
import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from weightmill.errors import WeightmillError
from weightmill.formats.contents import Contents, Entry, Weight
from weightmill.formats.ncnn.model import BY_HEAD, ROTATED, head_rows, names
from weightmill.formats.ncnn.param import Graph, parse
from weightmill.formats.ncnn.tokenizer import BOS, EOS
from weightmill.sources.checkpoints.files import reading
from weightmill.tensors.recipes.ncnn import Agreed
from weightmill.tensors.recipes.tensor import Stored, Tensor
from weightmill.tensors.recipes.views import take

SUFFIXES = (".ncnn.param", ".ncnn.bin", "_tokenizer.bin")
MOST_TOKENIZER_BYTES = 64 << 20
MOST_TOKENS = 1 << 22
MOST_COPIES = 1024
BYTE_TOKEN = re.compile(rb"<0x([0-9A-F]{2})>")


class Files(NamedTuple):
    graph: Path
    weights: Path
    tokenizer: Path


class Token(NamedTuple):
    score: float
    text: bytes  # as stored


def siblings(path: Path) -> Files:
    """The three files, from any one of them. They share a stem, as the runtime requires."""
    for suffix in SUFFIXES:
        if path.name.endswith(suffix):
            stem = path.name.removesuffix(suffix)
            return Files(*(path.with_name(stem + other) for other in SUFFIXES))
    raise WeightmillError(f"{path} is not an ncnn file: their names end in {', '.join(SUFFIXES)}.")


def read(path: Path) -> Contents:
    """A tokenizer alone, or a graph with those of its siblings that have been built."""
    files = siblings(path)
    if path == files.tokenizer:
        tokens = spelled(read_tokens(path))
        return Contents("ncnn tokenizer", {"vocab_size": len(tokens)}, (), {}, tokens)
    if not files.graph.exists():
        raise WeightmillError(f"{path} has no header, and needs {files.graph}. Build that too.")
    graph = parse(files.graph)
    stored = _stored(graph, files.weights)
    entries = tuple(Entry(name, "f32", one.shape, one.nbytes) for name, one in stored.items())
    weights = {}
    if files.weights.exists():
        check_weights(graph, files)
        weights = dict(_canonical(graph, stored, files.graph))
    tokens = spelled(read_tokens(files.tokenizer)) if files.tokenizer.exists() else ()
    metadata = {**graph.header._asdict(), "nodes": len(graph.nodes)}
    return Contents("ncnn", metadata, entries, weights, tokens)


def check_weights(graph: Graph, files: Files) -> None:
    """The runtime reads past the end in silence. The size is all that ties the two files."""
    if not files.weights.exists():
        raise WeightmillError(f"{files.graph} needs its weights, {files.weights}. Build them too.")
    arrays = [array for node in graph.nodes if (array := node.array)]
    needed = max((offset + 4 * math.prod(shape) for shape, offset in arrays), default=0)
    if (size := files.weights.stat().st_size) != needed or not needed:
        raise WeightmillError(
            f"{files.weights} has {size:,} bytes, and {files.graph.name} describes {needed:,}. "
            "Build both from the same source and settings."
        )


def _stored(graph: Graph, weights: Path) -> dict[str, Stored]:
    """By node, in the order of the file. A rotary table has two nodes, and is listed once."""
    found: dict[tuple[int, tuple[int, ...]], Stored] = {}
    for node in graph.nodes:
        if node.array:
            shape, offset = node.array
            found.setdefault((offset, shape), Stored(node.name, "F32", shape, str(weights), offset))
    return {tensor.name: tensor for _, tensor in sorted(found.items())}


def _canonical(graph: Graph, stored: dict[str, Stored], path: Path) -> Iterator[tuple[str, Weight]]:
    known = {node: (name, key) for name, node, key in names(graph.header.layers)}
    rotary = any(node.op == "Posenc" for node in graph.nodes)
    for node, tensor in stored.items():
        repeated = re.fullmatch(r"(.+)_x([1-9][0-9]{0,5})", node)
        stem, copies = (repeated[1], int(repeated[2])) if repeated else (node, 1)
        if stem not in known:
            continue
        name, key = known[stem]
        values: Tensor = tensor
        if key in BY_HEAD:
            heads, dim = graph.header.heads, graph.header.dim
            if len(tensor.shape) > 2 or tensor.shape[0] != dim or heads % copies:
                raise WeightmillError(
                    f"{path} is not a sound ncnn graph: {node} has shape {tensor.shape}, which "
                    f"does not fit {heads} heads of {dim // heads}."
                )
            if copies > MOST_COPIES:
                raise WeightmillError(f"{path}: {node} is over the limit of {MOST_COPIES} copies.")
            values = _by_source_row(tensor, heads, copies, rotated=rotary and key in ROTATED)
        yield name, Weight(values, "f32")


def _by_source_row(tensor: Tensor, heads: int, copies: int, *, rotated: bool) -> Tensor:
    rows = head_rows(heads // copies, copies, tensor.shape[0] // heads, rotated=rotated)
    places = np.argsort(rows.reshape(-1), kind="stable").reshape(-1, copies)
    each = tuple(take(tensor, column) for column in places.T)
    return each[0] if copies == 1 else Agreed(tensor.name, "F32", each[0].shape, each)


def read_tokens(path: Path) -> tuple[Token, ...]:
    def damaged(reason: str) -> WeightmillError:
        return WeightmillError(f"{path} is not a sound llama2.c tokenizer: {reason}.")

    if not path.exists():
        raise WeightmillError(f"The tokenizer {path} is missing. Build it too.")
    with reading(path) as (file, size):
        if size > MOST_TOKENIZER_BYTES:
            raise damaged(f"it is over the limit of {MOST_TOKENIZER_BYTES >> 20} MiB")
        data = file.read()
    longest, place = int.from_bytes(data[:4], "little"), 4
    tokens: list[Token] = []
    while place < len(data) or not tokens:
        if len(tokens) == MOST_TOKENS:
            raise damaged(f"it is over the limit of {MOST_TOKENS:,} tokens")
        if place + 8 > len(data):
            raise damaged(f"it ends inside token {len(tokens)}")
        score, length = struct.unpack_from("<fI", data, place)
        if length > longest:
            raise damaged(f"token {len(tokens)} is longer than the longest, {longest}")
        place += 8 + length
        if place > len(data):
            raise damaged(f"it ends inside token {len(tokens)}")
        tokens.append(Token(score, data[place - length : place]))
    return tuple(tokens)


def is_byte_level(tokens: tuple[Token, ...]) -> bool:
    """The file does not say. But no SentencePiece token is a lone byte of a longer character."""
    return any(len(text) == 1 and text >= b"\x80" for _, text in tokens)


def spelled(tokens: tuple[Token, ...]) -> tuple[bytes, ...]:
    """The bytes of text that each token stands for."""
    if is_byte_level(tokens):
        return tuple(text for _, text in tokens)
    return tuple(_piece(text) for _, text in tokens)


def _piece(text: bytes) -> bytes:
    if byte := BYTE_TOKEN.fullmatch(text):
        return bytes([int(byte[1], 16)])
    return text.strip() if text in (BOS, EOS) else text
