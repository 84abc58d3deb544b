"""Text to ids and back, as the source's tokenizer does it."""

import json
import re
from collections.abc import Sequence

from weightmill.errors import WeightmillError
from weightmill.sources.tokenizers.library import JsonTokenizer
from weightmill.sources.tokenizers.pieces import parse_model, processor
from weightmill.sources.tokenizers.spelling import spell
from weightmill.sources.tokenizers.vocabulary import TokenType, Vocabulary

_MATCHED_WHOLE = (TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNKNOWN)


class Codec:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._engine = (
            _Pieces(vocabulary, vocabulary.sentencepiece)
            if vocabulary.sentencepiece is not None
            else _from_definition(vocabulary)
        )

    def encode(self, text: str, special: bool = True) -> list[int]:
        """`special` adds what frames a text, such as BOS. Special tokens in it always match."""
        try:
            text.encode()
        except UnicodeEncodeError:
            raise WeightmillError("The text is not valid UTF-8.") from None
        try:
            return self._engine.encode(text, special)
        except ValueError as error:
            raise WeightmillError(f"The tokenizer cannot encode the text: {error}.") from None

    def decode(self, ids: Sequence[int]) -> str:
        """Special tokens are spelled out, and unused ones give no text."""
        vocabulary = self._vocabulary
        used = [int(number) for number in ids if vocabulary.types[number] != TokenType.UNUSED]
        byte_level = vocabulary.kind == "byte_bpe"
        # The library's byte-level decoder garbles added tokens that hold letters such as é.
        if isinstance(self._engine, JsonTokenizer) and not byte_level:
            return self._engine.decode(used)
        tokens = [vocabulary.tokens[number] for number in used]
        types = [vocabulary.types[number] for number in used]
        text = b"".join(spell(tokens, types, byte_level=byte_level)).decode(errors="replace")
        return text.removeprefix(" ") if vocabulary.add_space_prefix and not byte_level else text


def _from_definition(vocabulary: Vocabulary) -> JsonTokenizer:
    try:
        return JsonTokenizer(json.dumps(vocabulary.definition))
    except ValueError as error:
        raise WeightmillError(f"The stored tokenizer cannot be loaded: {error}.") from None


class _Pieces:
    """SentencePiece itself matches no special token, so it gets the text between them."""

    def __init__(self, vocabulary: Vocabulary, data: bytes) -> None:
        self._vocabulary = vocabulary
        model = parse_model(data)
        model.normalizer_spec.add_dummy_prefix = vocabulary.add_space_prefix
        self._first = processor(model.SerializeToString())
        model.normalizer_spec.add_dummy_prefix = vocabulary.space_after_special
        self._later = processor(model.SerializeToString())
        own = {piece.piece for piece in model.pieces if piece.type == TokenType.USER_DEFINED}
        self._whole = {
            token: number
            for number, token in enumerate(vocabulary.tokens)
            if token and vocabulary.types[number] in _MATCHED_WHOLE and token not in own
        }
        longest_first = sorted(self._whole, key=len, reverse=True)
        self._splitter = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    def encode(self, text: str, special: bool) -> list[int]:
        vocabulary = self._vocabulary
        ids = [vocabulary.special["bos"]] if special and vocabulary.add_bos else []
        for place, fragment in enumerate(self._splitter.split(text)):
            if place % 2:
                ids.append(self._whole[fragment])
            else:
                ids += (self._later if place else self._first).encode(fragment)
        return [*ids, vocabulary.special["eos"]] if special and vocabulary.add_eos else ids
