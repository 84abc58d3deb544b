"""Runs an ncnn graph as the runtime's host does: a token a step, with theta fixed."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from weightmill.dtypes import Array
from weightmill.errors import WeightmillError
from weightmill.formats.ncnn.model import HOST_THETA
from weightmill.formats.ncnn.param import Node, caches, parse
from weightmill.formats.ncnn.read import check_weights, siblings
from weightmill.runtime.ncnn_ops import OPS, embed


class GraphRunner:
    def __init__(self, path: Path) -> None:
        files = siblings(path)
        if not files.graph.exists():
            raise WeightmillError(f"The graph {files.graph} is missing. Build it too.")
        self._path = files.graph
        self._graph = parse(files.graph)
        check_weights(self._graph, files)
        self._caches = caches(self._graph.header)
        self._arrays = self._map(files.weights)
        self.context = self._graph.header.context
        tables = [node for node in self._graph.nodes if node.op == "Embed" and "in" in node.inputs]
        if not tables:
            raise WeightmillError(f"{files.graph} has no Embed_t node that reads the token.")
        self.vocab_size = len(self._arrays[tables[0].output])
        self.reset()

    def _map(self, weights: Path) -> dict[str, Array]:
        file = np.memmap(weights, np.uint8, "r")
        return {
            node.output: np.frombuffer(file, "<f4", math.prod(shape), offset).reshape(shape)
            for node in self._graph.nodes
            if node.array
            for shape, offset in [node.array]
        }

    def reset(self) -> None:
        empty = np.empty((0, self._graph.header.dim), np.float32)
        self._state: dict[str, Array] = dict.fromkeys(self._caches, empty)
        self._length = 0

    def feed(self, ids: Sequence[int]) -> Array:
        """The logits after each of these tokens, which continue those fed before."""
        if self._length + len(ids) > self.context:
            raise WeightmillError(
                f"{self._length + len(ids)} tokens do not fit the context of {self.context}."
            )
        logits = np.empty((len(ids), self.vocab_size), np.float32)
        # Swish overflows on its way to 0, as it does in the runtime.
        with np.errstate(all="ignore"):
            for row, token in zip(logits, ids, strict=True):
                row[:] = self._step(token)
        return logits

    def _step(self, token: int) -> Array:
        header = self._graph.header
        size = header.dim // header.heads
        angles = np.arange(self._length + 1)[:, None] / HOST_THETA ** (np.arange(0, size, 2) / size)
        fed = {
            "in": np.array([token], np.float32),
            "freqs_cos": np.cos(angles).astype(np.float32),
            "freqs_sin": np.sin(angles).astype(np.float32),
            **self._state,
        }
        blobs: dict[str, Array] = {}
        for node in self._graph.nodes:
            try:
                blobs[node.output] = self._run(node, [blobs[blob] for blob in node.inputs], fed)
            except ValueError as error:
                raise WeightmillError(f"{self._path}: {node.name} fails, as {error}.") from None
        if blobs["output"].shape != (1, self.vocab_size):
            raise WeightmillError(f"{self._path}: the output is not one logit for each token.")
        self._state = {cache: blobs[blob] for cache, blob in self._caches.items()}
        self._length += 1
        return blobs["output"].reshape(-1)

    def _run(self, node: Node, inputs: list[Array], fed: dict[str, Array]) -> Array:
        if node.op == "Input":
            if node.output not in fed:
                raise ValueError(f"the host does not feed {node.output}")
            return fed[node.output]
        if node.op == "MemoryData":
            return self._arrays[node.output]
        if node.op == "Embed":
            return embed(self._arrays[node.output], *inputs)
        # The runtime copies only the new row, into the blob that it kept from the last step.
        if node.op == "Concat" and self._caches.get(node.inputs[0]) != node.output:
            raise ValueError("it does not append to the cache that line 2 gives it")
        return OPS[node.op](*inputs, *node.parameters)
