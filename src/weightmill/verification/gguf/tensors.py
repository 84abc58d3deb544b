"""Holds the tensors of a GGUF file to those that the source maps to."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, dequantize

from weightmill.dtypes import Array
from weightmill.formats.contents import Weight
from weightmill.formats.gguf.header import Header
from weightmill.formats.gguf.model import GgufModel, Placed
from weightmill.tensors.recipes import views
from weightmill.tensors.recipes.ggml import Decoded, decode_blocks
from weightmill.tensors.recipes.tensor import Stored, Tensor
from weightmill.verification.bounds import Tolerance, loosened, tolerance
from weightmill.verification.checks import Finding
from weightmill.verification.rounding import Quantised
from weightmill.verification.tensors import check_tensors

EMBEDDING, HEAD = "token_embd.weight", "output.weight"
# What two programs' float32 arithmetic may differ by, in such a step as an exponential.
COMPUTED = 2.0**-20
# Matrices with one input, which a current llama.cpp takes apart or one below the other.
PAIRS = {
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "hc_attn_down_inject": ("hc_attn_down", "hc_attn_inject"),
    "hc_ffn_down_inject": ("hc_ffn_down", "hc_ffn_inject"),
}


@dataclass(frozen=True, eq=False)
class Span(Tensor):
    """The values of a tensor from `start` on, in another shape."""

    whole: Tensor
    start: int

    def read(self, rows: range, cols: range) -> Array:
        width = self.whole.cols
        start, stop = (self.start + row * self.cols for row in (rows.start, rows.stop))
        first = start // width
        flat = self.whole.read(range(first, -(-stop // width)), range(width)).reshape(-1)
        window = flat[start - first * width : stop - first * width].reshape(len(rows), self.cols)
        return np.ascontiguousarray(window[:, cols.start : cols.stop])


@dataclass(frozen=True, eq=False)
class Unpacked(Tensor):
    """The values of blocks that the source already holds."""

    blocks: Tensor  # bytes, a row of them for each row of values
    kind: GGMLQuantizationType

    def read(self, rows: range, cols: range) -> Array:
        values = dequantize(self.blocks.read(rows, range(self.blocks.cols)), self.kind)
        return np.ascontiguousarray(values[:, cols.start : cols.stop], np.float32)


def weights_of(pieces: Mapping[Path, Header]) -> dict[str, Weight]:
    return {
        info.name: Weight(
            decode_blocks(info.name, str(path), info.offset, info.shape, info.encoding),
            info.encoding,
        )
        for path, header in pieces.items()
        for info in header.tensors
    }


def check_placed(
    model: GgufModel,
    weights: Mapping[str, Weight],
    *,
    weighted: bool,
    fitted: bool = False,
    computed: float = COMPUTED,
) -> Finding:
    """Part by part, so that a fault names its expert.

    A part that is computed from the source's values, and not only moved, may be off by `computed`.
    """
    wanted, held = _joined_as_in(weights, model), dict(weights)
    # llama.cpp takes the embedding for a head that is absent, so a tied one may be there or not.
    if HEAD in held and EMBEDDING in wanted:
        wanted.setdefault(HEAD, wanted[EMBEDDING])
    elif HEAD in wanted and EMBEDDING in held:
        held[HEAD] = held[EMBEDDING]
    expected, actual, exact, faults = {}, dict[str, Weight](), set(), []
    for name, placed in wanted.items():
        weight = held.pop(name, None)
        if weight is None:
            expected[name] = placed.parts[0]
        elif _squeezed(weight.values.shape) != _squeezed(placed.shape):
            faults.append(f"{name} has shape {weight.values.shape}, not {placed.shape}")
        else:
            start, parts = 0, list(_matrices(placed, weight.values))
            for number, part in enumerate(parts):
                key = name if len(parts) == 1 else f"{name}[{number}]"
                span = _span(key, weight.values, start, part.shape)
                expected[key], actual[key] = part, Weight(span, weight.encoding)
                start += part.size
                if placed.packed == weight.encoding:
                    exact.add(key)

    def allowance(true: Tensor, weight: Weight) -> Tolerance | Quantised:
        allowed = tolerance(true, weight, weighted=weighted, fitted=fitted)
        return allowed if _only_moved(true) else loosened(allowed, computed)

    finding = check_tensors(expected, actual | held, exact, allowance)
    return Finding([*faults, *finding.faults], finding.figures, finding.notes)


def _joined_as_in(weights: Mapping[str, Weight], model: GgufModel) -> dict[str, Placed]:
    """The model's tensors, with each pair as one where the file has it so."""
    wanted = {tensor.name: tensor for tensor in model.tensors}
    for name in [name for name in weights if name not in wanted]:
        block, _, stem = name.removesuffix(".weight").rpartition(".")
        halves = [f"{block}.{half}.weight" for half in PAIRS.get(stem, ())]
        if halves and wanted.keys() >= set(halves):
            first, second = map(wanted.pop, halves)
            shape = (first.shape[0] + second.shape[0], *first.shape[1:])
            wanted[name] = Placed(name, shape, first.parts + second.parts)
    return wanted


def _matrices(placed: Placed, held: Tensor) -> Iterator[Tensor]:
    """Where they are quantised, in the file's rows, and each matrix of a stack by itself."""
    for part in values_of(placed):
        if not isinstance(held, Decoded):
            yield part
            continue
        rows = views.reshape(part, (part.size // held.cols, held.cols))
        height = held.shape[-2] if len(held.shape) > 2 else rows.rows
        is_stack = rows.rows > height and rows.rows % height == 0
        yield from views.split(rows, *[height] * (rows.rows // height)) if is_stack else [rows]


def _span(name: str, whole: Tensor, start: int, shape: tuple[int, ...]) -> Tensor:
    if not isinstance(whole, Decoded):
        return Span(name, whole.dtype, shape, whole, start)
    width = whole.blocks.cols
    offset = whole.blocks.offset + start // whole.cols * width
    blocks = replace(whole.blocks, shape=(shape[0], width), offset=offset)
    return replace(whole, name=name, shape=shape, blocks=blocks)


def values_of(placed: Placed) -> Iterator[Tensor]:
    for part in placed.parts:
        if placed.packed is None or part.dtype != "U8":
            yield part
            continue
        kind = GGMLQuantizationType[placed.packed.upper()]
        values, size = GGML_QUANT_SIZES[kind]
        width = placed.shape[-1] // values * size
        blocks = Span(part.name, "U8", (part.size // width, width), part, 0)
        yield Unpacked(part.name, "F32", (blocks.rows, placed.shape[-1]), blocks, kind)


def _only_moved(tensor: Tensor) -> bool:
    if type(tensor).__module__ != views.__name__:
        return isinstance(tensor, Stored)
    inputs = [getattr(tensor, field.name) for field in fields(tensor)]
    inputs += [each for value in inputs if isinstance(value, tuple) for each in value]
    return all(_only_moved(each) for each in inputs if isinstance(each, Tensor))


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    """ggml does not record leading axes of length 1."""
    while len(shape) > 1 and shape[0] == 1:
        shape = shape[1:]
    return shape
