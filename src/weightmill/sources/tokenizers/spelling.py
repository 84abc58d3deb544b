"""The bytes of text that tokens stand for."""

import re
from collections.abc import Sequence

from weightmill.sources.tokenizers.byte_level import to_bytes
from weightmill.sources.tokenizers.vocabulary import TokenType, Vocabulary

SPACE = "\u2581"
BYTE_PIECE = re.compile(r"<0x[0-9A-F]{2}>")


def token_bytes(vocabulary: Vocabulary) -> tuple[bytes, ...]:
    """By id. Special and unused tokens stand for their names."""
    tokens = with_marked_words(vocabulary) if vocabulary.kind == "wordpiece" else vocabulary.tokens
    return spell(tokens, vocabulary.types, byte_level=vocabulary.kind == "byte_bpe")


def with_marked_words(vocabulary: Vocabulary) -> list[str]:
    """WordPiece's tokens, marked where they start a word and not where they continue one."""
    prefix = (vocabulary.definition or {})["model"]["continuing_subword_prefix"]
    marked, continuing = list(vocabulary.tokens), []
    for number, token in enumerate(marked):
        if vocabulary.types[number] != TokenType.NORMAL:
            continue
        if token.startswith(prefix) and token != prefix:
            continuing.append(number)
        else:
            marked[number] = SPACE + token
    # An ending that is also an added token keeps its mark: the added token always matches first.
    taken = set(marked)
    for number in continuing:
        if (ending := marked[number].removeprefix(prefix)) not in taken:
            marked[number] = ending
    return marked


def spell(tokens: Sequence[str], types: Sequence[int], *, byte_level: bool) -> tuple[bytes, ...]:
    if not byte_level:
        return tuple(map(_piece, tokens, types))
    normal, pairs = TokenType.NORMAL, zip(tokens, types, strict=True)
    return tuple([to_bytes(token) if kind == normal else token.encode() for token, kind in pairs])


def _piece(token: str, kind: int) -> bytes:
    if kind == TokenType.BYTE and BYTE_PIECE.fullmatch(token):
        return bytes.fromhex(token[3:5])
    return token.replace(SPACE, " ").encode()
