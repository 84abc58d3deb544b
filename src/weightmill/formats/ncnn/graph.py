"""model.ncnn.param: one token's forward pass, as the nodes of docs/formats/ncnn.md."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from weightmill.formats.inputs import Sources
from weightmill.formats.ncnn.model import Placed, arrays
from weightmill.formats.ncnn.param import MAGIC
from weightmill.formats.ncnn.tokenizer import warn_of_size
from weightmill.layout import Export, Layout
from weightmill.models.decoder.model import Decoder, DecoderConfig
from weightmill.settings import Settings

HOST_TABLES = ("freqs_cos", "freqs_sin")


def describe(sources: Sources, settings: Settings) -> Layout:
    return layout(sources.decoder())


def layout(model: Decoder) -> Layout:
    text = _text(_Graph(model.config, arrays(model)))
    warn_of_size(model.config.vocab_size)
    return [Export("emit_graph", text.encode())]


@dataclass
class _Graph:
    """The lines so far. Each method adds a node and returns its blob, which is the next number."""

    config: DecoderConfig
    arrays: Mapping[str, Placed]
    lines: list[str] = field(default_factory=list)
    blobs: int = 0
    caches: list[int] = field(default_factory=list)  # each layer's updated K, then its V

    def node(
        self, op: str, name: str, inputs: Sequence[str], *parameters: str | float, blob: str = ""
    ) -> str:
        if not blob:
            self.blobs += 1
            blob = str(self.blobs)
        values = (f"{key}={str(value).removesuffix('.0')}" for key, value in enumerate(parameters))
        self.lines.append(
            " ".join([f"{op}_t", name, str(len(inputs)), "1", *inputs, blob, *values])
        )
        return blob

    def constant(self, array: str) -> str:
        node, tensor, offset = self.arrays[array]
        return self.node("MemoryData", node, [], len(tensor.shape), *tensor.shape, offset)

    def row(self, array: str, index: str, suffix: str = "") -> str:
        node, tensor, offset = self.arrays[array]
        return self.node("Embed", node + suffix, [index], tensor.cols, tensor.rows, 4 * offset)

    def binary(self, op: str, name: str, left: str, right: str | float) -> str:
        if isinstance(right, str):
            return self.node("BinaryOp", name, [left, right], op, "Tensor")
        return self.node("BinaryOp", name, [left], op, "Param", right)

    def scaled(self, op: str, name: str, x: str, by: float) -> str:
        return x if by == 1 else self.binary(op, name, x, by)

    def reshape(self, name: str, x: str, *shape: int) -> str:
        return self.node("Reshape", name, [x], len(shape), *shape)

    def biased(self, name: str, x: str, array: str, blob: str = "") -> str:
        if f"{array}.bias" not in self.arrays:
            return x
        inputs = [x, self.constant(f"{array}.bias")]
        return self.node("BinaryOp", f"{name}_bias_add", inputs, "Add", "Tensor", blob=blob)

    def linear(self, name: str, x: str, array: str, blob: str = "") -> str:
        last = "" if f"{array}.bias" in self.arrays else blob
        product = self.node("Matmul", name, [x, self.constant(array)], blob=last)
        return self.biased(name, product, array, blob)


def _text(graph: _Graph) -> str:
    config = graph.config
    graph.node("Input", "input", [], blob="in")
    caches = (f"{kind}_cache_{layer}" for layer in range(config.n_layer) for kind in "kv")
    for blob in (*HOST_TABLES, *caches):
        graph.node("Input", blob, [], blob=blob)

    x = graph.scaled("Mul", "input_scale", graph.row("wte", "in"), config.embedding_multiplier)
    tables: dict[str, Sequence[str]] = {"q": HOST_TABLES, "k": HOST_TABLES}
    if config.rope is None:
        x = graph.binary("Add", "position_add", x, graph.row("wpe", _position(graph)))
    elif "rope.cos" in graph.arrays:
        position = _position(graph)
        tables["q"] = [graph.row(array, position, "_row") for array in ("rope.cos", "rope.sin")]
        tables["k"] = [graph.constant(array) for array in ("rope.cos", "rope.sin")]

    before = graph.blobs
    for layer in range(config.n_layer):
        x = _shortcut(graph, f"layer{layer}_att", x, _attention(graph, layer, x, tables))
        x = _shortcut(graph, f"layer{layer}_ffn", x, _feed_forward(graph, layer, x))
    step = (graph.blobs - before) // config.n_layer

    # The original exporter gives the last node this name, and our files equal its own.
    x = _norm(graph, "outnorm", x, "norm_final", last="attnorm_mul2")
    if config.logits_divisor == 1:
        graph.linear("output_matmul", x, "lm_head", blob="output")
    else:
        x = graph.linear("output_matmul", x, "lm_head")
        divisor = config.logits_divisor
        graph.node("BinaryOp", "output_scale", [x], "Div", "Param", divisor, blob="output")

    # The host uses its `dim` only for the caches' width and the head size, so that is what it gets.
    sizes = (config.max_seq_len, config.n_layer, config.n_head * config.head_dim, config.n_head)
    return "\n".join([MAGIC, " ".join(map(str, (*sizes, *graph.caches[:2], step))), *graph.lines])


def _position(graph: _Graph) -> str:
    """T - 0.5, which a look-up truncates to the position. Only the host's tables show T."""
    zeros = graph.binary("Mul", "position_zeros", HOST_TABLES[0], 0)
    ones = graph.binary("Add", "position_ones", zeros, 1)
    stacked = graph.reshape("position_reshape", ones, -1, graph.config.head_dim // 2, 1)
    counts = graph.node("Matmul", "position_count", [stacked, ones])
    count = graph.node("Reduction", "position_mean", [counts], "Mean", 1)
    return graph.binary("Sub", "position_index", count, 0.5)


def _standardised(graph: _Graph, name: str, x: str) -> str:
    if graph.config.norm == "layer":
        mean = graph.node("Reduction", f"{name}_centre", [x], "Mean", 1)
        x = graph.binary("Sub", f"{name}_sub", x, mean)
    y = graph.node("UnaryOp", f"{name}_square", [x], "Square")
    y = graph.node("Reduction", f"{name}_mean", [y], "Mean", 1)
    y = graph.binary("Add", f"{name}_add", y, graph.config.norm_eps)
    y = graph.node("UnaryOp", f"{name}_rsq", [y], "Rsq")
    return graph.binary("Mul", f"{name}_mul1", x, y)


def _norm(graph: _Graph, name: str, x: str, array: str, last: str = "") -> str:
    x = _standardised(graph, name, x)
    x = graph.binary("Mul", last or f"{name}_mul2", x, graph.constant(array))
    return graph.biased(name, x, array)


def _head_norm(graph: _Graph, name: str, x: str, array: str) -> str:
    heads, size = graph.config.n_head, graph.config.head_dim
    x = _standardised(graph, name, graph.reshape(f"{name}_split", x, heads, size))
    # Weighed as one row: with as many heads as a head has values, BinaryOp would weigh by head.
    x = graph.reshape(f"{name}_join", x, 1, heads * size)
    return graph.biased(name, graph.binary("Mul", f"{name}_mul2", x, graph.constant(array)), array)


def _heads(graph: _Graph, layer: int, kind: str, x: str, tables: Sequence[str]) -> str:
    """This token's queries, or all keys or values so far, as [tokens, heads, head size]."""
    config, name = graph.config, f"layer{layer}_att_{kind}"
    x = graph.linear(f"{name}_linear", x, f"l{layer}.attn.w{kind}")
    if (norm := f"l{layer}.attn.{kind}_norm") in graph.arrays:
        x = _head_norm(graph, f"{name}norm", x, norm)
    if kind != "q":
        x = graph.node("Concat", f"{name}_concat", [f"{kind}_cache_{layer}", x], 0)
        graph.caches.append(int(x))
    x = graph.reshape(f"{name}_reshape", x, -1, config.n_head, config.head_dim)
    if config.rope is None or not tables:
        return x
    return graph.node("Posenc", f"{name}_posenc", [x, *tables], int(kind == "q"))


def _attention(graph: _Graph, layer: int, x: str, tables: Mapping[str, Sequence[str]]) -> str:
    config, name = graph.config, f"layer{layer}_att"
    x = _norm(graph, f"{name}norm", x, f"l{layer}.norm1")
    query = _heads(graph, layer, "q", x, tables["q"])
    keys = _heads(graph, layer, "k", x, tables["k"])
    scores = graph.node("Matmul", f"{name}_qk_matmul", [keys, query])
    if config.attention_scale is None:
        scores = graph.binary("Div", f"{name}_qk_div", scores, math.sqrt(config.head_dim))
    else:
        scores = graph.binary("Mul", f"{name}_qk_mul", scores, config.attention_scale)
    shares = graph.node("Softmax", f"{name}_qk_softmax", [scores], 0)
    x = graph.node("Matmul", f"{name}_qkv_matmul", [_heads(graph, layer, "v", x, ()), shares])
    x = graph.reshape(f"{name}_qkv_reshape", x, -1, config.n_head * config.head_dim)
    return graph.linear(f"{name}_wo_matmul", x, f"l{layer}.attn.wo")


def _feed_forward(graph: _Graph, layer: int, x: str) -> str:
    name = f"layer{layer}_ffn"
    x = _norm(graph, f"{name}norm", x, f"l{layer}.norm2")
    if graph.config.gated:
        gate = graph.linear(f"{name}_w1_matmul", x, f"l{layer}.ffn.wg")
        gate = _activation(graph, f"{name}_w1", gate)
        up = graph.linear(f"{name}_w3_matmul", x, f"l{layer}.ffn.w1")
        x = graph.binary("Mul", f"{name}_mul", gate, up)
    else:
        up = graph.linear(f"{name}_w3_matmul", x, f"l{layer}.ffn.w1")
        x = _activation(graph, f"{name}_w3", up)
    return graph.linear(f"{name}_w2_matmul", x, f"l{layer}.ffn.w2")


def _activation(graph: _Graph, name: str, x: str) -> str:
    if graph.config.activation == "silu":
        return graph.node("Swish", f"{name}_swish", [x])
    # The tanh GELU is x * sigmoid(p * x) with p = a + b * x * x > 0, which is swish(p * x) / p.
    a = math.sqrt(8 / math.pi)
    p = graph.node("UnaryOp", f"{name}_square", [x], "Square")
    p = graph.binary("Add", f"{name}_add", graph.binary("Mul", f"{name}_mul1", p, 0.044715 * a), a)
    swish = graph.node("Swish", f"{name}_swish", [graph.binary("Mul", f"{name}_mul2", p, x)])
    return graph.binary("Div", f"{name}_div", swish, p)


def _shortcut(graph: _Graph, name: str, x: str, change: str) -> str:
    change = graph.scaled("Mul", f"{name}_scale", change, graph.config.residual_multiplier)
    return graph.binary("Add", f"{name}_shortcut", x, change)
