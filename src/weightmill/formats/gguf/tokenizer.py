"""A vocabulary as GGUF fields. What llama.cpp would tokenise otherwise is refused or warned of."""

import base64
import json
import re
from collections.abc import Mapping
from typing import Any

from gguf import GGUFValue, GGUFValueType, GGUFWriter, Keys

from weightmill.errors import WrongTarget, warn
from weightmill.formats.gguf.splitting import recognise
from weightmill.sources.tokenizers.pieces import parse_model
from weightmill.sources.tokenizers.spelling import SPACE
from weightmill.sources.tokenizers.stages import Stage, framing, steps
from weightmill.sources.tokenizers.vocabulary import TokenType, Vocabulary

_ROLE_KEYS = {
    "bos": Keys.Tokenizer.BOS_ID,
    "eos": Keys.Tokenizer.EOS_ID,
    "unk": Keys.Tokenizer.UNK_ID,
    "pad": Keys.Tokenizer.PAD_ID,
    "sep": Keys.Tokenizer.SEP_ID,
    "mask": Keys.Tokenizer.MASK_ID,
}
# llama.cpp stops at tokens of these names without being told.
_KNOWN_STOPS = frozenset(
    {"<end_of_turn>", *(f"<|{name}|>" for name in ("end", "endoftext", "end_of_text", "im_end"))}
    | {"<|eot_id|>", "<|eom_id|>"}
)
_SPACE_RUN = {"Regex": " {2,}"}
_SPACE_STEPS = (
    {"type": "Prepend", "prepend": SPACE},
    {"type": "Replace", "pattern": {"String": " "}, "content": SPACE},
)


def tokenizer_fields(vocabulary: Vocabulary, pre_tokenizer: str | None) -> dict[str, GGUFValue]:
    """`pre_tokenizer` overrides the name that the tokenizer's structure would give."""
    writer = GGUFWriter(None, "")  # With no architecture, it starts with no field.
    if vocabulary.kind == "byte_bpe":
        _add_byte_level(writer, vocabulary, pre_tokenizer)
    else:
        _add_pieces(writer, vocabulary)
    _add_array(writer, Keys.Tokenizer.TOKEN_TYPE, vocabulary.types, GGUFValueType.INT32)
    _add_special_ids(writer, vocabulary)
    _add_templates(writer, vocabulary.chat_templates)
    if vocabulary.definition is not None:
        _warn_of_added_tokens(vocabulary, vocabulary.definition)
    return writer.kv_data[0]


def _add_array(writer: GGUFWriter, key: str, values: Any, kind: GGUFValueType) -> None:
    """Unlike `add_array`, this keeps an empty array: llama.cpp needs merges even if none."""
    writer.add_key_value(key, values, GGUFValueType.ARRAY, kind)


def _differs(how: str) -> None:
    warn(f"llama.cpp may give other token ids than the source's tokenizer: {how}.")


def _unknown(stage: str, found: list[Stage], remedy: str = "") -> WrongTarget:
    described = json.dumps(found, ensure_ascii=False)
    return WrongTarget(
        f"llama.cpp has nothing that does what this tokenizer's {stage} does, and would give "
        f"other token ids: {described:.400}.{remedy}"
    )


def _add_byte_level(writer: GGUFWriter, vocabulary: Vocabulary, name: str | None) -> None:
    definition = vocabulary.definition or {}
    normalizers = steps(definition, "normalizer")
    if name is None:
        remedy = " To accept that, set gguf_pre_tokenizer to llama.cpp's nearest, such as gpt-2."
        if any(step["type"] != "NFC" for step in normalizers):
            raise _unknown("normalizer", normalizers, remedy)
        splitting = recognise(definition)
        if splitting is None:
            raise _unknown("pre-tokenizer", steps(definition, "pre_tokenizer"), remedy)
        name = splitting.name
        if splitting.ignores_merges != definition["model"]["ignore_merges"]:
            _differs(f"its {name} pre-tokenizer has the opposite setting of ignore_merges")
        if splitting.inexact_at:
            _differs(f"its {name} pre-tokenizer splits otherwise at {splitting.inexact_at}")
        if normalizers:
            _differs("it does not compose accents (NFC), so give it text that is composed")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(name)
    _add_array(writer, Keys.Tokenizer.LIST, vocabulary.tokens, GGUFValueType.STRING)
    merges = list(map(" ".join, vocabulary.merges))
    _add_array(writer, Keys.Tokenizer.MERGES, merges, GGUFValueType.STRING)


def _add_pieces(writer: GGUFWriter, vocabulary: Vocabulary) -> None:
    table, squeezes = _piece_normalization(vocabulary)
    has_bytes = vocabulary.types.count(TokenType.BYTE) == 256
    if vocabulary.kind == "unigram":
        writer.add_tokenizer_model("t5")
        writer.add_remove_extra_whitespaces(squeezes)
        if table:
            _add_array(writer, Keys.Tokenizer.PRECOMPILED_CHARSMAP, table, GGUFValueType.UINT8)
        if has_bytes:
            _differs("its Unigram has no byte fallback, and gives the unknown token instead")
    else:
        writer.add_tokenizer_model("llama")
        if table or squeezes:
            _differs("its SentencePiece BPE neither normalises text nor removes extra spaces")
        if not has_bytes:
            _differs("without the 256 byte tokens, it stops at a character that has no token")
    if vocabulary.chat_templates and vocabulary.add_space_prefix > vocabulary.space_after_special:
        _differs("it puts a space before the text that follows a special token")
    writer.add_tokenizer_pre("default")
    writer.add_add_space_prefix(vocabulary.add_space_prefix)
    # llama.cpp looks for added tokens in the text as it was typed.
    tokens = [
        token.replace(SPACE, " ") if kind == TokenType.USER_DEFINED else token
        for token, kind in zip(vocabulary.tokens, vocabulary.types, strict=True)
    ]
    _add_array(writer, Keys.Tokenizer.LIST, tokens, GGUFValueType.STRING)
    _add_array(writer, Keys.Tokenizer.SCORES, vocabulary.scores, GGUFValueType.FLOAT32)


def _piece_normalization(vocabulary: Vocabulary) -> tuple[bytes, bool]:
    """SentencePiece's table of character replacements, and whether runs of spaces become one."""
    if vocabulary.sentencepiece is not None:
        model = parse_model(vocabulary.sentencepiece)
        if model.trainer_spec.treat_whitespace_as_suffix:
            raise _unknown("model", [{"treat_whitespace_as_suffix": True}])
        spec = model.normalizer_spec
        return spec.precompiled_charsmap, spec.remove_extra_whitespaces
    definition = vocabulary.definition or {}
    found = [*steps(definition, "normalizer"), *steps(definition, "pre_tokenizer")]
    table, squeezes, marks_spaces = b"", False, False
    for step in found:
        if step["type"] == "Precompiled":
            table = base64.b64decode(step["precompiled_charsmap"] or "")
        elif step["type"] in ("WhitespaceSplit", "Strip") or step.get("pattern") == _SPACE_RUN:
            squeezes = True
        elif step in _SPACE_STEPS or step.get("replacement") == SPACE:
            marks_spaces |= step["type"] != "Prepend"
            if step.get("split") and any(SPACE in token[1:] for token in vocabulary.tokens):
                _differs("it does not split text at spaces before it merges")
        else:
            raise _unknown("normalizer or pre-tokenizer", [step])
    if not marks_spaces:
        raise _unknown("spelling of spaces", found)
    return table, squeezes


def _add_special_ids(writer: GGUFWriter, vocabulary: Vocabulary) -> None:
    special = dict(vocabulary.special)
    if "eos" in special:
        special.setdefault("bos", special["eos"])  # Or llama.cpp would take a fixed id for it.
    else:
        warn("The tokenizer names no EOS token, so llama.cpp will stop at an id of its own choice.")
    for role, key in _ROLE_KEYS.items():
        if role in special:
            writer.add_uint32(key, special[role])
    writer.add_add_bos_token(vocabulary.add_bos)
    writer.add_add_eos_token(vocabulary.add_eos)
    stops = [
        number
        for number in vocabulary.stop_ids
        if number != special.get("eos") and vocabulary.tokens[number] not in _KNOWN_STOPS
    ]
    for key, number in zip((Keys.Tokenizer.EOT_ID, Keys.Tokenizer.EOM_ID), stops, strict=False):
        writer.add_uint32(key, number)
    if stops[2:]:
        names = ", ".join(repr(vocabulary.tokens[number]) for number in stops[2:])
        warn(f"GGUF has room for three stop tokens, so llama.cpp may not stop at {names}.")


def _add_templates(writer: GGUFWriter, templates: Mapping[str, str]) -> None:
    # Given a list, `add_chat_template` writes the names in the order of a set, which varies.
    writer.add_chat_template(templates.get("default", ""))
    others = {
        re.sub(r"[^A-Za-z0-9]", "_", name): text
        for name, text in sorted(templates.items())
        if name != "default"
    }
    for name, text in others.items():
        writer.add_string(Keys.Tokenizer.CHAT_TEMPLATE_N.format(name=name), text)
    writer.add_array(Keys.Tokenizer.CHAT_TEMPLATES, list(others))


def _warn_of_added_tokens(vocabulary: Vocabulary, definition: Mapping[str, Any]) -> None:
    before, after = framing(definition)
    if (len(before), len(after)) != (vocabulary.add_bos, vocabulary.add_eos):
        names = ", ".join(repr(vocabulary.tokens[number]) for number in (*before, *after))
        _differs(f"it can frame a text only with BOS and EOS, and the source uses {names}")
    for token in definition["added_tokens"]:
        if token["lstrip"] or token["rstrip"] or token["single_word"]:
            _differs(f"it ignores lstrip, rstrip and single_word, as on {token['content']!r}")
            break
