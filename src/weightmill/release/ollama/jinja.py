"""The source's chat template, asked for the prompts that Ollama should make."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from weightmill.release.ollama.pattern import ASSISTANT, SYSTEM, USER, Chat, Inexpressible
from weightmill.sources.tokenizers.chat import Conversation, Unrenderable, render

# The names by which templates are told whether to think.
THINKING = ("enable_thinking", "thinking")
_QUESTION, _RULE = "How many sacks came in?", "You keep the books of a mill."


@dataclass(frozen=True)
class Template:
    source: str
    tokens: Mapping[str, str]  # as the template names them, such as bos_token
    added: str  # the BOS token, if the runtime puts it before every prompt
    in_parts: bool = False  # whether it reads a content only as a list of parts
    # Where it refuses a conversation for its system message, or for the lack of one.
    folds_system: bool = False
    needs_system: bool = False

    def prompts(self, chats: Sequence[Chat], **variables: Any) -> list[str | None]:
        """Without a BOS that the runtime adds. None where the template refuses the chat."""
        results = self.rendered([self.conversation(chat, **variables) for chat in chats])
        return [None if isinstance(each, Unrenderable) else each for each in results]

    def rendered(self, conversations: Sequence[Conversation]) -> list[str | Unrenderable]:
        try:
            results = render(self.source, self.tokens, conversations)
        except Unrenderable as error:
            raise Inexpressible(f"the chat template fails: {error}") from None
        return [r.removeprefix(self.added) if isinstance(r, str) else r for r in results]

    def conversation(self, chat: Chat, **variables: Any) -> Conversation:
        turns = list(chat.messages)
        if self.folds_system and turns[1:] and turns[0][0] == SYSTEM:
            turns[:2] = [(turns[1][0], f"{turns[0][1]}\n\n{turns[1][1]}")]
        if self.needs_system and turns[0][0] != SYSTEM:
            turns.insert(0, (SYSTEM, ""))
        messages = [
            {"role": role, "content": [{"type": "text", "text": text}] if self.in_parts else text}
            for role, text in turns
        ]
        if not chat.thinks:
            variables = dict.fromkeys(THINKING, False) | variables
        return Conversation(messages, turns[-1][0] != ASSISTANT, variables, chat.now.isoformat())


def as_it_is_asked(plain: Template) -> Template:
    """The template, with the form in which it takes plain chat."""
    alone, ruled = Chat(((USER, _QUESTION),)), Chat(((SYSTEM, _RULE), (USER, _QUESTION)))
    forms = (plain, replace(plain, in_parts=True))
    results = plain.rendered([form.conversation(c) for form in forms for c in (alone, ruled)])
    for form, pair in zip(forms, (results[:2], results[2:]), strict=True):
        takes_alone, takes_ruled = (isinstance(r, str) and _QUESTION in r for r in pair)
        if takes_alone or takes_ruled:
            return replace(form, folds_system=not takes_ruled, needs_system=not takes_alone)
    if isinstance(results[0], Unrenderable):
        raise Inexpressible(f"the chat template refuses a plain question ({results[0]})")
    raise Inexpressible("the chat template does not write the user's text as it is")
