"""The encoding of each tensor of a GGUF file, and the recipes that give its bytes."""

from collections.abc import Iterator, Sequence
from functools import partial

from weightmill.errors import WeightmillError, warn
from weightmill.formats.gguf.architectures import is_quantisable
from weightmill.formats.gguf.mixes import EMBEDDINGS, OUTPUT, mix
from weightmill.formats.gguf.model import GgufModel, Placed
from weightmill.formats.gguf.patterns import matches
from weightmill.gguf_types import ENCODINGS, FLOATS, MIXES, fitting
from weightmill.layout import Piece
from weightmill.tensors.recipes.floats import Floats
from weightmill.tensors.recipes.ggml import Blocks, Decoded
from weightmill.tensors.recipes.keeping import kept_ggml
from weightmill.tensors.recipes.kept import KeptBlocks
from weightmill.tensors.recipes.recipe import Raw, Recipe
from weightmill.tensors.recipes.tensor import Tensor
from weightmill.tensors.recipes.views import slice_rows

# A recipe runs on one core, so a larger tensor is cut into several.
MOST_VALUES = 1 << 23
_MANY_PARTS = 128
_ROWS_TOGETHER = 128  # the height of an FP8 block, and a multiple of any head's


def encodings(
    model: GgufModel, dtype: str, tensor_types: str | None = None, has_matrix: bool = False
) -> dict[str, str]:
    """By name, for a dtype that is not fitted."""
    forced = forced_encodings(model, tensor_types)
    chosen = {
        t.name: fitting(forced[t.name], t.shape[-1]) for t in model.tensors if t.name in forced
    }
    if dtype in FLOATS:
        return {tensor.name: _fixed(tensor) or dtype for tensor in model.tensors} | chosen
    free = [tensor for tensor in quantisable(model) if tensor.name not in forced]
    usual = (
        mix(model, free, dtype, has_matrix=has_matrix) if dtype in MIXES else _plain(model, dtype)
    )
    return exact_encodings(model) | dict(usual) | chosen


def exact_encodings(model: GgufModel) -> dict[str, str]:
    """Those in which every tensor keeps its values."""
    return {tensor.name: _fixed(tensor) or _exact(tensor.parts) for tensor in model.tensors}


def quantisable(model: GgufModel) -> list[Placed]:
    return [
        t
        for t in model.tensors
        if not t.packed and is_quantisable(model.architecture, t.name, t.shape)
    ]


def forced_encodings(model: GgufModel, tensor_types: str | None) -> dict[str, str]:
    """What `tensor_types` asks for, by tensor. The first pattern that matches decides."""
    forced: dict[str, str] = {}
    exact, free = exact_encodings(model), {tensor.name for tensor in quantisable(model)}
    for (pattern, encoding), found in matches(tensor_types, tuple(exact)):
        names = [name for name in found if name in free]
        # A list of every tensor's type also has the norms.
        if not names and {exact[name] for name in found} != {encoding}:
            raise WeightmillError(
                f"The pattern {pattern} in tensor_types matches no tensor that can be "
                f"quantised. Those have GGUF's names: {_kinds(model)}."
            )
        if names and forced.keys() >= set(names):
            warn(f"{pattern} in tensor_types has no effect: earlier ones take its tensors.")
        forced = dict.fromkeys(names, encoding) | forced
    return forced


def uses_importance(encoding: str) -> bool:
    return encoding in ENCODINGS and ENCODINGS[encoding].uses_matrix


def recipes(tensor: Placed, encoding: str, importance: Tensor | None = None) -> Iterator[Piece]:
    """`importance` has a row for each matrix of a stack."""
    height = tensor.shape[-2] if importance is not None else 0
    # A stack of experts is work for every core as it is, and each cut costs the plan memory.
    most = MOST_VALUES * (4 if len(tensor.parts) >= _MANY_PARTS else 1)
    spans, first = partial(_spans, most=most), 0
    for part in tensor.parts:
        if isinstance(part, Decoded) and part.encoding == encoding == "q8_0":
            yield from (KeptBlocks(_rows(part.blocks, *span)) for span in spans(part))
        elif tensor.packed and encoding not in FLOATS:
            yield from (Raw(_rows(part, *span)) for span in spans(part))
        else:
            for start, stop in spans(part, first, height):
                row = None
                if importance is not None:
                    matrix = (first + start) // height % importance.rows
                    row = slice_rows(importance, matrix, matrix + 1)
                yield _encode(_rows(part, start, stop), encoding, row)
        first += part.rows


def _fixed(tensor: Placed) -> str | None:
    return tensor.packed or ("f32" if len(tensor.shape) == 1 or tensor.always_f32 else None)


def _exact(parts: Sequence[Tensor]) -> str:
    kinds = {part.encoding if isinstance(part, Decoded) else part.dtype.lower() for part in parts}
    return kinds.pop() if kinds in ({"f16"}, {"bf16"}, {"q8_0"}) else "f32"


def _plain(model: GgufModel, dtype: str) -> Iterator[tuple[str, str]]:
    # Error in the output matrix goes straight to the logits, and llama-quantize spares it too.
    output = OUTPUT if any(tensor.name == OUTPUT for tensor in model.tensors) else EMBEDDINGS[0]
    for tensor in quantisable(model):
        encoding = "q8_0" if dtype == "q8" or tensor.name == output else "q4_0"
        yield tensor.name, _fixed(tensor) or fitting(encoding, tensor.shape[-1])


def _kinds(model: GgufModel) -> str:
    """One name for each kind of tensor."""
    names = (tensor.name for tensor in reversed(quantisable(model)))
    return ", ".join(sorted({name.split(".")[-2:][0]: name for name in names}.values())[:24])


def _spans(
    part: Tensor, first: int = 0, height: int = 0, *, most: int
) -> Iterator[tuple[int, int]]:
    """Runs of the part's rows. With a `height`, none crosses from one matrix into the next."""
    most = max(1, most // max(1, part.cols))
    if most > _ROWS_TOGETHER:
        most -= most % _ROWS_TOGETHER
    start = 0
    while start < part.rows:
        room = min(most, height - (first + start) % height) if height else most
        yield start, min(start + room, part.rows)
        start += room


def _rows(tensor: Tensor, start: int, stop: int) -> Tensor:
    return tensor if stop - start == tensor.rows else slice_rows(tensor, start, stop)


def _encode(tensor: Tensor, encoding: str, importance: Tensor | None) -> Recipe:
    if encoding in FLOATS:
        return Floats(tensor, encoding.upper())
    return kept_ggml(tensor, encoding) or Blocks(tensor, encoding, importance)
