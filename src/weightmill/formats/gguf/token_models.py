"""The tokens, and which of llama.cpp's tokenizers is to find them in a text.

What llama.cpp would tokenise otherwise is refused, apart from the limits that docs/formats/gguf.md
lists: those hold for published models, whatever a file says.
"""

import base64
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from gguf import GGUFValueType, GGUFWriter, Keys

from weightmill.errors import WrongTarget
from weightmill.formats.gguf.charsmap import WHITE_SPACE, to_spaces
from weightmill.formats.gguf.splitting import Splitting, recognise
from weightmill.losses import refuse
from weightmill.sources.tokenizers.merges import unreachable
from weightmill.sources.tokenizers.pieces import parse_model
from weightmill.sources.tokenizers.spelling import SPACE, with_marked_words
from weightmill.sources.tokenizers.stages import Stage, framing, steps
from weightmill.sources.tokenizers.vocabulary import TokenType, Vocabulary

_SQUEEZING = ({"Regex": " {2,}"}, {"Regex": r"\A +| +\z"})
_MARK_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}
_PREFIXING = (
    {"type": "Prepend", "prepend": SPACE},
    # So that a text that starts with a space gets its prefix too, as it does in llama.cpp.
    {"type": "Replace", "pattern": {"Regex": rf"\A{SPACE}"}, "content": SPACE * 2},
)
_UNICODE_FORMS = ("NFC", "NFKC", "Nmt")
_WORD_NORMALIZERS = {"BertNormalizer", "Lowercase", "StripAccents", "NFD", "NFKD", *_UNICODE_FORMS}
# The bytes that UTF-8 uses.
_BYTES = (*range(0xC0), *range(0xC2, 0xF5))
_GEMMA4_TURNS = frozenset({"<|turn>", "<turn|>"})
# llama.cpp's chat parser reads these in Gemma 4's answers, where control tokens do not show.
_GEMMA4_MARKUP = frozenset(
    {'<|"|>', "<|channel>", "<channel|>"}
    | {"<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>"}
)


def add_tokens(
    writer: GGUFWriter, vocabulary: Vocabulary, pre_tokenizer: str | None, architecture: str
) -> None:
    types: Sequence[TokenType] = vocabulary.types
    if vocabulary.kind == "byte_bpe":
        _add_byte_level(writer, vocabulary, pre_tokenizer)
    elif vocabulary.kind == "wordpiece":
        _add_words(writer, vocabulary, is_checked=pre_tokenizer is None)
    else:
        types = _add_pieces(writer, vocabulary, architecture)
    _add_array(writer, Keys.Tokenizer.TOKEN_TYPE, types, GGUFValueType.INT32)


def differs(how: str) -> None:
    refuse("tokenization", f"llama.cpp would give other token ids than the source does: {how}.")


def _add_array(writer: GGUFWriter, key: str, values: Any, kind: GGUFValueType) -> None:
    """Unlike `add_array`, this keeps an empty array: llama.cpp needs merges even if none."""
    writer.add_key_value(key, values, GGUFValueType.ARRAY, kind)


def _unknown(stage: str, found: list[Stage], remedy: str = "") -> WrongTarget:
    described = json.dumps(found, ensure_ascii=False)
    return WrongTarget(
        f"This tokenizer's {stage} is none that weightmill knows llama.cpp to have, and with "
        f"another it would give other token ids: {described:.400}.{remedy}"
    )


def _add_byte_level(writer: GGUFWriter, vocabulary: Vocabulary, name: str | None) -> None:
    name = _splitting(vocabulary).name if name is None else name
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(name)
    _add_array(writer, Keys.Tokenizer.LIST, vocabulary.tokens, GGUFValueType.STRING)
    _add_merges(writer, vocabulary)


def _add_merges(writer: GGUFWriter, vocabulary: Vocabulary) -> None:
    merges = list(map(" ".join, vocabulary.merges))
    _add_array(writer, Keys.Tokenizer.MERGES, merges, GGUFValueType.STRING)


def _splitting(vocabulary: Vocabulary) -> Splitting:
    definition = vocabulary.definition or {}
    normalizers = steps(definition, "normalizer")
    remedy = (
        " If your llama.cpp has one for this model, set gguf_pre_tokenizer to its name, and build "
        "the file's .verify.json to see whether the ids agree."
    )
    if any(step["type"] not in ("NFC", "NFKC") for step in normalizers):
        raise _unknown("normalizer", normalizers, remedy)
    splitting = recognise(definition)
    if splitting is None:
        raise _unknown("pre-tokenizer", steps(definition, "pre_tokenizer"), remedy)
    its = f"its {splitting.name} pre-tokenizer"
    if splitting.ignores_merges != definition["model"]["ignore_merges"]:
        lost = list(unreachable(_normal(vocabulary), vocabulary.merges))
        if len(lost) > splitting.nearly_whole * len(vocabulary.tokens) // 100:
            differs(f"{its} has the other setting of ignore_merges, which shows on {lost[0]!r}")
    if splitting.spanning:
        made = filter(re.compile(splitting.spanning).search, map("".join, vocabulary.merges))
        if token := next(made, None):
            differs(f"{its} splits digits less, and so can reach tokens such as {token!r}")
    if {"type": "NFKC"} in normalizers:
        differs("it does not normalise as NFKC does")
    return splitting


def _normal(vocabulary: Vocabulary) -> Iterator[str]:
    pairs = zip(vocabulary.tokens, vocabulary.types, strict=True)
    return (token for token, kind in pairs if kind == TokenType.NORMAL)


def _add_words(writer: GGUFWriter, vocabulary: Vocabulary, *, is_checked: bool) -> None:
    """Build 9222 has no options here: it does what the tokenizer of an uncased BERT does."""
    definition = vocabulary.definition or {}
    if not definition["model"]["continuing_subword_prefix"]:
        raise _unknown("model", [{"continuing_subword_prefix": ""}])
    normalizers, splits = steps(definition, "normalizer"), steps(definition, "pre_tokenizer")
    kinds = {step["type"] for step in normalizers}
    if kinds - _WORD_NORMALIZERS:
        raise _unknown("normalizer", normalizers)
    bert = next((step for step in normalizers if step["type"] == "BertNormalizer"), {})
    lowers = bool(bert.get("lowercase")) or "Lowercase" in kinds
    strips = bert.get("lowercase") if bert.get("strip_accents") is None else bert["strip_accents"]
    strips = bool(strips) or "StripAccents" in kinds
    departures = {
        "lowers every text in build 9222": not lowers,
        "strips accents in build 9222": not strips,
        "sets each Chinese character apart": not bert.get("handle_chinese_chars"),
        "splits words as BERT does": [step["type"] for step in splits] != ["BertPreTokenizer"],
        "has no compatibility normalisation": not kinds.isdisjoint({"NFKC", "NFKD"}),
        "always puts [CLS] before a text and [SEP] after it": not all(framing(definition)),
    }
    if is_checked and any(departures.values()):
        newer = "" if lowers and strips else ". Newer builds keep case and accents as the file says"
        differs(f"its WordPiece {', and '.join(filter(departures.get, departures))}{newer}")
    writer.add_tokenizer_model("bert")
    writer.add_tokenizer_pre("default")
    if not (lowers and strips):
        writer.add_bool("tokenizer.ggml.normalizer.lowercase", lowers)
        writer.add_bool("tokenizer.ggml.normalizer.strip_accents", strips)
    _add_array(writer, Keys.Tokenizer.LIST, with_marked_words(vocabulary), GGUFValueType.STRING)


class _Normalization(NamedTuple):
    table: bytes  # SentencePiece's, of character replacements
    squeezes: bool  # whether runs of spaces become one
    whole: frozenset[str] = frozenset()  # pieces that are set apart before any merge


def _add_pieces(
    writer: GGUFWriter, vocabulary: Vocabulary, architecture: str
) -> Sequence[TokenType]:
    table, squeezes, whole = _piece_normalization(vocabulary)
    if vocabulary.kind == "unigram":
        writer.add_tokenizer_model("t5")
        writer.add_remove_extra_whitespaces(squeezes)
        if table:
            _add_array(writer, Keys.Tokenizer.PRECOMPILED_CHARSMAP, table, GGUFValueType.UINT8)
        if TokenType.BYTE in vocabulary.types:
            differs("its Unigram has no byte fallback, and gives the unknown token instead")
    else:
        by_merges = _is_gemma4(vocabulary, architecture)
        writer.add_tokenizer_model("gemma4" if by_merges else "llama")
        if by_merges:
            _add_merges(writer, vocabulary)
        if table or squeezes:
            differs("its SentencePiece BPE neither normalises text nor removes extra spaces")
        if not _has_every_byte(vocabulary):
            differs("without the 256 byte tokens, it aborts at a character that has no token")
    writer.add_tokenizer_pre("default")
    writer.add_add_space_prefix(vocabulary.add_space_prefix)
    if _GEMMA4_MARKUP.issubset(vocabulary.tokens):
        whole |= _GEMMA4_MARKUP
    tokens, types = list(vocabulary.tokens), list(vocabulary.types)
    for number, token in enumerate(tokens):
        if token in whole or types[number] == TokenType.USER_DEFINED:
            # llama.cpp looks for these in the text as it was typed.
            tokens[number], types[number] = token.replace(SPACE, " "), TokenType.USER_DEFINED
    _add_array(writer, Keys.Tokenizer.LIST, tokens, GGUFValueType.STRING)
    _add_array(writer, Keys.Tokenizer.SCORES, vocabulary.scores, GGUFValueType.FLOAT32)
    return types


def _is_gemma4(vocabulary: Vocabulary, architecture: str) -> bool:
    """Ollama runs no other kind with this architecture. It adds BOS, and never a space."""
    fits = bool(vocabulary.merges) and vocabulary.add_bos and not vocabulary.add_space_prefix
    return fits and (architecture == "gemma4" or _GEMMA4_TURNS.issubset(vocabulary.tokens))


def _has_every_byte(vocabulary: Vocabulary) -> bool:
    """A character of ASCII may stand for its byte, as the tab does in Gemma's tokenizer.json."""
    short = {token for token in vocabulary.tokens if len(token) == 1 or token.startswith("<0x")}
    return all(f"<0x{n:02X}>" in short or (n < 0x80 and chr(n) in short) for n in _BYTES)


def _piece_normalization(vocabulary: Vocabulary) -> _Normalization:
    if vocabulary.sentencepiece is not None:
        model = parse_model(vocabulary.sentencepiece)
        if model.trainer_spec.treat_whitespace_as_suffix:
            raise _unknown("model", [{"treat_whitespace_as_suffix": True}])
        spec = model.normalizer_spec
        return _Normalization(spec.precompiled_charsmap, spec.remove_extra_whitespaces)
    definition = vocabulary.definition or {}
    found = [*steps(definition, "normalizer"), *steps(definition, "pre_tokenizer")]
    table, squeezes, whole, marks_spaces = b"", False, frozenset[str](), False
    for step in found:
        if step["type"] == "Precompiled":
            table = base64.b64decode(step["precompiled_charsmap"])
        elif step["type"] == "WhitespaceSplit":
            table, squeezes = table or to_spaces(WHITE_SPACE), True
        elif step["type"] == "Strip" or step.get("pattern") in _SQUEEZING:
            squeezes = True
        elif step["type"] in _UNICODE_FORMS:
            if step["type"] != "NFC":
                differs(f"it does not normalise as {step['type']} does")
        elif step == _MARK_SPACES or step.get("replacement") == SPACE:
            marks_spaces = True
            if step.get("split") and any(SPACE in token[1:] for token in _normal(vocabulary)):
                differs("it does not split text at spaces before it merges")
        elif marks_spaces and step["type"] == "Split" and step["pattern"] == {"String": " "}:
            continue  # Gemma's. By now the text has no space left.
        elif pieces := _set_apart(step, vocabulary):
            whole |= pieces
        elif step not in _PREFIXING:
            raise _unknown("normalizer or pre-tokenizer", [step])
    if not marks_spaces:
        raise _unknown("spelling of spaces", found)
    return _Normalization(table, squeezes, whole)


def _set_apart(step: Mapping[str, Any], vocabulary: Vocabulary) -> frozenset[str]:
    """The pieces that a split names. So transformers 5 spells SentencePiece's user-defined ones."""
    if step["type"] != "Split" or step["behavior"] != "Isolated":
        return frozenset()
    choices = re.findall(r"(?s)(?:\\.|[^\\|])+", step["pattern"].get("Regex", ""))
    pieces = [re.sub(r"(?s)\\(.)", r"\1", choice) for choice in choices]
    is_literal = list(map(re.escape, pieces)) == choices
    return frozenset(pieces if is_literal and set(vocabulary.tokens).issuperset(pieces) else ())
