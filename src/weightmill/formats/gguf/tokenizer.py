"""A vocabulary as GGUF fields: its tokens, their roles, its templates and how to sample."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from gguf import GGUFValue, GGUFValueType, GGUFWriter, Keys

from weightmill.errors import WeightmillError
from weightmill.formats.gguf.model import GgufModel
from weightmill.formats.gguf.token_models import add_tokens, differs
from weightmill.losses import refuse
from weightmill.settings import Settings
from weightmill.sources.tokenizers.declarations import added_token
from weightmill.sources.tokenizers.overrides import chosen_template, ending_id
from weightmill.sources.tokenizers.spelling import SPACE
from weightmill.sources.tokenizers.stages import framing
from weightmill.sources.tokenizers.stripping import felt_stripping
from weightmill.sources.tokenizers.vocabulary import TokenType, Vocabulary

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
    | {
        "</s>",
        "<eos>",
        "[EOT]",
        "[EOS]",
        "<end_of_utterance>",
        "<\uff5cend\u2581of\u2581sentence\uff5c>",
    }
)
_FURTHER_STOP_KEYS = (Keys.Tokenizer.EOT_ID, Keys.Tokenizer.EOM_ID)
# Ollama's own engine knows no token by name, and reads neither of those.
ALL_STOPS_KEY = "tokenizer.ggml.eos_token_ids"
# Code Llama's ends an infill. llama.cpp looks for it with an underscore, and so never finds it.
_CODE_LLAMA_EOT = f"{SPACE}<EOT>"
_BERT_MASK = 103
# In a model whose name says Phi-3, llama.cpp strips the spaces after each added token but these.
_PHI3_UNSTRIPPED = frozenset({"<unk>", "<s>", "<|endoftext|>"})


def tokenizer_fields(
    vocabulary: Vocabulary, pre_tokenizer: str | None, architecture: str = ""
) -> dict[str, GGUFValue]:
    """`pre_tokenizer` overrides the name that the tokenizer's structure would give."""
    writer = GGUFWriter(None, "")  # With no architecture, it starts with no field.
    add_tokens(writer, vocabulary, pre_tokenizer, architecture)
    _add_special_ids(writer, vocabulary)
    _add_templates(writer, vocabulary.chat_templates)
    _add_sampling(writer, vocabulary.sampling)
    _check_stripping(vocabulary)
    return writer.kv_data[0]


def model_with_chat(model: GgufModel, settings: Settings) -> GgufModel:
    """A GGUF source under the settings chat_template and eos_token."""
    key, writer, fields = Keys.Tokenizer, GGUFWriter(None, ""), dict(model.fields)
    if template := chosen_template(settings):
        fields = {k: field for k, field in fields.items() if not k.startswith(key.CHAT_TEMPLATE)}
        writer.add_chat_template(template)
    if settings.eos_token is not None:
        if not fields.keys() >= {key.LIST, key.TOKEN_TYPE}:
            raise WeightmillError("eos_token is set, and the source lists no tokens with types.")
        tokens = list(fields[key.LIST].value)
        eos = ending_id(settings.eos_token, tokens, fields[key.TOKEN_TYPE].value)
        stops = [fields.pop(k).value for k in (key.EOS_ID, *_FURTHER_STOP_KEYS) if k in fields]
        stops += list(fields.pop(ALL_STOPS_KEY).value) if ALL_STOPS_KEY in fields else []
        if key.ADD_EOS in fields and fields[key.ADD_EOS].value and stops[:1] != [eos]:
            differs("it would end every text with the new EOS")
        writer.add_eos_token_id(eos)
        _add_stops(writer, tokens, [int(n) for n in stops if n in range(len(tokens))], eos, None)
    fields |= writer.kv_data[0]
    tokenizer = {name: field for name, field in fields.items() if name.startswith("tokenizer.")}
    return replace(model, fields=fields, tokenizer=tokenizer)


def implied_name(vocabulary: Vocabulary) -> str | None:
    """The general.name that the file needs if llama.cpp is to tokenise as the source does."""
    added = {t["content"]: t for t in (vocabulary.definition or {}).get("added_tokens", ())}
    unfelt = ("</s>", vocabulary.named_tokens.get("pad_token"))
    is_phi3 = added.keys() > {"</s>", *_PHI3_UNSTRIPPED} and all(
        token["rstrip"] == (name not in _PHI3_UNSTRIPPED) or name in unfelt
        for name, token in added.items()
    )
    return "Phi-3" if is_phi3 and any(token["rstrip"] for token in added.values()) else None


def _add_special_ids(writer: GGUFWriter, vocabulary: Vocabulary) -> None:
    special, adds = _framed(vocabulary)
    if vocabulary.kind == "wordpiece":
        _fill_word_roles(special, adds["eos"], len(vocabulary.tokens))
    # llama.cpp takes fixed ids for these two, which may be any word's.
    if "eos" not in special:
        special |= _spare_eos(vocabulary)
    if "eos" in special:
        special.setdefault("bos", special["eos"])
    for role, key in _ROLE_KEYS.items():
        if role in special:
            writer.add_uint32(key, special[role])
    writer.add_add_bos_token(adds["bos"])
    writer.add_add_eos_token(adds["eos"])
    if "sep" in special:
        # Between the texts of a pair, it puts EOS if it adds that, and then SEP if it adds that.
        ending = (special["eos"],) if adds["eos"] else ()
        writer.add_add_sep_token(vocabulary.separator == (*ending, special["sep"]))
    tokens, eot = vocabulary.tokens, special.get("eot")
    if eot is None and _CODE_LLAMA_EOT in tokens:
        eot = tokens.index(_CODE_LLAMA_EOT)
    _add_stops(writer, tokens, vocabulary.stop_ids, special.get("eos"), eot)


def _spare_eos(vocabulary: Vocabulary) -> dict[str, int]:
    """For a source that never stops, a token that it is least likely to write."""
    for kind in (TokenType.UNUSED, TokenType.CONTROL, TokenType.UNKNOWN):
        if kind in vocabulary.types:
            return {"eos": vocabulary.types.index(kind)}
    refuse(
        "stop_tokens",
        "The source names no EOS and has no special token, so llama.cpp would stop at a word of "
        "its own choice. Set eos_token_id in config.json.",
    )
    return {}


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
        templates, names = vocabulary.chat_templates.values(), [vocabulary.tokens[n] for n in ids]
        # A template that asks for the token of this role would get the other one.
        if len(ids) == 1 and not any(f"{role}_token" in text for text in templates):
            special[role], adds[role] = ids[0], True
        elif not any("".join(names) in text for text in templates):  # which then writes them
            listed = ", ".join(map(repr, names))
            differs(f"it can frame a text only with BOS and EOS, and the source uses {listed}")
    return special, adds


def _add_stops(
    writer: GGUFWriter,
    tokens: Sequence[str],
    stop_ids: Sequence[int],
    eos: int | None,
    eot: int | None,
) -> None:
    unknown = (number for number in stop_ids if tokens[number] not in _KNOWN_STOPS)
    stops = [n for n in dict.fromkeys((eot, *unknown)) if n is not None and n != eos]
    for key, number in zip(_FURTHER_STOP_KEYS, stops, strict=False):
        writer.add_uint32(key, number)
    if lost := [repr(tokens[n]) for n in stops[2:]]:
        refuse(
            "stop_tokens",
            f"GGUF has room for three stop tokens, so llama.cpp would run past {', '.join(lost)}.",
        )
    if len(every := sorted({n for n in (eos, eot, *stop_ids) if n is not None})) > 1:
        writer.add_key_value(ALL_STOPS_KEY, every, GGUFValueType.ARRAY, GGUFValueType.INT32)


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


def _check_stripping(vocabulary: Vocabulary) -> None:
    added = list(map(added_token, (vocabulary.definition or {}).get("added_tokens", ())))
    if implied_name(vocabulary) is not None:
        added = [replace(token, rstrip=False) for token in added]
    template = vocabulary.chat_templates.get("default")
    if name := felt_stripping(added, template, vocabulary.named_tokens):
        differs(f"it ignores lstrip, rstrip and single_word, as on {name!r}")
