"""What the small files beside a tokenizer declare: special tokens, added tokens and templates."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from weightmill.errors import WeightmillError, warn
from weightmill.models.reading.conventions import implied_tokenizer
from weightmill.sources.checkpoints.checkpoint import Checkpoint
from weightmill.sources.checkpoints.files import reading
from weightmill.text import decoded

LARGEST_FILE = 128 << 20
# In the order in which transformers appends those that a vocabulary lacks. eot ends a turn.
ROLES = ("bos", "eos", "unk", "sep", "pad", "cls", "mask", "eot")
_WRONG_SHAPE = (AttributeError, LookupError, OverflowError, RecursionError, TypeError, ValueError)
_END = "<|endoftext|>"
_LLAMA = {"bos": "<s>", "eos": "</s>", "unk": "<unk>"}
_ROBERTA = {**_LLAMA, "sep": "</s>", "pad": "<pad>", "cls": "<s>", "mask": "<mask>"}
# What transformers' tokenizer classes assume for a role that no file fills.
CLASS_ROLES = {
    "BertTokenizer": {role: f"[{role.upper()}]" for role in ("unk", "sep", "pad", "cls", "mask")},
    "CodeLlamaTokenizer": {**_LLAMA, "eot": "\u2581<EOT>"},
    "GemmaTokenizer": {role: f"<{role}>" for role in ("bos", "eos", "unk", "pad", "mask")},
    "GPT2Tokenizer": {"bos": _END, "eos": _END, "unk": _END},
    "GPTNeoXTokenizer": {"bos": _END, "eos": _END, "unk": _END, "pad": "<|padding|>"},
    "LlamaTokenizer": _LLAMA,
    "Qwen2Tokenizer": {"eos": _END, "unk": _END, "pad": _END},
    "Qwen3_5Tokenizer": {"eos": _END, "unk": _END, "pad": _END},
    "RobertaTokenizer": _ROBERTA,
    "T5Tokenizer": {"eos": "</s>", "unk": "<unk>", "pad": "<pad>"},
    "XLMRobertaTokenizer": _ROBERTA,
}
SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


@dataclass(frozen=True)
class Added:
    """A token that is matched in the text before anything else, as `tokenizers` describes it."""

    content: str
    special: bool
    normalized: bool
    lstrip: bool = False
    rstrip: bool = False
    single_word: bool = False


@dataclass(frozen=True)
class Declarations:
    options: Mapping[str, Any]  # tokenizer_config.json
    tokenizer_class: str
    added: Mapping[int, Added]
    roles: Mapping[str, str]  # role -> token, as the files say
    assumed_roles: Mapping[str, str]  # the class's defaults, which hold if the token exists
    named: Mapping[str, str]  # every token that has a name, such as image_token
    special_names: tuple[str, ...]  # every token that is declared special
    role_ids: Mapping[str, int]  # from config.json and generation_config.json
    stop_ids: tuple[int, ...]
    chat_templates: Mapping[str, str]
    sampling: Mapping[str, float]


@contextmanager
def well_formed(what: object) -> Iterator[None]:
    """Turn the failure to walk a file of the wrong shape into a refusal that names it."""
    try:
        yield
    except _WRONG_SHAPE as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise WeightmillError(
            f"{what} is malformed: {cause}. Save the tokenizer again, or copy its files from the "
            "base model."
        ) from None


def read_limited(path: Path) -> bytes:
    with reading(path) as (file, size):
        if size > LARGEST_FILE:
            raise WeightmillError(
                f"{path} is over {LARGEST_FILE >> 20} MiB, the limit for a tokenizer's file."
            )
        return file.read()


def read_text(path: Path) -> str:
    return decoded(read_limited(path), path).replace("\r\n", "\n")


def added_token(entry: Mapping[str, Any]) -> Added:
    special = bool(entry.get("special"))
    return Added(
        as_text(entry["content"]),
        special,
        bool(entry.get("normalized", not special)),
        *(bool(entry.get(flag)) for flag in ("lstrip", "rstrip", "single_word")),
    )


def read_declarations(checkpoint: Checkpoint) -> Declarations:
    options = checkpoint.document("tokenizer_config.json")
    named = {**options, **checkpoint.document("special_tokens_map.json")}
    if "added_tokens_decoder" in options:  # The newer spelling, which then has the last word.
        named.update(options)
    with well_formed(f"tokenizer_config.json or special_tokens_map.json in {checkpoint.label}"):
        roles = {
            role: _name(named[f"{role}_token"]) for role in ROLES if named.get(f"{role}_token")
        }
        special_names = (*roles.values(), *_further_special(named))
        with_names = _named_tokens(named)
        family_class = implied_tokenizer(checkpoint.config)
        tokenizer_class = (options.get("tokenizer_class") or family_class).removesuffix("Fast")
        added = {
            int(number): added_token(entry)
            for number, entry in (options.get("added_tokens_decoder") or {}).items()
        }
        templates = _templates(options.get("chat_template"))
    with well_formed(f"added_tokens.json in {checkpoint.label}"):
        for content, number in checkpoint.document("added_tokens.json").items():
            special = content in special_names
            added.setdefault(int(number), Added(as_text(content), special, not special))
    for name in ("chat_template.json", "processor_config.json"):
        with well_formed(f"{name} in {checkpoint.label}"):
            templates = templates or _templates(checkpoint.document(name).get("chat_template"))
    generation = checkpoint.document("generation_config.json")
    configs = [checkpoint.config, generation]
    if isinstance(text := checkpoint.config.get("text_config"), dict):
        stated = {key for config in configs for key in config if config[key] is not None}
        configs.append({key: value for key, value in text.items() if key not in stated})
    assumed = CLASS_ROLES.get(tokenizer_class, {})
    return Declarations(
        options=options,
        tokenizer_class=tokenizer_class,
        added=added,
        roles=roles,
        assumed_roles={role: assumed[role] for role in assumed if f"{role}_token" not in named},
        named=with_names,
        special_names=special_names,
        role_ids={
            role: ids[0]
            for config in reversed(configs)
            for role in ROLES
            if (ids := listed_ids(config.get(f"{role}_token_id")))
        },
        stop_ids=tuple(
            number for config in configs for number in listed_ids(config.get("eos_token_id"))
        ),
        chat_templates=dict(sorted((_template_files(checkpoint) or templates).items())),
        sampling=_sampling(generation),
    )


def _sampling(generation: Mapping[str, Any]) -> dict[str, float]:
    found = {}
    for name in SAMPLING:
        value: Any = generation.get(name)
        most = 1 if name.endswith("_p") else 2**31 - 1
        if type(value) in (int, float) and 0 <= value <= most:
            found[name] = (int if name == "top_k" else float)(value)
        elif value is not None:
            warn(
                f"{name} in generation_config.json is {value!r:.40}, not a number from 0 to "
                f"{most}, and is left out."
            )
    return found


def as_text(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{value!r:.60} stands where text belongs")
    value.encode()  # JSON can spell half of a surrogate pair, which no output can hold.
    return value


def _name(token: Any) -> str:
    return as_text(token["content"] if isinstance(token, dict) else token)


def _named_tokens(options: Mapping[str, Any]) -> dict[str, str]:
    named = {key: token for key, token in options.items() if key.endswith("_token")}
    for key in ("model_specific_special_tokens", "extra_special_tokens"):
        if isinstance(options.get(key), dict):
            named.update(options[key])
    return {key: _name(token) for key, token in named.items() if isinstance(token, str | dict)}


def _further_special(named: Mapping[str, Any]) -> Iterator[str]:
    for key in ("additional_special_tokens", "extra_special_tokens"):
        tokens = named.get(key) or []
        yield from map(_name, tokens.values() if isinstance(tokens, dict) else tokens)


def listed_ids(value: object) -> list[int]:
    return [item for item in (value if isinstance(value, list) else [value]) if type(item) is int]


def _templates(value: Any) -> dict[str, str]:
    if isinstance(value, list):
        value = {entry["name"]: entry["template"] for entry in value}
    elif not isinstance(value, dict):
        value = {"default": value} if value else {}
    # Jinja reads both line endings alike, and a .jinja file may have been saved with either.
    return {as_text(name): as_text(text).replace("\r\n", "\n") for name, text in value.items()}


def _template_files(checkpoint: Checkpoint) -> dict[str, str]:
    templates = {}
    for name, path in checkpoint.companions.items():
        if name == "chat_template.jinja":
            templates["default"] = read_text(path)
        elif name.startswith("additional_chat_templates/") and name.endswith(".jinja"):
            templates[PurePosixPath(name).stem] = read_text(path)
    return templates
