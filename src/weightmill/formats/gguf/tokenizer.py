"""A vocabulary as GGUF fields: its tokens, their roles, its templates and how to sample."""

import re
from collections.abc import Mapping

from gguf import GGUFValue, GGUFWriter, Keys

from weightmill.errors import warn
from weightmill.formats.gguf.token_models import add_tokens, differs
from weightmill.sources.tokenizers.spelling import SPACE
from weightmill.sources.tokenizers.stages import framing
from weightmill.sources.tokenizers.vocabulary import Vocabulary

_ROLE_KEYS = {
    "bos": Keys.Tokenizer.BOS_ID,
    "eos": Keys.Tokenizer.EOS_ID,
    "unk": Keys.Tokenizer.UNK_ID,
    "pad": Keys.Tokenizer.PAD_ID,
    "sep": Keys.Tokenizer.SEP_ID,
    "mask": Keys.Tokenizer.MASK_ID,
}
_SAMPLING_KEYS = {
    "top_p": Keys.General.SAMPLING_TOP_P,
    "min_p": Keys.General.SAMPLING_MIN_P,
    "temperature": Keys.General.SAMPLING_TEMP,
    "repetition_penalty": Keys.General.SAMPLING_PENALTY_REPEAT,
}
# llama.cpp stops at tokens of these names without being told.
_KNOWN_STOPS = frozenset(
    {"<end_of_turn>", *(f"<|{name}|>" for name in ("end", "endoftext", "end_of_text", "im_end"))}
    | {"<|eot_id|>", "<|eom_id|>", "<|return|>", "<|call|>", "<turn|>", "<|tool_response>"}
)
# Code Llama's ends an infill. llama.cpp looks for it with an underscore, and so never finds it.
_CODE_LLAMA_EOT = f"{SPACE}<EOT>"
_BERT_MASK = 103
# In a model whose name says Phi-3, llama.cpp strips the spaces after each added token but these.
_PHI3_UNSTRIPPED = frozenset({"<unk>", "<s>", "<|endoftext|>"})


def tokenizer_fields(vocabulary: Vocabulary, pre_tokenizer: str | None) -> dict[str, GGUFValue]:
    """`pre_tokenizer` overrides the name that the tokenizer's structure would give."""
    writer = GGUFWriter(None, "")  # With no architecture, it starts with no field.
    add_tokens(writer, vocabulary, pre_tokenizer)
    _add_special_ids(writer, vocabulary)
    _add_templates(writer, vocabulary.chat_templates)
    _add_sampling(writer, vocabulary.sampling)
    _warn_of_added_tokens(vocabulary)
    return writer.kv_data[0]


def implied_name(vocabulary: Vocabulary) -> str | None:
    """The general.name that the file needs if llama.cpp is to tokenise as the source does."""
    added = {t["content"]: t for t in (vocabulary.definition or {}).get("added_tokens", ())}
    is_phi3 = added.keys() > {"</s>", *_PHI3_UNSTRIPPED} and all(
        token["rstrip"] == (name not in _PHI3_UNSTRIPPED) or name == "</s>"
        for name, token in added.items()
    )
    return "Phi-3" if is_phi3 else None


def _add_special_ids(writer: GGUFWriter, vocabulary: Vocabulary) -> None:
    special, adds = _framed(vocabulary)
    if vocabulary.kind == "wordpiece":
        _fill_word_roles(special, adds["eos"], len(vocabulary.tokens))
    if "eos" in special:
        special.setdefault("bos", special["eos"])  # Or llama.cpp would take a fixed id for it.
    else:
        warn("The tokenizer names no EOS token, so llama.cpp will stop at an id of its own choice.")
    for role, key in _ROLE_KEYS.items():
        if role in special:
            writer.add_uint32(key, special[role])
    writer.add_add_bos_token(adds["bos"])
    writer.add_add_eos_token(adds["eos"])
    if "sep" in special:
        # Between the texts of a pair, it puts EOS if it adds that, and then SEP if it adds that.
        ending = (special["eos"],) if adds["eos"] else ()
        writer.add_add_sep_token(vocabulary.separator == (*ending, special["sep"]))
    _add_stops(writer, vocabulary, special.get("eos"))


def _fill_word_roles(special: dict[str, int], adds_eos: bool, rows: int) -> None:
    """With WordPiece, llama.cpp ends a text with SEP, and takes BERT's ids for roles left open."""
    special.setdefault("bos", special.get("cls", special["unk"]))
    special["sep"] = special["eos"] if adds_eos else special.get("sep", special["unk"])
    special.setdefault("eos", special["sep"])
    if rows <= _BERT_MASK:
        special.setdefault("mask", special["unk"])


def _framed(vocabulary: Vocabulary) -> tuple[dict[str, int], dict[str, bool]]:
    """llama.cpp frames a text with BOS and EOS alone, so the source's framing takes those roles."""
    special, adds = dict(vocabulary.special), {"bos": vocabulary.add_bos, "eos": vocabulary.add_eos}
    for role, ids in zip(("bos", "eos"), framing(vocabulary.definition or {}), strict=True):
        if adds[role] or not ids:
            continue
        # A template that asks for the token of this role would get the other one.
        is_taken = any(f"{role}_token" in text for text in vocabulary.chat_templates.values())
        if len(ids) == 1 and not is_taken:
            special[role], adds[role] = ids[0], True
        else:
            names = ", ".join(repr(vocabulary.tokens[number]) for number in ids)
            differs(f"it can frame a text only with BOS and EOS, and the source uses {names}")
    return special, adds


def _add_stops(writer: GGUFWriter, vocabulary: Vocabulary, eos: int | None) -> None:
    tokens, eot = vocabulary.tokens, vocabulary.special.get("eot")
    if eot is None and _CODE_LLAMA_EOT in tokens:
        eot = tokens.index(_CODE_LLAMA_EOT)
    unknown = (number for number in vocabulary.stop_ids if tokens[number] not in _KNOWN_STOPS)
    stops = [n for n in dict.fromkeys((eot, *unknown)) if n is not None and n != eos]
    for key, number in zip((Keys.Tokenizer.EOT_ID, Keys.Tokenizer.EOM_ID), stops, strict=False):
        writer.add_uint32(key, number)
    if stops[2:]:
        names = ", ".join(repr(tokens[number]) for number in stops[2:])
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


def _add_sampling(writer: GGUFWriter, sampling: Mapping[str, float]) -> None:
    if "top_k" in sampling:
        writer.add_int32(Keys.General.SAMPLING_TOP_K, int(sampling["top_k"]))
    for name, key in _SAMPLING_KEYS.items():
        if name in sampling:
            writer.add_float32(key, sampling[name])


def _warn_of_added_tokens(vocabulary: Vocabulary) -> None:
    strips_right = implied_name(vocabulary) is not None
    for token in (vocabulary.definition or {}).get("added_tokens", ()):
        if token["lstrip"] or token["rstrip"] > strips_right or token["single_word"]:
            differs(f"it ignores lstrip, rstrip and single_word, as on {token['content']!r}")
            break
