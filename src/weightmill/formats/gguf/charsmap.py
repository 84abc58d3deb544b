"""SentencePiece's table of character replacements, for a tokenizer that came without one.

It is the size of a double-array trie over UTF-8, the trie, and then the replacements, each ended
by a zero byte. A node's children lie at its base XOR their byte, and its value at the base itself.
"""

import struct
from collections.abc import Iterable

# Unicode's White_Space, on which `tokenizers` splits, but for the space itself.
WHITE_SPACE = "\t\n\v\f\r\x85\xa0\u1680\u2028\u2029\u202f\u205f\u3000" + "".join(
    map(chr, range(0x2000, 0x200B))
)
_HAS_VALUE, _IS_VALUE = 1 << 8, 1 << 31


def to_spaces(characters: Iterable[str]) -> bytes:
    """The table that turns each of these into a space."""
    keys = {character.encode() for character in characters}
    inner = sorted({key[:length] for key in keys for length in range(len(key))})
    # Each inner node has a block of 256 units for its children. The keys share one for their value.
    bases = {prefix: 256 * (number + 1) for number, prefix in enumerate(inner)}
    value = 256 * (len(inner) + 1)
    units = [0] * (value + 256)
    units[0], units[value] = bases[b""] << 10, _IS_VALUE
    for key in (*inner[1:], *keys):
        place = bases[key[:-1]] ^ key[-1]
        units[place] = (place ^ bases.get(key, value)) << 10 | _HAS_VALUE * (key in keys) | key[-1]
    return struct.pack(f"<{len(units) + 1}I", 4 * len(units), *units) + b" \0"
