"""model.gguf, for llama.cpp and what is built on it."""

from collections.abc import Iterator

from gguf import GGML_QUANT_VERSION, GGUFType, GGUFValue, GGUFWriter, LlamaFileType

from weightmill.architectures.model import Decoder, DecoderConfig
from weightmill.errors import WrongTarget
from weightmill.formats.gguf_config import add_config, differences, rope_factors
from weightmill.formats.gguf_header import (
    TensorInfo,
    pack_fields,
    pack_preamble,
    pack_tensor,
    padding,
)
from weightmill.formats.gguf_names import BY_FAMILY, ROPE_FACTORS, Architecture
from weightmill.formats.gguf_tensors import Placed, placed_tensors
from weightmill.formats.gguf_tokenizer import tokenizer_fields
from weightmill.layout import Export, Layout, Piece
from weightmill.recipes.floats import Floats
from weightmill.recipes.ggml import BLOCK, Blocks
from weightmill.recipes.recipe import Recipe
from weightmill.recipes.tensor import Tensor
from weightmill.settings import Settings
from weightmill.sources import Sources

_FILE_TYPES = {
    "f32": LlamaFileType.ALL_F32,
    "f16": LlamaFileType.MOSTLY_F16,
    "bf16": LlamaFileType.MOSTLY_BF16,
    "q8": LlamaFileType.MOSTLY_Q8_0,
    "q4_0": LlamaFileType.MOSTLY_Q4_0,
}
_ALWAYS_F32 = frozenset({"wpe", "moe.router", "moe.shared.router"})
_EXACT = {"F16": "f16", "BF16": "bf16"}


def describe(sources: Sources, settings: Settings) -> Layout:
    return list(layout(sources.decoder(), settings.dtype, settings.gguf_pre_tokenizer))


def layout(model: Decoder, dtype: str, pre_tokenizer: str | None = None) -> Layout:
    """The bytes of the file, in order.

    Any other dtype than our five gives the file that llama-quantize starts from, in which each
    tensor keeps its exact values.
    """
    architecture = _architecture(model.config)
    tensors = list(_tensors(model, architecture, dtype))
    fields = _model_fields(model, architecture, dtype)
    tokenizer = tokenizer_fields(model.vocabulary, pre_tokenizer)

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


def _architecture(config: DecoderConfig) -> Architecture:
    architecture = BY_FAMILY.get(config.family)
    if architecture is None:
        raise WrongTarget(f"llama.cpp has no graph for the {config.family} family.")
    if found := list(differences(config, architecture)):
        raise WrongTarget(
            f"llama.cpp would compute something else than this model does. Its {architecture.name} "
            f"graph cannot have {'; nor '.join(found)}."
        )
    return architecture


def _model_fields(model: Decoder, architecture: Architecture, dtype: str) -> dict[str, GGUFValue]:
    writer = GGUFWriter(None, architecture.name)
    writer.add_type(GGUFType.MODEL)
    if dtype in _FILE_TYPES:
        writer.add_file_type(_FILE_TYPES[dtype])
    writer.add_quantization_version(GGML_QUANT_VERSION)
    add_config(writer, model.config, architecture)
    return writer.kv_data[0]


def _tensors(
    model: Decoder, architecture: Architecture, dtype: str
) -> Iterator[tuple[TensorInfo, list[Piece]]]:
    offset = 0
    if (factors := rope_factors(model.config)) is not None:
        yield TensorInfo(ROPE_FACTORS, "f32", factors.shape, 0), [factors.tobytes()]
        offset = factors.nbytes + len(padding(factors.nbytes))
    placed = placed_tensors(model, architecture)
    output = "lm_head" if any(tensor.role == "lm_head" for tensor in placed) else "wte"
    for tensor in placed:
        encoding = _encoding(tensor, dtype, is_output=tensor.role == output)
        info = TensorInfo(tensor.name, encoding, tensor.shape, offset)
        yield info, [_encode(part, encoding) for part in tensor.parts]
        offset += info.nbytes + len(padding(info.nbytes))


def _encoding(tensor: Placed, dtype: str, *, is_output: bool) -> str:
    if len(tensor.shape) == 1 or tensor.role in _ALWAYS_F32:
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
