"""How large a release's models are, and the memory that they take to run."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from gguf import Keys

from weightmill.errors import WeightmillError
from weightmill.formats.gguf.model import GgufModel
from weightmill.formats.gguf.write import release_files
from weightmill.formats.inputs import Sources
from weightmill.gguf_types import GGUF_DTYPES
from weightmill.layout import Export, Piece, nbytes
from weightmill.settings import Settings

USUAL_CONTEXT = 4096
_BATCH_TOKENS = 512  # for each of which llama.cpp keeps room for the logits
# The types that people choose between, from which one of a fitted file's size is taken.
_LADDER = (
    *("iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq2_m", "q2_k_s", "q2_k", "iq3_xxs"),
    *("iq3_xs", "iq3_m", "q3_k_s", "q3_k_m", "q3_k_l", "iq4_xs", "q4_k_s", "q4_k_m", "q5_k_s"),
    *("q5_k_m", "q6_k", "q8"),
)

Files = Mapping[str, Sequence[Piece]]


def file_bytes(files: Files) -> int:
    return sum(nbytes(piece) for pieces in files.values() for piece in pieces)


def tensor_bytes(files: Files) -> int:
    pieces = (piece for layout in files.values() for piece in layout)
    return sum(nbytes(piece) for piece in pieces if not isinstance(piece, bytes | Export))


def named_peer(
    sources: Sources, settings: Settings, model: GgufModel, fitted: str, files: Files
) -> str:
    """The named type that a fitted one is measured beside: its own, or that of the nearest size."""
    if (own := fitted.removeprefix("fit-")) in GGUF_DTYPES:
        return own
    fields = {key: field for key, field in model.fields.items() if key not in model.tokenizer}
    bare, sizes = replace(model, fields=fields, tokenizer={}), {}
    for dtype in _LADDER:
        with suppress(WeightmillError):  # Some need a matrix.
            named = release_files(sources, replace(settings, dtype=dtype), "peer", bare)
            sizes[dtype] = tensor_bytes(named)
    return min(sizes, key=lambda dtype: abs(sizes[dtype] - tensor_bytes(files)))


def working_bytes(architecture: str, fields: Mapping[str, Any], context: int) -> int:
    """llama.cpp's keys and values in f16, as if every layer kept them all, and its logits."""

    def each_layer(key: str, default: Sequence[int]) -> Sequence[int]:
        value = fields.get(key.format(arch=architecture), default)
        return [value] * layers if isinstance(value, int) else list(value)

    layers = int(fields.get(Keys.LLM.BLOCK_COUNT.format(arch=architecture), 0))
    heads = each_layer(Keys.Attention.HEAD_COUNT, [0] * layers)
    widths = each_layer(Keys.LLM.EMBEDDING_LENGTH, [0] * layers)
    usual = [width // max(1, *heads) for width in widths]
    cached = zip(
        each_layer(Keys.Attention.HEAD_COUNT_KV, heads),
        each_layer(Keys.Attention.KEY_LENGTH, usual),
        each_layer(Keys.Attention.VALUE_LENGTH, usual),
        strict=False,
    )
    cache = 2 * context * sum(count * (key + value) for count, key, value in cached)
    return cache + 4 * _BATCH_TOKENS * len(fields.get(Keys.Tokenizer.LIST, ()))
