"""The tokenizer in a .pap: the vocabulary section of both versions, and version 2's additions."""

import io
import re
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any, Literal, NamedTuple

import numpy as np

from weightmill.errors import WeightmillError, WrongTarget
from weightmill.formats.pap.header import U32, sized
from weightmill.formats.pap.json import canonical_json
from weightmill.models.reading.fields import Fields
from weightmill.sources.checkpoints.files import is_unicode, parse_object
from weightmill.sources.tokenizers.byte_level import ALPHABET, from_bytes
from weightmill.sources.tokenizers.declarations import well_formed
from weightmill.sources.tokenizers.pieces import parse_model
from weightmill.sources.tokenizers.spelling import SPACE
from weightmill.sources.tokenizers.stages import respelled
from weightmill.sources.tokenizers.vocabulary import TokenType, Vocabulary

KINDS: Mapping[str, Literal["byte_bpe", "piece_bpe", "unigram"]] = {
    "byte_bpe": "byte_bpe",
    "piece_bpe": "piece_bpe",
    "unigram": "unigram",
}
ROLES = ("bos", "eos", "unk", "pad", "sep", "mask")
_OUTSIDE_ALPHABET = re.compile(f"[^{re.escape(ALPHABET)}]")


class Tokens(NamedTuple):
    """What the vocabulary section holds."""

    raw: Sequence[bytes]  # by id
    merges: Sequence[Sequence[int]]  # pairs of ids, by rank


def vocabulary_section(
    raw: Sequence[bytes], names: Sequence[str], merges: Sequence[tuple[str, str]]
) -> bytes:
    """`merges` are pairs of `names`, which are the tokens as the source spells them."""
    ids = dict(zip(names, range(len(names)), strict=True))
    pairs = np.fromiter(map(ids.__getitem__, chain.from_iterable(merges)), "<u4")
    section = io.BytesIO()  # A join would take a hundred bytes of bookkeeping for each token.
    section.writelines(map(sized, raw))
    section.write(pairs.data)
    return sized(section.getvalue())


def parse_vocabulary(data: bytes, count: int, num_merges: int, label: str) -> Tokens:
    end, at, raw = len(data) - 8 * num_merges, 0, list[bytes]()
    while at + U32.size <= end and len(raw) < count:
        start = at + U32.size
        at = start + U32.unpack_from(data, at)[0]
        raw.append(data[start:at])
    if at != end or len(raw) != count:
        raise damaged(label, f"its vocabulary does not hold {count} tokens and {num_merges} merges")
    merges = np.frombuffer(data, "<u4", offset=end).reshape(-1, 2)
    if num_merges and merges.max() >= count:
        raise damaged(label, f"a merge uses token {merges.max()}, and there are {count}")
    return Tokens(raw, merges.tolist())


def damaged(label: str, fault: str) -> WeightmillError:
    return WeightmillError(f"{label} is damaged: {fault}. Build or copy it again.")


def tokenizer_metadata(vocabulary: Vocabulary, raw: Sequence[bytes]) -> dict[str, Any]:
    if vocabulary.kind not in KINDS:
        raise WrongTarget("A .pap file cannot hold a WordPiece tokenizer.")
    return {
        "kind": vocabulary.kind,
        "format": "tokenizers" if vocabulary.sentencepiece is None else "sentencepiece",
        "special": {role: vocabulary.special.get(role) for role in ROLES},
        "stop_ids": list(vocabulary.stop_ids),
        "add_bos": vocabulary.add_bos,
        "add_eos": vocabulary.add_eos,
        "add_space_prefix": vocabulary.add_space_prefix,
        "space_after_special": vocabulary.space_after_special,
        "chat_templates": dict(vocabulary.chat_templates),
        "spellings": _irregular_spellings(vocabulary, raw),
    }


def tokenizer_section(vocabulary: Vocabulary) -> bytes:
    whole = vocabulary.sentencepiece or canonical_json(vocabulary.definition)
    return sized(np.array(vocabulary.scores, "<f4").tobytes(), bytes(vocabulary.types), whole)


def _regular_spelling(raw: bytes, kind: TokenType, byte_level: bool) -> str:
    if kind == TokenType.NORMAL and byte_level:
        return from_bytes(raw)
    if kind == TokenType.BYTE:
        return f"<0x{raw.hex().upper()}>"
    text = raw.decode(errors="replace")
    return text if byte_level else text.replace(" ", SPACE)


def _irregular_spellings(vocabulary: Vocabulary, raw: Sequence[bytes]) -> list[list[Any]]:
    """The few tokens whose bytes do not tell how the source spells them."""
    tokens, types, byte_level = vocabulary.tokens, vocabulary.types, vocabulary.kind == "byte_bpe"
    if byte_level:
        doubtful = [n for n, found in enumerate(map(_OUTSIDE_ALPHABET.search, tokens)) if found]
    else:
        doubtful = list(range(len(tokens)))
    return [
        [number, tokens[number]]
        for number in doubtful
        if tokens[number] != _regular_spelling(raw[number], types[number], byte_level)
    ]


def read_tokenizer(tokens: Tokens, section: bytes, fields: Fields, label: str) -> Vocabulary:
    """A version 2 file's tokenizer. Bad metadata is left in `fields.problems`."""
    count = len(tokens.raw)
    if len(section) <= 5 * count or not set(section[4 * count : 5 * count]) <= set(TokenType):
        raise damaged(label, "its tokenizer section does not give each token a score and a type")
    scores = np.frombuffer(section, "<f4", count)
    if not np.isfinite(scores).all():
        raise damaged(label, "a token's score is not a finite number")
    by_number = {int(kind): kind for kind in TokenType}
    types = tuple(map(by_number.__getitem__, section[4 * count : 5 * count]))
    kind, whole = fields.choice("kind", KINDS), section[5 * count :]
    names = [
        _regular_spelling(raw, token_type, kind == "byte_bpe")
        for raw, token_type in zip(tokens.raw, types, strict=True)
    ]
    for number, name in _read_spellings(fields, count):
        names[number] = name
    pieces = fields.choice("format", {"tokenizers": False, "sentencepiece": True})
    roles = fields.section("special")
    special = {r: roles.size(r, least=0, most=count - 1) for r in ROLES if roles.given(r)}
    for role in ("bos", "eos"):
        if fields.flag(f"add_{role}") and role not in special:
            roles.refuse(role, f"a token's id, because add_{role} is true")
    templates = fields.section("chat_templates").values
    if not all(_is_text(name) and _is_text(text) for name, text in templates.items()):
        fields.refuse("chat_templates", "an object of strings")
    fields.problems.raise_if_any()
    if pieces:
        parse_model(whole, f"The tokenizer in {label}")
    return Vocabulary(
        kind=kind,
        tokens=tuple(names),
        types=types,
        scores=tuple(scores.tolist()),
        merges=tuple((names[first], names[second]) for first, second in tokens.merges),
        definition=None if pieces else _read_definition(whole, label),
        sentencepiece=whole if pieces else None,
        special=special,
        stop_ids=fields.whole_numbers("stop_ids", most=count - 1),
        add_bos=fields.flag("add_bos"),
        add_eos=fields.flag("add_eos"),
        add_space_prefix=fields.flag("add_space_prefix"),
        chat_templates=templates,
        named_tokens={f"{role}_token": names[number] for role, number in special.items()},
        space_after_special=fields.flag("space_after_special"),
    )


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and is_unicode(value)


def _read_spellings(fields: Fields, count: int) -> list[Any]:
    def is_spelling(item: Any) -> bool:
        is_pair = isinstance(item, list) and len(item) == 2
        return is_pair and type(item[0]) is int and 0 <= item[0] < count and _is_text(item[1])

    spellings = fields.get("spellings")
    if isinstance(spellings, list) and all(map(is_spelling, spellings)):
        return spellings
    fields.refuse("spellings", "a list of pairs of a token's id and its text")
    return []


def _read_definition(data: bytes, label: str) -> dict[str, Any]:
    where = f"The tokenizer in {label}"
    definition = parse_object(data, where)
    if not isinstance(definition.get("model"), dict):
        raise damaged(label, "its tokenizer has no model")
    with well_formed(where):
        return {**definition, **respelled(definition)}
