"""The layout of model.pap, in both versions. docs/formats/pap.md is the specification."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from weightmill.errors import WeightmillError, WrongTarget, warn
from weightmill.formats.inputs import Sources
from weightmill.formats.pap.file import PapFile, parse
from weightmill.formats.pap.header import (
    DTYPES,
    HEADER,
    MAGIC,
    MOST_SECTION_BYTES,
    PLACE,
    SHAPE,
    TABLES,
    U32,
    Header,
    aligned,
    header_of,
    mask_of,
    sized,
)
from weightmill.formats.pap.json import canonical_json
from weightmill.formats.pap.metadata import CARRIED, model_metadata
from weightmill.formats.pap.native import model_misfits, renumbering, tokenizer_misfit
from weightmill.formats.pap.tokenizer import (
    tokenizer_metadata,
    tokenizer_section,
    vocabulary_section,
)
from weightmill.layout import Export, Layout, Piece
from weightmill.models.decoder.model import Decoder, beyond
from weightmill.settings import Settings
from weightmill.sources.tokenizers.spelling import token_bytes
from weightmill.sources.tokenizers.vocabulary import TokenType
from weightmill.tensors.recipes.floats import Floats
from weightmill.tensors.recipes.q8 import Q8
from weightmill.tensors.recipes.recipe import Recipe
from weightmill.tensors.recipes.tensor import Tensor
from weightmill.tensors.recipes.views import take, transpose


class Front(NamedTuple):
    """All that comes before the tensors."""

    header: Header
    mask: bytes
    sections: bytes  # the vocabulary, and in version 2 the metadata and the tokenizer


def describe(sources: Sources, settings: Settings) -> Layout:
    model = sources.decoder()
    if settings.chat_template or settings.eos_token:
        if settings.pap_version == "1":
            raise WeightmillError(
                "Version 1 of .pap holds neither chat_template nor eos_token. Use pap_version=2."
            )
        return layout(model, settings.dtype, choose_version(model, "2"))
    if sources.source.pap is not None:
        file = parse(sources.source.pap)
        if settings.pap_version in ("auto", str(file.header.version)):
            return requantised(file, model, settings.dtype)
    return layout(model, settings.dtype, choose_version(model, settings.pap_version))


def choose_version(model: Decoder, asked: str) -> int:
    if missing := beyond(model.config, CARRIED):
        raise WrongTarget(f".pap has no place for what this model has: {'; '.join(missing)}.")
    if asked == "2":
        return 2
    misfits = [*model_misfits(model.config), *filter(None, [tokenizer_misfit(model.vocabulary)])]
    if not misfits:
        if model.vocabulary.chat_templates:
            warn("Version 1 of .pap has no place for the chat template. pap_version=2 keeps it.")
        return 1
    cause = f"Version 1 of .pap cannot hold this model, which has {', '.join(misfits)}."
    if asked == "1":
        raise WeightmillError(f"{cause} pmai would talk nonsense with it. Use pap_version=2.")
    warn(f"{cause} Writing version 2, which `weightmill run` reads and pmai does not.")
    return 2


def layout(model: Decoder, dtype: str, version: int) -> Layout:
    """Version 1 is for a model that `choose_version` found to fit."""
    if version == 1:
        order = renumbering(model.vocabulary)
        tensors = _with_head(model.tensors)
        tensors |= {name: take(tensors[name], order) for name in ("wte", "lm_head")}
        return _file(_front_1(model, order, dtype), replace(model, tensors=tensors))
    return _file(_front_2(model, dtype), model)


def requantised(file: PapFile, model: Decoder, dtype: str) -> Layout:
    """The sections are copied, so that nothing but the dtype and the context can change."""
    header = file.header._replace(dtype=DTYPES.index(dtype), max_seq_len=model.config.max_seq_len)
    sections = [file.vocabulary]
    if header.version == 1:
        model = replace(model, tensors=_with_head(model.tensors))
    else:
        sections += [file.metadata, file.tokenizer]
    return _file(Front(header, file.mask, b"".join(map(sized, sections))), model)


def _with_head(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """pmai ignores tie_weights, so version 1 always has lm_head."""
    return {"lm_head": tensors["wte"], **tensors}


def _front_1(model: Decoder, order: list[int], dtype: str) -> Front:
    vocabulary, raw = model.vocabulary, token_bytes(model.vocabulary)
    merges = vocabulary.merges
    header = header_of(model.config, 1, dtype, len(merges), len(order) - 256 - len(merges))
    names = [vocabulary.tokens[number] for number in order[: 256 + len(merges)]]
    section = vocabulary_section([raw[number] for number in order], names, merges)
    return Front(header, mask_of(model.config), section)


def _front_2(model: Decoder, dtype: str) -> Front:
    config, vocabulary, raw = model.config, model.vocabulary, token_bytes(model.vocabulary)
    n_special = vocabulary.types.count(TokenType.CONTROL)
    metadata = {
        "info": {"family": config.family},
        "model": model_metadata(config),
        "tokenizer": tokenizer_metadata(vocabulary, raw),
    }
    sections = (
        vocabulary_section(raw, vocabulary.tokens, vocabulary.merges),
        sized(canonical_json(metadata)),
        tokenizer_section(vocabulary),
    )
    header = header_of(config, 2, dtype, len(vocabulary.merges), n_special)
    return Front(header, mask_of(config), b"".join(sections))


def _file(front: Front, model: Decoder) -> list[Piece]:
    if len(front.sections) > MOST_SECTION_BYTES:
        raise WeightmillError(
            f"The tokenizer takes {len(front.sections):,} bytes, and the limit in a .pap is "
            f"{MOST_SECTION_BYTES >> 20} MiB."
        )
    start = HEADER.pack(MAGIC, *front.header) + front.mask
    tensors = {name: _as_stored(name, model.tensors[name]) for name in sorted(model.tensors)}
    dtype = DTYPES[front.header.dtype]
    if front.header.version == 1:
        rest = _records(tensors, dtype)
    else:
        rest = _directory_and_data(tensors, dtype, len(start) + len(front.sections))
    return [*model.checks, start, Export("export_tokenizer", front.sections), *rest]


def _records(tensors: Mapping[str, Tensor], dtype: str) -> Iterator[Piece]:
    yield U32.pack(len(tensors))
    for name, tensor in tensors.items():
        yield sized(name.encode()) + SHAPE.pack(tensor.rows, tensor.cols)
        yield _encoded(tensor, dtype)


def _directory_and_data(tensors: Mapping[str, Tensor], dtype: str, at: int) -> Iterator[Piece]:
    end = at + U32.size + sum(U32.size + len(name) + PLACE.size for name in tensors)
    directory, data = [U32.pack(len(tensors))], list[Piece]()
    for name, tensor in tensors.items():
        own = "f32" if len(tensor.shape) == 1 or name.endswith(".router") else dtype
        recipe, offset = _encoded(tensor, own), aligned(end)
        place = PLACE.pack(tensor.rows, tensor.cols, DTYPES.index(own), offset)
        directory.append(sized(name.encode()) + place)
        data += [bytes(offset - end), recipe] if offset > end else [recipe]
        end = offset + recipe.nbytes
    yield b"".join(directory)
    yield from data


def _as_stored(name: str, tensor: Tensor) -> Tensor:
    return tensor if len(tensor.shape) == 1 or name in TABLES else transpose(tensor)


def _encoded(tensor: Tensor, dtype: str) -> Recipe:
    return Q8(tensor) if dtype == "q8" else Floats(tensor, dtype.upper())
