"""Holds the tokenizer's fields of a GGUF file to the source, as llama.cpp takes them."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from gguf import Keys

from weightmill.errors import WeightmillError
from weightmill.formats.gguf.tokenizer import ALL_STOPS_KEY
from weightmill.sources.tokenizers.spelling import spell
from weightmill.sources.tokenizers.vocabulary import TokenType
from weightmill.verification.checks import Finding
from weightmill.verification.declared import Declared, declared_faults
from weightmill.verification.fields import ABSENT, departure, is_list, same
from weightmill.verification.gguf.configuration import is_known, unknown_fields
from weightmill.verification.tokens import Chat, check_vocabulary

Fields = Mapping[str, Any]
Key = Keys.Tokenizer

# llama.cpp reads none of these. It finds the named templates by their own keys.
HARMLESS = re.compile(r"tokenizer\.(chat_templates|huggingface\.json|ggml\.cls_token_id)")
ROLES = {
    **{Key.BOS_ID: "bos", Key.EOS_ID: "eos", Key.UNK_ID: "unk"},
    **{Key.PAD_ID: "pad", Key.SEP_ID: "sep", Key.MASK_ID: "mask"},
}
STOP_KEYS = (Key.EOS_ID, Key.EOT_ID, Key.EOM_ID)
# llama.cpp stops at tokens of these names without being told.
STOP_NAMES = """
    <|eot_id|> <|im_end|> <|end|> <|return|> <|call|> <|flush|> <|calls|> <end_of_turn> </s> <eos>
    <|endoftext|> <|eom_id|> <EOT> _<EOT> [EOT] [EOS] <|end_of_text|> <end_of_utterance> <turn|>
    <|tool_response> <\uff5cend\u2581of\u2581sentence\uff5c>
"""
# Each line's pre-tokenizers split a text alike. Those of the first add BOS unless told not to.
SPLIT_ALIKE = (
    "llama3 llama-v3 llama-bpe falcon3 falcon-h1 pixtral midm-2.0 lfm2 jina-v5-nano",
    "gpt-2 mpt phi-2 olmo jais exaone4 trillion granite-docling modern-bert roberta-bpe gigachat",
    "starcoder refact command-r smollm codeshell exaone minerva-7b",
    "qwen2 deepseek-r1-qwen kormo f2llmv2 stablelm2 megrez hunyuan grok-2 solar-open",
    "deepseek-v3 hunyuan-dense joyai-llm",
    "dbrx smaug-bpe glm4 chatglm-bpe",
    "gpt-4o llama4 kanana2 minimax-m2",
    "bloom poro-chat gpt3-finnish",
)
# llama.cpp's converter hides an added token of such a name, though the source does not.
LOOKS_SPECIAL = re.compile(r"<[|\uff5c].*[|\uff5c]>|<unused.*>|<pad>|<mask>|<2mass>|\[@BOS@\]")
# llama.cpp finds the tokens for infilling by their names, and some converters name their ids too.
_INFILLING_KEY = re.compile(r"tokenizer\.ggml\.(fim_\w+|prefix|suffix|middle)_token_id")
_INFILLING_TOKEN = re.compile(r"<.*(fim|pre|suf|mid|repo|file_sep).*>", re.IGNORECASE)
_BY_MERGES = ("gpt2", "gemma4")
_BY_SCORES = ("llama", "t5")
_MATCHED = (TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNKNOWN)
_OWN_CHECKS = (Key.LIST, Key.TOKEN_TYPE, Key.SCORES, Key.EOT_ID, Key.EOM_ID, ALL_STOPS_KEY)


def check_tokenizer(expected: Fields, found: Fields, declared: Declared, *, chats: bool) -> Finding:
    """A model that `chats` is also held to the source's files, apart from our reading of them."""
    tokens, types = table(found)
    true_tokens, true_types = table(expected)
    # A row that has no token may have any name.
    unused = {n for n, kind in enumerate(true_types[: len(tokens)]) if kind == TokenType.UNUSED}
    named = [tokens[n] if n in unused else token for n, token in enumerate(true_tokens)]
    byte_level = expected.get(Key.MODEL) == "gpt2"
    finding = check_vocabulary(
        spell(named, true_types, byte_level=byte_level), spell(tokens, types, byte_level=byte_level)
    )
    faults = list(finding.faults)
    faults += _type_faults(true_tokens, true_types, types)
    faults += _score_faults(expected, found, true_types)
    faults += _stop_faults(expected, found, declared, true_tokens)
    unknown = []
    for key in {**expected, **found}:
        if not key.startswith("tokenizer.") or key in _OWN_CHECKS or HARMLESS.fullmatch(key):
            continue
        if key in expected or is_known(key) or key.startswith(Key.CHAT_TEMPLATE):
            faults += _field_faults(key, expected, found, declared, true_tokens)
        else:
            unknown.append(key)
    if chats:
        # BOS and EOS may be those that frame a text, which the prompts' ids then show.
        roles = {
            role: found[key]
            for key, role in ROLES.items()
            if type(found.get(key)) is int and not found.get(f"tokenizer.ggml.add_{role}_token")
        }
        template = _as_taken(found, Key.CHAT_TEMPLATE) or None
        faults += declared_faults(declared, tokens, types, roles, template)
    return Finding(faults, finding.figures, unknown_fields(unknown))


def table(fields: Fields) -> tuple[list[str], list[int]]:
    """The tokens and their types."""
    tokens = fields.get(Key.LIST, [])
    types = fields.get(Key.TOKEN_TYPE, [TokenType.NORMAL] * (len(tokens) if is_list(tokens) else 0))
    if not isinstance(tokens, list | tuple) or not is_list(types) or len(types) != len(tokens):
        raise WeightmillError("it does not have a list of tokens, and a type for each")
    return list(tokens), np.asarray(types).tolist()


def chat_in(fields: Fields) -> Chat:
    tokens, template = table(fields)[0], fields.get(Key.CHAT_TEMPLATE)
    ids = {role: fields.get(key) for key, role in ROLES.items() if role in ("bos", "eos")}
    named = {role: tokens[n] for role, n in ids.items() if type(n) is int and 0 <= n < len(tokens)}
    return Chat(template if isinstance(template, str) else None, named)


def spaced_after(fields: Fields) -> list[str]:
    """llama.cpp puts the space prefix on each stretch of text between special tokens."""
    if _as_taken(fields, Key.ADD_PREFIX) is not True:
        return []
    return [token for token, kind in zip(*table(fields), strict=True) if token and kind in _MATCHED]


def closing(fields: Fields) -> list[int]:
    """The EOS that llama.cpp adds to a text, and llama-tokenize only if it adds a BOS."""
    only_eos = _as_taken(fields, Key.ADD_EOS) is True and _as_taken(fields, Key.ADD_BOS) is False
    return [fields[Key.EOS_ID]] if only_eos and Key.EOS_ID in fields else []


def _as_taken(fields: Fields, key: str) -> Any:
    """None for a field that the file's kind of tokenizer does not read."""
    model, splitting = str(fields.get(Key.MODEL)), str(fields.get(Key.PRE))
    value = fields.get(key, ABSENT)
    if key in (Key.PRE, Key.MERGES) and model not in _BY_MERGES:
        return None
    if key == Key.PRE:
        alike = (line for line in SPLIT_ALIKE if splitting in line.split())
        return None if model == "gemma4" else next(alike, splitting).split(" ")[0]
    if key == Key.ADD_BOS and model == "gemma4":
        return True
    if key == Key.ADD_PREFIX and model not in _BY_SCORES:
        return None
    if key.startswith(Key.CHAT_TEMPLATE) and isinstance(value, str):
        return value.replace("\r\n", "\n")
    if value is not ABSENT or key.startswith(Key.CHAT_TEMPLATE):
        return value if value is not ABSENT else ""
    adds_bos = splitting in (*SPLIT_ALIKE[0].split(), "tekken", "chameleon")
    defaults = {
        Key.ADD_BOS: model in ("llama", "bert") or (model == "gpt2" and adds_bos),
        Key.ADD_EOS: model == "t5",
        Key.ADD_SEP: model == "bert" or splitting == "roberta-bpe",
        Key.ADD_PREFIX: model == "llama",
        Key.REMOVE_EXTRA_WS: False,
    }
    return defaults.get(key, ABSENT)


def _field_faults(
    key: str, expected: Fields, found: Fields, declared: Declared, tokens: Sequence[str]
) -> Iterator[str]:
    true, given = _as_taken(expected, key), _as_taken(found, key)
    if same(true, given):
        return
    if true is ABSENT and _INFILLING_KEY.fullmatch(key) and type(given) is int:
        if any(map(_INFILLING_TOKEN.search, tokens[given : given + 1])):
            return
    elif role := ROLES.get(key):
        # We fill a role that the source leaves empty from its tokenizer's class. Others need not.
        stated = declared.ids_of(role, tokens)
        used = role == "eos" or _as_taken(found, f"tokenizer.ggml.add_{role}_token") is True
        if given is ABSENT and declared.config and not stated and not used:
            return
        if any(same(each, given) for each in stated):
            return
    yield departure(key, expected.get(key, true), found.get(key, ABSENT))


def _type_faults(tokens: Sequence[str], expected: list[int], found: list[int]) -> Iterator[str]:
    def alike(token: str, true: int, given: int) -> bool:
        # Both kinds are matched in a text, and left out of the text that is generated.
        if {true, given} == {TokenType.CONTROL, TokenType.UNKNOWN}:
            return True
        hidden = (true, given) == (TokenType.USER_DEFINED, TokenType.CONTROL)
        return hidden and LOOKS_SPECIAL.fullmatch(token) is not None

    rows = enumerate(zip(tokens, expected, found, strict=False))
    if wrong := [number for number, row in rows if row[1] != row[2] and not alike(*row)]:
        names = {int(kind): kind.name.lower() for kind in TokenType}
        first = wrong[0]
        yield (
            f"{len(wrong)} tokens have another type than in the source, and the first is token "
            f"{first}, {tokens[first]!r:.60}: {names.get(found[first], found[first])} for "
            f"{names.get(expected[first], expected[first])}"
        )


def _score_faults(expected: Fields, found: Fields, types: list[int]) -> Iterator[str]:
    """Only the scores of normal tokens are read, and a BPE reads only their order."""
    model = expected.get(Key.MODEL)
    if model not in _BY_SCORES:
        return
    true, given = (np.asarray(f.get(Key.SCORES, np.zeros(len(types)))) for f in (expected, found))
    if given.shape != true.shape or given.dtype.kind != "f":
        yield f"{Key.SCORES} does not give each token a score"
        return
    read = np.equal(types, TokenType.NORMAL)
    true, given = (np.where(read, scores, 0).astype(np.float32) for scores in (true, given))
    ranks = [np.unique(scores[read], return_inverse=True)[1] for scores in (true, given)]
    if not same(true, given) and not (model == "llama" and np.array_equal(ranks[0], ranks[1])):
        yield departure(Key.SCORES, true, given)


def _stop_faults(
    expected: Fields, found: Fields, declared: Declared, tokens: Sequence[str]
) -> Iterator[str]:
    """Generation must end at the source's stop tokens, and no field may add another."""

    def listed(fields: Fields) -> set[int]:
        return {fields[key] for key in STOP_KEYS if type(fields.get(key)) is int}

    names = set(STOP_NAMES.split())
    by_name = {number for number, token in enumerate(tokens) if token in names}
    allowed = listed(expected) | declared.stops(tokens)
    for key in STOP_KEYS[1:]:
        if key in found and not any(same(each, found[key]) for each in allowed):
            yield f"{key} is {found[key]}, at which the source does not stop"
    if ALL_STOPS_KEY in found:  # which Ollama reads, and llama.cpp's converter does not write
        every = set(np.ravel(found[ALL_STOPS_KEY]).tolist())
        if not declared.stops(tokens) <= every <= allowed | by_name:
            yield departure(ALL_STOPS_KEY, sorted(allowed), sorted(every))
    # GGUF has room for three.
    wanted = allowed if len(allowed - by_name) < len(STOP_KEYS) else listed(expected)
    for number in sorted(wanted - by_name - listed(found)):
        if number < len(tokens):
            yield f"llama.cpp would not stop at token {number}, {tokens[number]!r:.60}"
