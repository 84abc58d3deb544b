"""What the source's small files say of its tokens, read here and not by the build's reader.

So a mistake of that reader, which would be in the output and in what we expect of it alike, shows.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any

from weightmill.sources.checkpoints.checkpoint import Checkpoint
from weightmill.sources.tokenizers.vocabulary import TokenType
from weightmill.text import decoded
from weightmill.verification.fields import ABSENT, departure


@dataclass(frozen=True)
class Declared:
    names: Mapping[str, str] = field(default_factory=dict)  # by role, such as eos
    ids: Mapping[str, Collection[int]] = field(default_factory=dict)  # by role, from the configs
    special: Collection[str] = ()
    templates: Mapping[str, str] = field(default_factory=dict)  # the usual one is "default"
    options: Mapping[str, Any] = field(default_factory=dict)  # tokenizer_config.json
    generation: Mapping[str, Any] = field(default_factory=dict)  # generation_config.json
    config: Mapping[str, Any] = field(default_factory=dict)  # with its text_config on top

    def ids_of(self, role: str, tokens: Sequence[str]) -> set[int]:
        """The token that the tokenizer names for the role, or else those that the configs do."""
        name = self.names.get(role)
        if name in tokens:
            return {tokens.index(name)}
        return {number for number in self.ids.get(role, ()) if 0 <= number < len(tokens)}

    def stops(self, tokens: Sequence[str], *, eot: bool = True) -> set[int]:
        listed = {number for number in self.ids.get("eos", ()) if 0 <= number < len(tokens)}
        return listed | self.ids_of("eos", tokens) | (self.ids_of("eot", tokens) if eot else set())


def declared_by(checkpoint: Checkpoint) -> Declared:
    options = checkpoint.document("tokenizer_config.json")
    generation = checkpoint.document("generation_config.json")
    # transformers reads the older file only if the newer one has no table of added tokens.
    older = checkpoint.document("special_tokens_map.json")
    named = {**older, **options} if "added_tokens_decoder" in options else {**options, **older}
    names = {
        key.removesuffix("_token"): text
        for key, token in named.items()
        if key.endswith("_token") and (text := _text(token))
    }
    nested = checkpoint.config.get("text_config")
    configs = (checkpoint.config, nested if isinstance(nested, Mapping) else {})
    ids: dict[str, set[int]] = {}
    for key, value in (item for each in (*configs, generation) for item in each.items()):
        if key.endswith("_token_id"):
            numbers = value if isinstance(value, list) else [value]
            role = key.removesuffix("_token_id")
            ids.setdefault(role, set()).update(n for n in numbers if type(n) is int)
    added = options.get("added_tokens_decoder") or {}
    special = {
        *names.values(),
        *(each["content"] for each in added.values() if each.get("special")),
    }
    stated = options.get("chat_template")
    stated = stated or checkpoint.document("chat_template.json").get("chat_template")
    templates = _templates(checkpoint, stated)
    return Declared(
        names, ids, special, templates, options, generation, {**configs[0], **configs[1]}
    )


def declared_faults(
    declared: Declared,
    tokens: Sequence[str],
    types: Sequence[int],
    roles: Mapping[str, int],
    template: str | None,
) -> Iterator[str]:
    """What a model that chats owes to its source. `roles` are those of its ids to hold."""
    for role, number in roles.items():
        allowed = declared.ids_of(role, tokens)
        if allowed and number not in allowed:
            yield f"the {role} token is {number}, and the source names {min(allowed)}"
    for number, (token, kind) in enumerate(zip(tokens, types, strict=False)):
        if kind == TokenType.NORMAL and token in declared.special:
            yield f"token {number}, {token!r:.60}, is typed as normal, and is special in the source"
    wanted = declared.templates.get("default", ABSENT)
    if (template or ABSENT) != wanted:
        yield departure("the chat template", wanted, template or ABSENT)


def _text(token: Any) -> str | None:
    text = token.get("content") if isinstance(token, Mapping) else token
    return text if isinstance(text, str) else None


def _templates(checkpoint: Checkpoint, stated: Any) -> dict[str, str]:
    templates = {
        PurePosixPath(name).stem if "/" in name else "default": decoded(path.read_bytes(), path)
        for name, path in checkpoint.companions.items()
        if name.endswith(".jinja")
    }
    if not templates and isinstance(stated, list):
        templates = {each["name"]: each["template"] for each in stated}
    elif not templates and stated:
        templates = stated if isinstance(stated, dict) else {"default": stated}
    return {name: text.replace("\r\n", "\n") for name, text in templates.items() if text}
