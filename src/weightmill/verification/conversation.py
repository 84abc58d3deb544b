"""The conversation that verification renders with the source's template and with the output's."""

from collections.abc import Mapping

from weightmill.sources.tokenizers.chat import Conversation, Unrenderable, render

TURNS = (
    ("system", "You keep the books of a mill."),
    ("user", "How many sacks came in today?"),
    ("assistant", "Twelve: 7 of wheat and 5 of rye."),
    ("user", "Merci ! Write that as Python:\n\n    sacks = ..."),
)


def rendered(template: str, tokens: Mapping[str, str]) -> str:
    """`tokens` are the special tokens by role, such as bos."""
    messages = [{"role": role, "content": text} for role, text in TURNS]
    in_parts = [{"role": role, "content": [{"type": "text", "text": text}]} for role, text in TURNS]
    # Some templates take no system turn, and a multimodal one may take content only in parts.
    forms = [Conversation(turns) for turns in (messages, messages[1:], in_parts, in_parts[1:])]
    results = render(template, {f"{role}_token": text for role, text in tokens.items()}, forms)
    fitting = (text for text in results if isinstance(text, str) and TURNS[1][1] in text)
    result = next(fitting, results[0])
    if isinstance(result, Unrenderable):
        raise result
    return result
