"""model.gguf, for llama.cpp and what is built on it."""

from collections.abc import Iterator

from gguf import GGML_QUANT_VERSION, GGUFValue, GGUFWriter, LlamaFileType

from weightmill.formats.gguf.header import (
    TensorInfo,
    pack_fields,
    pack_preamble,
    pack_tensor,
    padding,
)
from weightmill.formats.gguf.mapping import gguf_model
from weightmill.formats.gguf.model import GgufModel, Placed
from weightmill.formats.inputs import Sources
from weightmill.layout import Export, Layout, Piece
from weightmill.settings import Settings
from weightmill.tensors.recipes.floats import Floats
from weightmill.tensors.recipes.ggml import BLOCK, Blocks
from weightmill.tensors.recipes.recipe import Raw, Recipe
from weightmill.tensors.recipes.tensor import Tensor

_FILE_TYPES = {
    "f32": LlamaFileType.ALL_F32,
    "f16": LlamaFileType.MOSTLY_F16,
    "bf16": LlamaFileType.MOSTLY_BF16,
    "q8": LlamaFileType.MOSTLY_Q8_0,
    "q4_0": LlamaFileType.MOSTLY_Q4_0,
}
_EXACT = {"F16": "f16", "BF16": "bf16"}


def describe(sources: Sources, settings: Settings) -> Layout:
    return list(layout(gguf_model(sources, settings), settings.dtype))


def layout(model: GgufModel, dtype: str) -> Layout:
    """The bytes of the file, in order.

    Any other dtype than our five gives the file that llama-quantize starts from, in which each
    tensor keeps its exact values.
    """
    tensors = list(_tensors(model, dtype))
    fields = _general_fields(model, dtype) | dict(model.fields)
    tokenizer = model.tokenizer

    opening = pack_preamble(len(tensors), len(fields) + len(tokenizer)) + pack_fields(fields)
    vocabulary = pack_fields(tokenizer)
    table = b"".join(pack_tensor(info) for info, _ in tensors)
    yield opening
    yield Export("export_tokenizer", vocabulary)
    yield table + padding(len(opening) + len(vocabulary) + len(table))
    for info, pieces in tensors:
        yield from pieces
        if gap := padding(info.nbytes):
            yield gap
    yield from model.checks


def _general_fields(model: GgufModel, dtype: str) -> dict[str, GGUFValue]:
    writer = GGUFWriter(None, model.architecture)
    writer.add_type(model.kind)
    if dtype in _FILE_TYPES:
        writer.add_file_type(_FILE_TYPES[dtype])
    writer.add_quantization_version(GGML_QUANT_VERSION)
    return writer.kv_data[0]


def _tensors(model: GgufModel, dtype: str) -> Iterator[tuple[TensorInfo, list[Piece]]]:
    offset = 0
    names = {tensor.name for tensor in model.tensors}
    output = "output.weight" if "output.weight" in names else "token_embd.weight"
    for tensor in model.tensors:
        encoding = tensor.packed or _encoding(tensor, dtype, is_output=tensor.name == output)
        info = TensorInfo(tensor.name, encoding, tensor.shape, offset)
        yield (
            info,
            [Raw(part) if tensor.packed else _encode(part, encoding) for part in tensor.parts],
        )
        offset += info.nbytes + len(padding(info.nbytes))


def _encoding(tensor: Placed, dtype: str, *, is_output: bool) -> str:
    if len(tensor.shape) == 1 or tensor.always_f32:
        return "f32"
    if dtype not in _FILE_TYPES:
        exact = {_EXACT.get(part.dtype, "f32") for part in tensor.parts}
        return exact.pop() if len(exact) == 1 else "f32"
    if dtype not in ("q8", "q4_0"):
        return dtype
    if tensor.shape[-1] % BLOCK:
        return "f16"
    # Error in the output matrix goes straight to the logits, and llama-quantize spares it too.
    return "q8_0" if dtype == "q8" or is_output else "q4_0"


def _encode(tensor: Tensor, encoding: str) -> Recipe:
    if encoding == "q8_0":
        return Blocks(tensor, "q8_0")
    if encoding == "q4_0":
        return Blocks(tensor, "q4_0")
    return Floats(tensor, encoding.upper())
