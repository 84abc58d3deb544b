"""Finding a template's pattern: it renders markers, and the texts between them are compared."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from itertools import groupby, product
from typing import NamedTuple

from weightmill.release.ollama.jinja import Template
from weightmill.release.ollama.pattern import (
    ASSISTANT,
    DATE_FORMS,
    DAYS,
    END,
    NUMBERS,
    SYSTEM,
    TESTS,
    USER,
    Chat,
    Choice,
    Content,
    Date,
    Inexpressible,
    Number,
    Pattern,
    Piece,
    Place,
    Text,
    Tree,
    places,
    prompt,
    value,
)

# All that Python's strip() removes.
SPACES = "".join(filter(str.isspace, map(chr, range(0x3001))))
_PAD = "\u2003"  # a space that no template writes, so that one sees whether it was stripped
_MARKER = re.compile(f"({_PAD}?)zQ([0-9]+)Xk({_PAD}?)")
_WORDS = re.compile(r"[0-9]+|[A-Za-z]+|[^0-9A-Za-z]+")
# They differ in every field, and the second differs from its yesterday in each part of the date.
_DATES = (datetime(2031, 11, 25, 9, 10, 11), datetime(2045, 1, 1, 22, 33, 44))

# A shape has a letter for each message, by its role. E is an empty system message, and a shape
# that starts with ! turns thinking off.
_ROLES = {"S": SYSTEM, "E": SYSTEM, "U": USER, "A": ASSISTANT}
_PLAIN = [start + "U" + "AU" * rounds for start in ("", "S") for rounds in range(5)]
_GREETINGS = [start + "AU" * rounds for start in ("", "S") for rounds in (1, 2, 3)]
_EMPTY = ["EU", "EUAU", "EUAUAU"]
# A pattern follows the template in each of these where it can.
_OTHERS = (
    _GREETINGS,
    [start + "UA" * rounds for start in ("", "S") for rounds in (1, 2, 3)],
    [start + rest for start in ("", "S") for rest in ("UASU", "UASUAU", "UAUASUAUAU", "UAUSU")],
    _EMPTY,
    [f"!{shape}" for shape in _PLAIN],
)


class Sample(NamedTuple):
    """The text that the template gave at one place."""

    place: Place
    text: Text


def derive(template: Template) -> Pattern:
    """The pattern of the markers' prompts. It remains to hold it to those of real texts."""
    shapes = [shape for group in (_PLAIN, *_OTHERS) for shape in group]
    chats = [chat for shape in shapes for chat in _probes(shape)]
    prompts = dict(zip(chats, template.prompts(chats), strict=True))
    samples = [sample for shape in _PLAIN for sample in _samples(shape, prompts)]
    pattern = _fitted(samples, greets=False)
    for group in _OTHERS:
        taken = [shape for shape in group if prompts[_probes(shape)[0]] is not None]
        with suppress(Inexpressible):
            greets = pattern.greets or (group is _GREETINGS and bool(taken))
            more = [sample for shape in taken for sample in _samples(shape, prompts)]
            firsts = (_probes(shape)[0] for shape in taken)
            kept = replace(pattern, greets=greets)
            is_known = all(prompt(kept, chat) == prompts[chat] for chat in firsts)
            pattern = kept if is_known else _fitted(samples + more, greets)
            # An empty message shows no marker, so its samples would only add a needless test.
            samples += [] if is_known and group is _EMPTY else more
    return pattern


def _probes(shape: str) -> tuple[Chat, Chat, Chat]:
    """The markers on two dates, and then between line ends: one before, and two after."""

    def chat(now: datetime, before: str = "", after: str = "") -> Chat:
        messages = tuple(
            (_ROLES[letter], "" if letter == "E" else f"{before}{_PAD}zQ{number}Xk{_PAD}{after}")
            for number, letter in enumerate(shape.lstrip("!"))
        )
        return Chat(messages, now, thinks=not shape.startswith("!"))

    return chat(_DATES[0]), chat(_DATES[1]), chat(_DATES[0], "\n", "\n\n")


def _samples(shape: str, prompts: dict[Chat, str | None]) -> list[Sample]:
    first, second, between_lines = _probes(shape)
    texts = [prompts[chat] for chat in (first, second, between_lines)]
    if texts[0] is None or texts[1] is None or texts[2] is None:
        raise Inexpressible("the chat template refuses a conversation of several turns")
    stripped = list(_stripped(texts[0], texts[2]))
    return [*_cut(first, texts[0], stripped), *_cut(second, texts[1], stripped)]


def _stripped(plain: str, between_lines: str) -> Iterator[tuple[str, str]]:
    """The characters that the template takes from the left and the right of each marker."""
    parts, longer = _MARKER.split(plain), _MARKER.split(between_lines)
    if parts[2::4] != longer[2::4]:
        raise Inexpressible("the chat template changes the text of a message")
    kept = [len(long) - len(short) for short, long in zip(parts[::4], longer[::4], strict=True)]
    for number, (left, right) in enumerate(zip(parts[1::4], parts[3::4], strict=True)):
        yield (
            ("" if kept[number] in (1, 3) else "\n") if left else SPACES,
            ("" if kept[number + 1] in (2, 3) else "\n") if right else SPACES,
        )


def _cut(chat: Chat, text: str, stripped: Sequence[tuple[str, str]]) -> Iterator[Sample]:
    """A turn's text runs from the content before it to the end of its own."""
    *turns, end = places(chat, greets=True)
    opening = len(chat.messages) - len(turns)
    texts: dict[int, Text] = {}
    pieces: list[Piece] = []
    parts = _MARKER.split(text)
    if len(parts[2::4]) != len(stripped):
        raise Inexpressible("the messages that the chat template writes depend on the date")
    for before, number, sides in zip(parts[::4], parts[2::4], stripped, strict=False):
        index = int(number) - opening
        pieces += [before, Content("system" if index < 0 else "content", *sides)]
        if index >= 0:
            if index <= max(texts, default=-1):
                raise Inexpressible("the chat template repeats the turns, or changes their order")
            texts[index], pieces = tuple(pieces), []
    yield from (Sample(place, texts.get(place.index, ())) for place in turns)
    # Ollama continues an answer that comes last, so nothing closes it.
    yield Sample(end, () if end.previous == ASSISTANT else (*pieces, parts[-1]))


def _fitted(samples: Sequence[Sample], greets: bool) -> Pattern:
    turns = [sample for sample in samples if sample.place.role != END]
    endings = [s for s in samples if s.place.role == END and s.place.previous != ASSISTANT]
    return Pattern(_tree(turns), Choice("after an answer", (), _tree(endings)), greets)


def _tree(samples: Sequence[Sample]) -> Tree:
    """Each test is the one that leaves the fewest different texts on its two sides."""
    if (text := _common(samples)) is not None:
        return text
    splits = {}
    for name, test in TESTS.items():
        yes = [sample for sample in samples if test.holds(sample.place)]
        if 0 < len(yes) < len(samples):
            splits[name] = (yes, [sample for sample in samples if not test.holds(sample.place)])
    if not splits:
        raise Inexpressible(
            "the chat template writes something that Ollama does not know, such as the time, the "
            "day of the week or the length of the conversation"
        )
    best = min(splits, key=lambda name: sum(map(_variety, splits[name])))
    return Choice(best, *map(_tree, splits[best]))


def _variety(samples: Sequence[Sample]) -> int:
    texts = {sample.text for sample in samples if sample.place.now == _DATES[0]}
    return len(
        {tuple(re.sub("[0-9]", "", p) if isinstance(p, str) else p for p in t) for t in texts}
    )


def _common(samples: Sequence[Sample]) -> Text | None:
    """One text for all the samples, in which numbers and dates stand for the words that vary."""
    rows = {text: _words(text) for text in {sample.text for sample in samples}}
    if len(set(map(len, rows.values()))) > 1:
        return None
    pieces = []
    for column, words in enumerate(zip(*rows.values(), strict=True)):
        piece: Piece | None = words[0]
        if len(set(words)) > 1:
            piece = _varying([(sample.place, rows[sample.text][column]) for sample in samples])
        if piece is None:
            return None
        pieces.append(piece)
    return tuple(_joined(pieces))


def _words(text: Text) -> list[Piece]:
    return [word for p in text for word in (_WORDS.findall(p) if isinstance(p, str) else [p])]


def _varying(seen: Sequence[tuple[Place, Piece]]) -> Piece | None:
    place, word = seen[0]
    candidates: list[Piece] = [Date(day, form) for day, form in product(DAYS, DATE_FORMS)]
    if isinstance(word, str) and re.fullmatch("[0-9]{1,3}", word):
        numbers = (Number(name, int(word) - getattr(place, name)) for name in NUMBERS)
        candidates += numbers
    fitting = (c for c in candidates if all(value(c, place) == word for place, word in seen))
    return next(fitting, None)


def _joined(pieces: Sequence[Piece]) -> Iterator[Piece]:
    for is_literal, run in groupby(pieces, lambda piece: isinstance(piece, str)):
        alike = list(run)
        yield from ["".join(map(str, alike))] if is_literal else alike
