"""A tokenizer as the formats need it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, Literal


class TokenType(IntEnum):
    """Numbered as in SentencePiece and GGUF."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


@dataclass(frozen=True)
class Vocabulary:
    # byte_bpe spells tokens in GPT-2's byte alphabet, and wordpiece marks those that continue a
    # word, as with ##. The other two spell a space as U+2581 and a fallback byte as <0xNN>, whether
    # they came from a SentencePiece model or a tokenizer.json.
    kind: Literal["byte_bpe", "piece_bpe", "unigram", "wordpiece"]
    # These three are by id, with one entry per embedding row. Rows with no token are UNUSED.
    tokens: tuple[str, ...]
    types: tuple[TokenType, ...]
    scores: tuple[float, ...]  # a SentencePiece model's own, or by merge rank
    merges: tuple[tuple[str, str], ...]  # by rank; empty for a SentencePiece model
    # The whole tokenizer, which gives the source's ids. Exactly one of the two is set.
    definition: Mapping[str, Any] | None  # tokenizer.json in a canonical spelling
    sentencepiece: bytes | None  # a serialised SentencePiece model
    special: Mapping[str, int] = field(default_factory=dict)  # by declarations.ROLES
    stop_ids: tuple[int, ...] = ()  # every id that ends generation
    add_bos: bool = False
    add_eos: bool = False
    add_space_prefix: bool = False
    chat_templates: Mapping[str, str] = field(default_factory=dict)  # the usual one is "default"
    # The tokens that a chat template can name, such as {"bos_token": "<s>"}.
    named_tokens: Mapping[str, str] = field(default_factory=dict, compare=False)
    space_after_special: bool = False  # whether text after a special token gets the prefix too
    separator: tuple[int, ...] = ()  # the ids between the two texts of a pair
    sampling: Mapping[str, float] = field(default_factory=dict)  # as in generation_config.json
