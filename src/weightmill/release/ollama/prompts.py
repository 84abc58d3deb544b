"""How Ollama is to make a model's prompts, and what of its chat template is then lost."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile

from weightmill.formats.cards import markdown
from weightmill.release.ollama.builtin import RENDERERS, builtin_prompt
from weightmill.release.ollama.chats import CHATS
from weightmill.release.ollama.derive import derive
from weightmill.release.ollama.jinja import THINKING, Template
from weightmill.release.ollama.pattern import (
    ASSISTANT,
    SYSTEM,
    USER,
    Chat,
    Inexpressible,
    Pattern,
    prompt,
)

THINKING_TAGS = (
    ("<think>", "</think>"),
    ("[THINK]", "[/THINK]"),
    ("<seed:think>", "</seed:think>"),
)
MOST_WORDS_TRIED, MOST_WORDS_NAMED = 100, 3
_STRING = re.compile(r"""(["'])([^\s"'\\{}]{2,40})\1""")
_RULE, _QUESTION, _ANSWER = "Be brief.", "Is it milled?", "It is milled."
_ROUND = ((USER, _QUESTION), (ASSISTANT, _ANSWER))
_TOOL = {
    "type": "function",
    "function": {
        "name": "count_sacks",
        "description": "Counts the sacks.",
        "parameters": {
            "type": "object",
            "properties": {"grain": {"type": "string", "description": "A grain."}},
            "required": [],
        },
    },
}


@dataclass(frozen=True)
class Prompts:
    maker: Pattern | str  # or the name of one of Ollama's renderers
    thinking: tuple[str, str] | None  # the tags around it
    after_answer: tuple[str, ...]  # the text that closes a last answer, and that between rounds
    takes_system: bool
    notes: tuple[str, ...]  # sentences of Markdown


def prompts_of(template: Template, architecture: str) -> Prompts:
    """Raises `Inexpressible` unless Ollama would make the template's prompts for plain chat."""
    expected = template.prompts(CHATS)
    maker = _renderer(architecture, expected) if architecture in RENDERERS else derive(template)
    if isinstance(maker, Pattern):
        for chat, wanted in zip(CHATS, expected, strict=True):
            _hold(prompt(maker, chat), wanted)
    ruled = Chat(((SYSTEM, _RULE), *_ROUND, (USER, "And the rye?")))
    whole, closed = (text or "" for text in template.prompts([ruled, Chat(_ROUND)]))
    between = whole.partition(_ANSWER)[2].partition("And the rye?")[0]
    tags = (pair for pair in THINKING_TAGS if pair[1] in template.source)
    thinking = next(tags, None) if isinstance(maker, Pattern) else None
    return Prompts(
        maker=maker,
        thinking=thinking,
        after_answer=(closed.partition(_ANSWER)[2], between),
        takes_system=_RULE in whole,
        notes=tuple(_notes(template, maker, ruled, whole, thinking is not None)),
    )


def _renderer(architecture: str, expected: Sequence[str | None]) -> str:
    for name, ending in RENDERERS[architecture].items():
        if [builtin_prompt(ending, chat) for chat in CHATS] == expected:
            return name
    raise Inexpressible(
        f"for the architecture {architecture}, Ollama ignores any template and writes a prompt of "
        "its own, which is not known to be that of this chat template"
    )


def _hold(made: str, wanted: str | None) -> None:
    if wanted is None:
        raise Inexpressible("the chat template refuses some plain conversations")
    if made != wanted:
        raise Inexpressible(
            f"the chat template does what Ollama's templates cannot: {difference(made, wanted)}"
        )


def difference(made: str, wanted: str) -> str:
    alike = takewhile(lambda pair: pair[0] == pair[1], zip(made, wanted, strict=False))
    start = sum(1 for _ in alike)
    return f"Ollama writes {made[start:][:32]!r} where the template writes {wanted[start:][:32]!r}"


def _notes(
    template: Template, maker: Pattern | str, chat: Chat, plain: str, parts_thinking: bool
) -> Iterator[str]:
    asked = template.conversation(chat)
    variables = ({"tools": [_TOOL]}, dict.fromkeys(THINKING, True), {"reasoning_effort": "low"})
    with_tools, thinking, effort = template.rendered(
        [replace(asked, variables=v) for v in variables]
    )
    if isinstance(maker, str):
        yield "Ollama's own tools and thinking are off. To have them, delete the `PARSER` line."
        return
    if "count_sacks" in str(with_tools) or "tool_calls" in template.source:
        yield "The model's template takes tools, which the `Modelfile` cannot express."
    if any(isinstance(text, str) and text != plain for text in (thinking, effort)):
        yield "The `Modelfile` cannot turn thinking on or choose its effort, as the template can."
    elif not parts_thinking and re.search("reasoning_content|thinking", template.source):
        yield "The `Modelfile` does not tell Ollama how to part thinking from the answer."
    if template.folds_system:
        yield "The model has no system turn, so a system message opens the first question."
    if words := _special_words(template, maker):
        named = ", ".join(map(markdown.text, words[:MOST_WORDS_NAMED]))
        yield f"The `Modelfile` passes on words that the template acts on in a message: {named}."


def _special_words(template: Template, pattern: Pattern) -> list[str]:
    """The template's own strings that change its prompt when a message holds them."""
    words = list(dict.fromkeys(found[2] for found in _STRING.finditer(template.source)))
    roles = (SYSTEM, USER, ASSISTANT, USER)
    chats = {
        word: Chat(tuple((role, f"One {word} two") for role in roles))
        for word in words[:MOST_WORDS_TRIED]
    }
    expected = template.prompts(list(chats.values()))
    pairs = zip(chats.items(), expected, strict=True)
    return [word for (word, chat), wanted in pairs if wanted not in (None, prompt(pattern, chat))]
