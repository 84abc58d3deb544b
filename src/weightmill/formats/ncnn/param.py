"""Parses the text of model.ncnn.param."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any, NamedTuple

from weightmill.errors import WeightmillError
from weightmill.sources.checkpoints.files import reading

MAGIC = "7767517"
MOST_BYTES = 16 << 20
MOST_LAYERS = 4096
MOST_WIDTH = 1 << 20


class Header(NamedTuple):
    context: int
    layers: int
    dim: int
    heads: int
    k0: int
    v0: int
    step: int


@dataclass(frozen=True)
class Node:
    op: str  # without its "_t"
    name: str
    inputs: tuple[str, ...]
    output: str
    parameters: tuple[Any, ...]

    @property
    def array(self) -> tuple[tuple[int, ...], int] | None:
        """The shape, and the offset in bytes, of the weights that this node loads."""
        if self.op == "Embed":
            dim, rows, offset = self.parameters
            return (rows, dim), offset
        if self.op == "MemoryData":
            return self.parameters[1:-1], 4 * self.parameters[-1]
        return None


@dataclass(frozen=True)
class Graph:
    header: Header
    nodes: tuple[Node, ...]  # each after those that it reads


Parser = Callable[[str], Any]


def _whole(least: int, most: int = (1 << 31) - 1) -> Parser:
    def parse(word: str) -> int:
        if not re.fullmatch(r"-?[0-9]{1,19}", word) or not least <= int(word) <= most:
            raise ValueError(f"{word[:40]!r} is not a whole number from {least} to {most}")
        return int(word)

    return parse


def _one_of(*words: str) -> Parser:
    def parse(word: str) -> str:
        if word not in words:
            raise ValueError(f"{word[:40]!r} is not {' or '.join(words)}")
        return word

    return parse


def _real(word: str) -> float:
    if not math.isfinite(value := float(word)):
        raise ValueError(f"{word[:40]!r} is not a finite number")
    return value


_SIZE, _RANK, _OFFSET, _ZERO = _whole(1), _whole(1, 4), _whole(0, 1 << 60), _whole(0, 0)
_ARITHMETIC = _one_of("Add", "Sub", "Mul", "Div")
# The number of inputs and the parameters of each operation for which these are fixed.
_SIGNATURES: dict[str, tuple[int, Sequence[Parser]]] = {
    "Input_t": (0, []),
    "Embed_t": (1, [_SIZE, _SIZE, _OFFSET]),
    "UnaryOp_t": (1, [_one_of("Square", "Rsq")]),
    "Reduction_t": (1, [_one_of("Mean"), _RANK]),
    "Matmul_t": (2, []),
    "Posenc_t": (3, [_whole(0, 1)]),
    "Concat_t": (2, [_ZERO]),
    "Softmax_t": (1, [_ZERO]),
    "Swish_t": (1, []),
}


def _signature(op: str, values: Sequence[str]) -> tuple[int, Sequence[Parser]]:
    if op == "BinaryOp_t" and "Param" in values:
        return 1, [_ARITHMETIC, _one_of("Param"), _real]
    if op == "BinaryOp_t":
        return 2, [_ARITHMETIC, _one_of("Tensor")]
    if op == "MemoryData_t":
        return 0, [_RANK, *[_SIZE] * _RANK("".join(values[:1])), _OFFSET]
    if op == "Reshape_t":
        return 1, [_RANK, *[_whole(-1)] * _RANK("".join(values[:1]))]
    if op not in _SIGNATURES:
        raise ValueError(f"there is no operation {op[:40]!r}")
    return _SIGNATURES[op]


def parse(path: Path) -> Graph:
    with reading(path) as (file, _):
        data = file.read(MOST_BYTES + 1)
    number = 1
    try:
        if len(data) > MOST_BYTES:
            raise ValueError(f"the file is over the limit of {MOST_BYTES >> 20} MiB")
        lines = data.decode().removesuffix("\n").split("\n")
        if lines[0] != MAGIC or len(lines) < 2:
            raise ValueError(f"a graph starts with the line {MAGIC}, and then a line of sizes")
        number = 2
        header = _header(lines[1].split(" "))
        nodes: dict[str, Node] = {}
        for line in lines[2:]:
            number += 1
            node = _node(line.split(" "))
            if nodes.setdefault(node.output, node) is not node:
                raise ValueError(f"the blob {node.output[:40]!r} is made twice")
    except ValueError as error:
        raise WeightmillError(
            f"{path} is not a sound ncnn graph. Line {number}: {error}."
        ) from None
    return Graph(header, _in_order(path, header, nodes))


def _header(words: Sequence[str]) -> Header:
    width, count = _whole(1, MOST_WIDTH), _whole(0)
    parsers = (_SIZE, _whole(1, MOST_LAYERS), width, width, count, count, count)
    if len(words) != len(parsers):
        raise ValueError(f"expected {' '.join(Header._fields)}")
    header = Header(*(parser(word) for parser, word in zip(parsers, words, strict=True)))
    if header.dim % (2 * header.heads):
        raise ValueError("dim is not heads times an even head size")
    return header


def _node(words: Sequence[str]) -> Node:
    if len(words) < 5 or "" in words or words[3] != "1":
        raise ValueError("expected an operation, a name, two counts, the inputs and one output")
    op, name, count = words[0], words[1], _whole(0, 3)(words[2])
    values = [word.partition("=")[2] for word in words[5 + count :]]
    inputs, parsers = _signature(op, values)
    if count != inputs or len(words) != 5 + inputs + len(parsers):
        raise ValueError(f"{op} takes {inputs} inputs and {len(parsers)} parameters")
    parameters = tuple(parser(value) for parser, value in zip(parsers, values, strict=True))
    return Node(
        op.removesuffix("_t"), name, tuple(words[4 : 4 + count]), words[4 + count], parameters
    )


def _in_order(path: Path, header: Header, nodes: dict[str, Node]) -> tuple[Node, ...]:
    read = [blob for node in nodes.values() for blob in node.inputs]
    for blob in ("output", *caches(header).values(), *read):
        if blob not in nodes:
            raise WeightmillError(
                f"{path} is not a sound ncnn graph: no node makes the blob {blob[:40]!r}."
            )
    sorter = TopologicalSorter({blob: node.inputs for blob, node in nodes.items()})
    try:
        return tuple(nodes[blob] for blob in sorter.static_order())
    except CycleError:
        raise WeightmillError(f"{path} is not a sound ncnn graph: it has a cycle.") from None


def caches(header: Header) -> dict[str, str]:
    """Each cache that the host feeds, and the blob that it takes the next one from."""
    return {
        f"{kind}_cache_{layer}": str(first + layer * header.step)
        for layer in range(header.layers)
        for kind, first in (("k", header.k0), ("v", header.v0))
    }
