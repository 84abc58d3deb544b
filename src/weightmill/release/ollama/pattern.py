"""A chat template, reduced to what Ollama's templates can do.

A prompt is a text for each turn, and an ending. A tree of tests chooses each text by the turn's
place in the conversation.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import NamedTuple

SYSTEM, USER, ASSISTANT, END = "system", "user", "assistant", "end"
NUMBERS = ("index", "round", "left")
DAYS = {"today": 0, "yesterday": 1}  # Ollama has these two dates, and no clock
DATE_FORMS = ("%Y", "%y", "%m", "%d", "%-m", "%-d", "%B", "%b", "%Y%m%d")


class Inexpressible(Exception):
    """Its text says why Ollama cannot make the template's prompts."""


@dataclass(frozen=True)
class Chat:
    messages: tuple[tuple[str, str], ...]  # roles and contents
    now: datetime = datetime(2038, 7, 4, 5, 6, 7)
    thinks: bool = True  # false if the request turns thinking off


@dataclass(frozen=True)
class Content:
    name: str  # "system" or "content"
    left: str = ""  # the characters that are stripped from each side
    right: str = ""


@dataclass(frozen=True)
class Number:
    name: str  # of NUMBERS
    offset: int


@dataclass(frozen=True)
class Date:
    day: str  # of DAYS
    form: str  # of DATE_FORMS


Piece = str | Content | Number | Date
Text = tuple[Piece, ...]


@dataclass(frozen=True)
class Choice:
    test: str  # of TESTS
    yes: "Tree"
    no: "Tree"


Tree = Text | Choice


@dataclass(frozen=True)
class Pattern:
    turn: Tree
    ending: Tree
    # Whether an assistant's turn can come first. Ollama leaves one there when it shortens a chat.
    greets: bool


@dataclass(frozen=True)
class Place:
    """All that the Go template knows at a turn, or at the end."""

    system: str | None
    role: str
    previous: str  # role
    content: str
    index: int  # among the turns, which leave out an opening system message
    round: int  # the user's turns before this one
    left: int  # turns, with this one
    thinks: bool
    now: datetime


class Test(NamedTuple):
    go: str
    holds: Callable[[Place], bool]


# Of tests that serve equally, the first is taken.
TESTS = {
    "first": Test("eq $index 0", lambda place: place.index == 0),
    "has system": Test("$hasSystem", lambda place: place.system is not None),
    "answer": Test('eq $role "assistant"', lambda place: place.role == ASSISTANT),
    "after an answer": Test('eq $previous "assistant"', lambda place: place.previous == ASSISTANT),
    "later system": Test('eq $role "system"', lambda place: place.role == SYSTEM),
    "after a system": Test('eq $previous "system"', lambda place: place.previous == SYSTEM),
    "last": Test("eq $left 1", lambda place: place.left == 1),
    "last but one": Test("eq $left 2", lambda place: place.left == 2),
    "second": Test("eq $index 1", lambda place: place.index == 1),
    "third": Test("eq $index 2", lambda place: place.index == 2),
    "no question yet": Test("eq $round 0", lambda place: place.round == 0),
    "system has text": Test("$system", lambda place: bool(place.system)),
    "no thinking": Test("and $.IsThinkSet (not $.Think)", lambda place: not place.thinks),
}


def places(chat: Chat, greets: bool) -> Iterator[Place]:
    """Those of the turns, and then that of the end."""
    turns, system = chat.messages, None
    if turns[1:] and turns[0][0] == SYSTEM:
        turns, system = turns[1:], turns[0][1]
    if turns[1:] and turns[0][0] == ASSISTANT and not greets:
        turns = turns[1:]
    roles = [role for role, _ in turns]
    for index, (role, content) in enumerate((*turns, (END, ""))):
        yield Place(
            system=system,
            role=role,
            previous=roles[index - 1] if index else "",
            content=content,
            index=index,
            round=roles[:index].count(USER),
            left=len(turns) - index,
            thinks=chat.thinks,
            now=chat.now,
        )


def prompt(pattern: Pattern, chat: Chat) -> str:
    """What the pattern's Go template gives."""
    texts = []
    for place in places(chat, pattern.greets):
        tree = pattern.ending if place.role == END else pattern.turn
        while isinstance(tree, Choice):
            tree = tree.yes if TESTS[tree.test].holds(place) else tree.no
        texts += [value(piece, place) for piece in tree]
    return "".join(texts)


def value(piece: Piece, place: Place) -> str:
    match piece:
        case Content(name, left, right):
            return str(getattr(place, name) or "").lstrip(left).rstrip(right)
        case Number(name, offset):
            return str(getattr(place, name) + offset)
        case Date(day, form):
            return (place.now - timedelta(DAYS[day])).strftime(form)
    return piece


def leaves(tree: Tree) -> Iterator[Text]:
    if isinstance(tree, Choice):
        yield from leaves(tree.yes)
        yield from leaves(tree.no)
    else:
        yield tree
