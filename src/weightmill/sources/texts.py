"""Calibration and evaluation text: plain, or JSONL with `messages` or `text` on each line."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from weightmill.errors import WeightmillError
from weightmill.sources.checkpoints.files import is_unicode, reading
from weightmill.sources.tokenizers.chat import Conversation, Unrenderable, render
from weightmill.text import decoded

MOST_BYTES = 64 << 20
# The renderer's limits are for each call.
_CONVERSATIONS_AT_ONCE = 256
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_TOKEN_KEYS = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}


@dataclass(frozen=True)
class Chat:
    """What a model's conversations are rendered with."""

    template: str | None
    tokens: Mapping[str, str]  # as a template names them, such as bos_token
    adds_bos: bool


@dataclass(frozen=True)
class Record:
    place: str  # for messages
    content: str | Conversation


def chat_in(fields: Mapping[str, Any]) -> Chat:
    """From the plain values of a GGUF file's fields."""
    spellings = fields.get("tokenizer.ggml.tokens", ())
    ids = {name: fields.get(f"tokenizer.ggml.{key}_token_id") for name, key in _TOKEN_KEYS.items()}
    tokens = {
        f"{name}_token": spellings[number]
        for name, number in ids.items()
        if number is not None and number < len(spellings)
    }
    named = {name: t if isinstance(t, str) else t.decode() for name, t in tokens.items()}
    adds_bos = bool(fields.get("tokenizer.ggml.add_bos_token"))
    return Chat(fields.get("tokenizer.chat_template"), named, adds_bos)


def model_text(path: Path, role: str, chat: Chat) -> str:
    """The text to tokenise, with special tokens parsed and with BOS added if the model takes it.

    `role` is the setting that names the file.
    """
    found = records(path, role)
    prompts = _rendered([record for record in found if not isinstance(record.content, str)], chat)
    text = "".join(r.content if isinstance(r.content, str) else next(prompts) for r in found)
    return text.removeprefix(chat.tokens.get("bos_token", "")) if chat.adds_bos else text


def records(path: Path, role: str) -> list[Record]:
    """Refuses all that is wrong with the file, whatever the model. Plain text is one record."""
    label = f"The {role} text {path}"
    with reading(path) as (file, size):
        if size > MOST_BYTES:
            raise WeightmillError(
                f"{label} is over the limit of {MOST_BYTES >> 20} MiB. A few hundred kilobytes "
                "are usual."
            )
        content = file.read()
    if b"\0" in content:  # UTF-16 without a mark would pass for UTF-8.
        raise WeightmillError(f"{label} is not UTF-8 text. Save it as UTF-8.")
    text = decoded(content, label).replace("\r\n", "\n")
    if not text.strip():
        raise WeightmillError(f"{label} is empty.")
    if not _is_json(path, text):
        return [Record(label, text)]
    return [_record(place, value) for place, value in _values(label, text)]


def _is_json(path: Path, text: str) -> bool:
    """By its name, or by a first line that is a record."""
    if path.suffix.lower() in _JSON_SUFFIXES:
        return True
    try:
        first = json.loads(text.lstrip().partition("\n")[0])
    except (ValueError, RecursionError):
        return False
    return isinstance(first, dict) and not first.keys().isdisjoint(("messages", "text"))


def _values(label: str, text: str) -> Iterator[tuple[str, Any]]:
    """One on each line, or all in one array."""
    if text.lstrip().startswith("["):
        array = _parsed(label, text)
        if not array:
            raise WeightmillError(f"{label} is empty.")
        yield from ((f"{label}, item {number}", item) for number, item in enumerate(array, 1))
        return
    # Not splitlines: a JSON string may hold U+2028 as it is.
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            place = f"{label}, line {number}"
            yield place, _parsed(place, line)


def _parsed(place: str, text: str) -> Any:
    try:
        value = json.loads(text)
        if is_unicode(json.dumps(value, ensure_ascii=False)):
            return value
    except (ValueError, RecursionError) as error:
        raise WeightmillError(f"{place}, is not JSON: {error}.") from None
    raise WeightmillError(f"{place}, holds half of a surrogate pair, which is no character.")


def _record(place: str, value: Any) -> Record:
    if not isinstance(value, dict):
        raise WeightmillError(f'{place}, is not an object with "messages" or "text".')
    messages, text = value.get("messages"), value.get("text")
    if messages is None and isinstance(text, str):
        return Record(place, text + "\n\n")
    if messages is None:
        raise WeightmillError(
            f'{place}, has neither "messages" nor a string as "text". Its keys are '
            f"{', '.join(value) or 'none':.200}."
        )
    if not (isinstance(messages, list) and messages and all(map(_is_message, messages))):
        raise WeightmillError(f'{place}: "messages" must be a list of objects, each with a "role".')
    variables = {key: value[key] for key in ("tools", "documents") if value.get(key)}
    is_open = messages[-1]["role"] != "assistant"
    return Record(place, Conversation(messages, is_open, variables))


def _is_message(message: Any) -> bool:
    return isinstance(message, dict) and isinstance(message.get("role"), str)


def _rendered(run: list[Record], chat: Chat) -> Iterator[str]:
    if chat.template is None:
        raise WeightmillError(
            f"{run[0].place}, is a conversation, and the model has no chat template. Name one "
            'with chat_template=FILE, or give the records as "text".'
        )
    for start in range(0, len(run), _CONVERSATIONS_AT_ONCE):
        batch = run[start : start + _CONVERSATIONS_AT_ONCE]
        conversations = [r.content for r in batch if isinstance(r.content, Conversation)]
        try:
            prompts = render(chat.template, chat.tokens, conversations)
        except Unrenderable as error:
            raise WeightmillError(
                f"{batch[0].place}, or a record soon after it: The chat template fails: {error}."
            ) from None
        for record, prompt in zip(batch, prompts, strict=True):
            if isinstance(prompt, Unrenderable):
                raise WeightmillError(f"{record.place}: The chat template refuses it: {prompt}")
            yield prompt
