"""GPT-2's byte alphabet, which spells every byte as one printable character."""

from codecs import charmap_decode, charmap_encode

_PRINTABLE = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
_MOVED = [byte for byte in range(256) if byte not in _PRINTABLE]

ALPHABET = "".join(
    chr(byte if byte in _PRINTABLE else 0x100 + _MOVED.index(byte)) for byte in range(256)
)
_BYTES = {ord(letter): byte for byte, letter in enumerate(ALPHABET)}


def to_bytes(token: str) -> bytes:
    """The bytes of a token. One with a character outside the alphabet stands for its own text."""
    try:
        return charmap_encode(token, "strict", _BYTES)[0]
    except UnicodeEncodeError:
        return token.encode()


def from_bytes(raw: bytes) -> str:
    return charmap_decode(raw, "strict", ALPHABET)[0]
