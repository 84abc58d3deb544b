"""ggml-model.bin, the file that whisper.cpp loads. docs/formats/whisper.md specifies it."""

import struct
from collections.abc import Sequence

from weightmill.formats.inputs import Sources
from weightmill.formats.whisper.limits import check
from weightmill.formats.whisper.mel import FREQUENCIES, mel_filters
from weightmill.layout import Export, Layout
from weightmill.models.whisper import (
    EMBEDDING,
    Whisper,
    WhisperConfig,
    read_whisper,
    require_whisper,
)
from weightmill.settings import Settings
from weightmill.tensors.recipes.floats import Floats
from weightmill.tensors.recipes.ggml import Blocks
from weightmill.tensors.recipes.recipe import Recipe
from weightmill.tensors.recipes.tensor import Tensor
from weightmill.tensors.recipes.whisper import SameAsEmbedding, halved

MAGIC = 0x67676D6C
HEADER_FIELDS = (
    "vocab_size",
    "max_source_positions",
    "d_model",
    "encoder_attention_heads",
    "encoder_layers",
    "max_target_positions",
    "d_model",
    "decoder_attention_heads",
    "decoder_layers",
    "num_mel_bins",
)
# A quantised file's type is ggml's number for it, plus 1000 times the quantisation version.
FILE_TYPES = {"f32": 0, "f16": 1, "q8": 2007}
TENSOR_TYPES = {"f32": 0, "f16": 1, "q8_0": 8}
CONV_BIASES = ("encoder.conv1.bias", "encoder.conv2.bias")


def describe(sources: Sources, settings: Settings) -> Layout:
    checkpoint = sources.source
    require_whisper(checkpoint)
    model = read_whisper(checkpoint, sources.weights(checkpoint))
    check(model, settings.dtype)
    return list(layout(model, settings.dtype))


def layout(model: Whisper, dtype: str) -> Layout:
    """The bytes of ggml-model.bin, in order."""
    yield header(model.config, dtype)
    yield filters(model.config.num_mel_bins)
    yield Export("export_tokenizer", vocabulary(model.tokens))
    for name, tensor in model.tensors.items():
        encoding = storage_type(name, tensor, dtype)
        yield tensor_header(name, tensor, encoding)
        yield encoded(tensor, encoding)
        if name == EMBEDDING and model.output is not None:
            yield SameAsEmbedding(model.output, tensor)


def header(config: WhisperConfig, dtype: str) -> bytes:
    return _ints(MAGIC, *(getattr(config, field) for field in HEADER_FIELDS), FILE_TYPES[dtype])


def filters(bins: int) -> bytes:
    return _ints(bins, FREQUENCIES) + mel_filters(bins).tobytes()


def vocabulary(tokens: Sequence[bytes]) -> bytes:
    return _ints(len(tokens)) + b"".join(_ints(len(token)) + token for token in tokens)


def storage_type(name: str, tensor: Tensor, dtype: str) -> str:
    """The runtime has one type in mind for each tensor, and loads no other."""
    if dtype == "f32" or len(tensor.shape) == 1 or name.endswith(".positional_embedding"):
        return "f32"
    if dtype == "f16" or len(tensor.shape) == 3:
        return "f16"
    return "q8_0"


def tensor_header(name: str, tensor: Tensor, encoding: str) -> bytes:
    shape = (*tensor.shape, 1) if name in CONV_BIASES else tensor.shape
    return _ints(len(shape), len(name), TENSOR_TYPES[encoding], *reversed(shape)) + name.encode()


def encoded(tensor: Tensor, encoding: str) -> Recipe:
    if encoding in ("f32", "f16"):
        return Floats(tensor, encoding.upper())
    # whisper-quantize starts from the f16 file, so its bytes come from rounded values.
    return Blocks(halved(tensor), "q8_0")


def _ints(*values: int) -> bytes:
    return struct.pack(f"<{len(values)}i", *values)
