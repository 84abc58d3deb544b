"""The conversations on which Ollama must make the source's prompt."""

from weightmill.release.ollama.pattern import ASSISTANT, SYSTEM, USER, Chat

_RULES = ("You keep the books of a mill.", ' \n\tBe "brief" & exact.\r\n\r\nNo jokes.\u3000\n ')
_TEXTS = (
    "How many sacks came in today?",
    "Twelve: 7 of wheat and 5 of rye.",
    "\n\n  Merci ! Write that as <b>Python</b>, s'il vous pla\xeet:\r\n\r\n\tsacks  = ...\n\n",
    '\xa0\n```python\nsacks = {"wheat": 7, "rye": 5}  # \\n {{ .Prompt }} %s\n\n\n```\n\u3000 ',
    "\u8c22\u8c22 \U0001f33e WHAT ELSE?",
    "the river turns the wheel. " * 90,
    "?",
    "42",
)


def _chat(system: str | None, turns: int, start: int = 0) -> Chat:
    opening = () if system is None else ((SYSTEM, system),)
    texts = (_TEXTS[(start + number) % len(_TEXTS)] for number in range(turns))
    return Chat((*opening, *((ASSISTANT if n % 2 else USER, t) for n, t in enumerate(texts))))


# The first is the simplest. The last two are longer than any from which a pattern is derived.
CHATS = (
    *(_chat(system, turns) for system in (None, _RULES[0]) for turns in (1, 3, 5)),
    *(_chat(system, turns, start=2) for system in (None, _RULES[1]) for turns in (1, 3)),
    _chat(None, 13, start=1),
    _chat(_RULES[1], 25),
)
