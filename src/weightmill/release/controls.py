"""Having llama-perplexity read the control tokens of a chat as tokens.

It has no option for that, and spells them out. But it always matches user-defined tokens, so it is
given a copy of the model in which they are of that type. llama.cpp resets the type of some tokens
by their spelling, so their first character changes too, in the copy and in the text.
"""

import mmap
import re
import shutil
import struct
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from gguf import Keys, TokenType

Controls = Sequence[tuple[str, int]]  # spellings and ids
_ARRAY_HEADER = struct.calcsize("<IIQ")  # that it is an array; the items' type; their count


def controls_in(text: str, fields: Mapping[str, Any]) -> tuple[tuple[str, int], ...]:
    tokens, kinds = fields.get(Keys.Tokenizer.LIST, ()), fields.get(Keys.Tokenizer.TOKEN_TYPE, ())
    return tuple(
        (token, number)
        for number, (token, kind) in enumerate(zip(tokens, kinds, strict=False))
        if kind == TokenType.CONTROL and token[1:] and token in text
    )


def respelt_text(text: str, controls: Controls) -> str:
    longest_first = sorted((token for token, _ in controls), key=len, reverse=True)
    return re.sub("|".join(map(re.escape, longest_first)), lambda found: _respelt(found[0]), text)


def respelt_model(pieces: Sequence[Path], controls: Controls, folder: Path) -> Path:
    """The first piece of the copy. The header keeps its length."""
    for piece in pieces[1:]:
        (folder / piece.name).unlink(missing_ok=True)
        (folder / piece.name).symlink_to(piece.absolute())
    copy = shutil.copyfile(pieces[0], folder / pieces[0].name)
    with open(copy, "r+b") as file, mmap.mmap(file.fileno(), 0) as content:
        tokens, kinds = (
            content.find(_packed(key)) + len(_packed(key)) + _ARRAY_HEADER
            for key in (Keys.Tokenizer.LIST, Keys.Tokenizer.TOKEN_TYPE)
        )
        for token, number in controls:
            content.seek(content.find(_packed(token), tokens))
            content.write(_packed(_respelt(token)))
            struct.pack_into("<i", content, kinds + 4 * number, TokenType.USER_DEFINED)
    return copy


def _respelt(token: str) -> str:
    return "\x01" * len(token[0].encode()) + token[1:]


def _packed(text: str) -> bytes:
    return struct.pack("<Q", len(text.encode())) + text.encode()
