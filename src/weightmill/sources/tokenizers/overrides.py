"""What comes before a source's word on its tokens: an adapter's files, and then the settings.

For a checkpoint, the small files are rewritten in a temporary folder. So whatever reads or copies
them, in any format and in verification, finds one account.
"""

import io
import json
import shutil
from collections.abc import Mapping, Sequence
from contextlib import redirect_stderr, suppress
from dataclasses import replace
from functools import cache
from hashlib import sha256
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from weightmill.errors import WeightmillError
from weightmill.losses import LOSSES, accepting
from weightmill.settings import Settings
from weightmill.sources.checkpoints.checkpoint import Checkpoint
from weightmill.sources.checkpoints.files import reading
from weightmill.sources.checkpoints.names import CONFIG, is_vocabulary
from weightmill.sources.tokenizers import patterns
from weightmill.sources.tokenizers.chat import QUESTION, Unrenderable, example_prompt
from weightmill.sources.tokenizers.declarations import (
    ROLES,
    listed_ids,
    read_declarations,
    read_limited,
)
from weightmill.sources.tokenizers.load import read_vocabulary
from weightmill.sources.tokenizers.ranks import tekken_pattern
from weightmill.sources.tokenizers.vocabulary import TokenType, Vocabulary
from weightmill.text import read_text

LARGEST_TEMPLATE = 1 << 20
_OPTIONS, _OLDER_OPTIONS = "tokenizer_config.json", "special_tokens_map.json"
_GENERATION, _PROCESSOR = "generation_config.json", "processor_config.json"
_TEKKEN_TOKENS = (b'"[INST]"', b'"[/INST]"', b'"<SPECIAL_999>"')


def template_input(name: str) -> Checkpoint:
    """The file of the setting chat_template, in the form in which inputs are watched."""
    path = Path(name)
    return Checkpoint(name, path.parent, {}, {}, {}, {"text": path}, (path,))


def chosen_template(settings: Settings) -> str | None:
    if settings.chat_template is None:
        return None
    path = Path(settings.chat_template)
    with reading(path):
        template = read_text(path, LARGEST_TEMPLATE, "a chat template").replace("\r\n", "\n")
    try:
        prompt = example_prompt(template, {f"{role}_token": f"<{role}>" for role in ROLES})
    except Unrenderable as error:
        raise WeightmillError(f"chat_template={path} cannot be rendered: {error}") from None
    if QUESTION not in prompt:
        raise WeightmillError(
            f"chat_template={path} leaves the user's words out of the prompt. It must be a Jinja "
            "template that writes `messages`, as chat_template.jinja is."
        )
    return template


def ending_id(name: str, tokens: Sequence[str], types: Sequence[int]) -> int:
    """The id of the setting eos_token."""
    if name in tokens and types[tokens.index(name)] not in (TokenType.NORMAL, TokenType.UNUSED):
        return tokens.index(name)
    from difflib import get_close_matches

    marks = (TokenType.CONTROL, TokenType.USER_DEFINED)
    special = [token for token, kind in zip(tokens, types, strict=True) if kind in marks]
    near = get_close_matches(name[:200], special, 1)
    raise WeightmillError(
        f"eos_token={name!r:.80} is no special or added token of the source's tokenizer. "
        + (f"Did you mean {near[0]!r}?" if near else "Name the one that ends a turn.")
    )


def vocabulary_with_chat(vocabulary: Vocabulary, settings: Settings) -> Vocabulary:
    """For a source that is its own tokenizer."""
    if template := chosen_template(settings):
        vocabulary = replace(vocabulary, chat_templates={"default": template})
    if settings.eos_token is None:
        return vocabulary
    eos = ending_id(settings.eos_token, vocabulary.tokens, vocabulary.types)
    return replace(
        vocabulary,
        special={**vocabulary.special, "eos": eos},
        stop_ids=tuple(sorted({eos, *vocabulary.stop_ids})),
        add_eos=vocabulary.add_eos and vocabulary.special["eos"] == eos,
    )


def with_chat(
    source: Checkpoint, base: Checkpoint, adapter: Checkpoint | None, settings: Settings
) -> Checkpoint:
    """`source` is the `base`, with the tokenizer files of any adapter in place of its own."""
    if adapter is not None:
        source = _with_adapters_word(source, base, adapter)
    source = _with_tekkens_pattern(source)
    if template := chosen_template(settings):
        source = _with_templates(source, {"default": template})
    if settings.eos_token is not None:
        source = _with_eos(source, settings.eos_token)
    return source


def _with_adapters_word(source: Checkpoint, base: Checkpoint, adapter: Checkpoint) -> Checkpoint:
    if generation := adapter.companions.get(_GENERATION):
        source = replace(source, companions={**source.companions, _GENERATION: generation})
    own = read_declarations(adapter)
    if not any(map(is_vocabulary, adapter.companions)):
        # Its files then only amend the base's, which must not outrank them.
        if _OPTIONS in adapter.companions:
            source = _with_json(source, _OPTIONS, {**base.document(_OPTIONS), **own.options})
        source = _with_roles(source, own.roles)
        if own.chat_templates:
            source = _with_templates(source, own.chat_templates)
    if "eos" in own.roles and own.roles["eos"] != read_declarations(base).roles.get("eos"):
        with suppress(WeightmillError):  # A format that reads the tokenizer reports its faults.
            vocabulary = _quietly_read(source)
            source = _stopping_at(source, vocabulary.special["eos"], vocabulary)
    return source


def _with_tekkens_pattern(source: Checkpoint) -> Checkpoint:
    """Some tokenizer.json files that were made of a tekken.json got Llama 3's pattern by mistake.

    A fine-tune inherits it without the tekken.json, and is known by that file's reserved tokens.
    """
    path, tekken = map(source.companions.get, ("tokenizer.json", "tekken.json"))
    data, mistaken = b"", json.dumps(patterns.LLAMA3).encode()
    with suppress(WeightmillError):  # A format that reads the tokenizer reports its faults.
        data = read_limited(path) if path else b""
    if mistaken not in data or not (tekken or all(token in data for token in _TEKKEN_TOKENS)):
        return source
    true = tekken_pattern(tekken) if tekken else patterns.TEKKEN
    mended = _with_file(source, "tokenizer.json", data.replace(mistaken, json.dumps(true).encode()))
    # transformers loads a tokenizer from a folder.
    folder = mended.companions["tokenizer.json"].parent
    for name in source.companions.keys() & {CONFIG, _OPTIONS, _OLDER_OPTIONS}:
        shutil.copyfile(source.companions[name], folder / name)
    return mended


def _with_templates(source: Checkpoint, templates: Mapping[str, str]) -> Checkpoint:
    kept = {
        name: path
        for name, path in source.companions.items()
        if not name.startswith(("chat_template.", "additional_chat_templates/"))
    }
    source = replace(source, companions=kept)
    for name in (_OPTIONS, _PROCESSOR):
        document = source.document(name)
        document.pop("chat_template", None)
        source = _with_json(source, name, document)
    for name, text in templates.items():
        if not name.replace("-", "_").isidentifier():
            raise WeightmillError(f"A chat template's name, {name!r:.60}, cannot name its file.")
        stem = "chat_template" if name == "default" else f"additional_chat_templates/{name}"
        source = _with_file(source, f"{stem}.jinja", text.encode())
    return source


def _with_eos(source: Checkpoint, name: str) -> Checkpoint:
    vocabulary = _quietly_read(source)
    eos = ending_id(name, vocabulary.tokens, vocabulary.types)
    return _stopping_at(_with_roles(source, {"eos": name}), eos, vocabulary)


def _with_roles(source: Checkpoint, roles: Mapping[str, str]) -> Checkpoint:
    for file in {_OPTIONS} | (source.companions.keys() & {_OLDER_OPTIONS}):
        named = {f"{role}_token": name for role, name in roles.items()}
        source = _with_json(source, file, source.document(file) | named)
    return source


def _stopping_at(source: Checkpoint, eos: int, vocabulary: Vocabulary) -> Checkpoint:
    """transformers' generate() stops only at the ids of generation_config.json."""
    generation = source.document(_GENERATION)
    if _GENERATION not in source.companions:  # It then takes the place of config.json's ids.
        keys = ("bos_token_id", "pad_token_id", "decoder_start_token_id")
        generation = {key: source.config[key] for key in keys if source.config.get(key) is not None}
    stated = listed_ids(generation.get("eos_token_id"))
    if eos in stated:
        return source
    stops = list(dict.fromkeys([eos, *stated, *vocabulary.stop_ids]))
    return _with_json(source, _GENERATION, generation | {"eos_token_id": stops})


def _quietly_read(source: Checkpoint) -> Vocabulary:
    """Only to look a token up. Warnings and losses are those of the format that is built."""
    with redirect_stderr(io.StringIO()), accepting(LOSSES):
        return read_vocabulary(source, None)


def _with_json(source: Checkpoint, name: str, document: Mapping[str, Any]) -> Checkpoint:
    if document == source.document(name):
        return source
    return _with_file(source, name, json.dumps(document, indent=2).encode() + b"\n")


def _with_file(source: Checkpoint, name: str, data: bytes) -> Checkpoint:
    path = Path(_folder().name, sha256(data).hexdigest(), name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return replace(source, companions=dict(sorted({**source.companions, name: path}.items())))


@cache
def _folder() -> TemporaryDirectory[str]:
    """It is removed when the process ends."""
    return TemporaryDirectory(prefix="weightmill-", ignore_cleanup_errors=True)
