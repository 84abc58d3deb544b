"""A .pap of either version as a model, with its tensors left in the file until they are read."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from weightmill.errors import Problems
from weightmill.formats.contents import Contents, Entry, Weight
from weightmill.formats.pap.file import PapFile, Place, parse
from weightmill.formats.pap.header import DTYPES, TABLES, stored_shape
from weightmill.formats.pap.metadata import model_metadata, strange_keys, with_metadata
from weightmill.formats.pap.native import native_vocabulary
from weightmill.formats.pap.tokenizer import (
    Tokens,
    damaged,
    parse_vocabulary,
    read_tokenizer,
    tokenizer_metadata,
)
from weightmill.models.decoder.anatomy import contradictions, slots
from weightmill.models.decoder.model import Decoder, DecoderConfig
from weightmill.models.reading.fields import Fields
from weightmill.models.reading.registry import native_config
from weightmill.sources.checkpoints.files import is_unicode, parse_object
from weightmill.sources.tokenizers.vocabulary import Vocabulary
from weightmill.tensors.recipes.q8 import dequantized
from weightmill.tensors.recipes.tensor import Stored, Tensor
from weightmill.tensors.recipes.views import transpose


def read_decoder(path: Path) -> Decoder:
    file = parse(path)
    return _decoder(path, file, _tokens(path, file))


def read(path: Path) -> Contents:
    file = parse(path)
    tokens = _tokens(path, file)
    model = _decoder(path, file, tokens)
    metadata = _header_fields(file) | {"dtype": DTYPES[file.header.dtype]}
    if file.header.version == 2:
        tokenizer = tokenizer_metadata(model.vocabulary, tokens.raw)
        del tokenizer["spellings"]
        metadata |= {"family": model.config.family, **model_metadata(model.config)}
        metadata |= {f"tokenizer.{key}": value for key, value in tokenizer.items()}
    return Contents(
        "pap",
        metadata,
        tuple(Entry(place.name, place.dtype, place.shape, place.nbytes) for place in file.places),
        {place.name: Weight(model.tensors[place.name], place.dtype) for place in file.places},
        tuple(tokens.raw),
    )


def _tokens(path: Path, file: PapFile) -> Tokens:
    header = file.header
    return parse_vocabulary(file.vocabulary, header.vocab_size, header.num_merges, str(path))


def _header_fields(file: PapFile) -> dict[str, Any]:
    """Under the names of a native checkpoint's config.json."""
    # The shortest decimal of the float32 gives back the 1e-05 that the source had.
    eps = float(str(np.float32(file.header.rmsnorm_eps)))
    return file.header._asdict() | {"rmsnorm_eps": eps, "moe_mask": list(file.mask)}


def _decoder(path: Path, file: PapFile, tokens: Tokens) -> Decoder:
    label = str(path)
    config = native_config(_header_fields(file), path)
    if file.header.version == 1:
        # pmai ignores tie_weights, and in q8 the head's values are not the embedding's.
        has_head = any(place.name == "lm_head" for place in file.places)
        config = replace(config, tied=config.tied and not has_head)
        vocabulary = native_vocabulary(tokens, label)
    else:
        config, vocabulary = _version_2(file, config, tokens, label)
    for contradiction in contradictions(config):
        raise damaged(label, contradiction)
    return Decoder(config, dict(_tensors(path, file, config)), vocabulary)


def _version_2(
    file: PapFile, native: DecoderConfig, tokens: Tokens, label: str
) -> tuple[DecoderConfig, Vocabulary]:
    where, problems = f"The metadata of {label}", Problems()
    document = parse_object(file.metadata, where)
    fields = Fields(document, where, problems)
    info = fields.section("info")
    family = info.get("family", "unknown")
    if not isinstance(family, str) or not is_unicode(family):
        info.refuse("family", "a string")
    config = with_metadata(native, fields.section("model"), family)
    vocabulary = read_tokenizer(tokens, file.tokenizer, fields.section("tokenizer"), label)
    known = {
        "info": None,  # holds nothing that bears on the computation, so any key may be there
        "model": model_metadata(config),
        "tokenizer": tokenizer_metadata(vocabulary, tokens.raw),
    }
    for complaint in strange_keys(document, known):
        problems.add(f"{where} {complaint}")
    problems.raise_if_any()
    return config, vocabulary


def _tensors(path: Path, file: PapFile, config: DecoderConfig) -> Iterator[tuple[str, Tensor]]:
    label, absolute, places = str(path), str(path.absolute()), dict[str, Place]()
    for place in file.places:
        if places.setdefault(place.name, place) is not place:
            raise damaged(label, f"it holds {place.name!r} twice")
    for slot in slots(config):
        if slot.name not in places:
            raise damaged(label, f"it lacks the tensor {slot.name}")
        place, expected = places.pop(slot.name), stored_shape(slot.name, slot.shape)
        if place.shape != expected:
            raise damaged(label, f"{slot.name} is {place.shape}, and its header implies {expected}")
        if len(slot.shape) == 1 or slot.name in TABLES:
            yield slot.name, _values(absolute, place, slot.shape)
        else:
            yield slot.name, transpose(_values(absolute, place, place.shape))
    if places:
        raise damaged(label, f"its model has no place for the tensor {min(places)!r}")


def _values(path: str, place: Place, shape: tuple[int, ...]) -> Tensor:
    if place.dtype == "q8":
        return dequantized(place.name, path, place.offset, shape)
    return Stored(place.name, place.dtype.upper(), shape, path, place.offset)
