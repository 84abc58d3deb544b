"""A pattern in Go's template language, with the few functions that Ollama gives it.

Every literal is a quoted string, so no text of the source can be taken for an action. The language
has no arithmetic and no trimming: sums are lengths of padded strings, and trimming is a recursion.
"""

from collections.abc import Iterator, Sequence
from datetime import date

from weightmill.release.ollama.pattern import (
    TESTS,
    Choice,
    Content,
    Date,
    Number,
    Pattern,
    Piece,
    Tree,
    leaves,
)

_ESCAPES = {"\n": r"\n", "\t": r"\t", "\r": r"\r", '"': r"\"", "\\": "\\\\"}
_DATES = {"today": "currentDate", "yesterday": "yesterdayDate"}
_SPANS = {"%Y": [(0, 4)], "%y": [(2, 4)], "%m": [(5, 7)], "%d": [(8, 10)]}
_SPANS["%Y%m%d"] = [(0, 4), (5, 7), (8, 10)]
# What a tree may read of its turn, and how the loop sets it.
_STATE = {
    "$role": "$role := $turn.Role",
    "$left": "$left := len (slice $turns $index)",
}

Sides = tuple[str, str]


def go_template(pattern: Pattern, system: str | None, thinking: tuple[str, str] | None) -> str:
    """`system` is the one for chats that have none. Ollama parts thinking from the answer by the
    texts around a mention of .Thinking.
    """
    pieces = [p for tree in (pattern.turn, pattern.ending) for text in leaves(tree) for p in text]
    trims = list(
        dict.fromkeys(_sides(p) for p in pieces if isinstance(p, Content) and any(_sides(p)))
    )
    turn, ending = (list(_actions(tree, trims)) for tree in (pattern.turn, pattern.ending))
    used = " ".join([*turn, *ending])
    counts = [
        'if eq $turn.Role "user"',
        '$round = len (printf "%*s." $round "")',
        "end",
    ]
    actions = [
        *(action for number, sides in enumerate(trims) for action in _trimmer(number, sides)),
        *_opening(system, pattern.greets),
        '$previous := ""',
        *(["$round := 0"] if "$round" in used else []),
        "range $index, $turn := $turns",
        *(action for name, action in _STATE.items() if name in used),
        *turn,
        "$previous = $turn.Role",
        *(counts if "$round" in used else []),
        "end",
        *(["$index := len $turns"] if "$index" in " ".join(ending) else []),
        *ending,
    ]
    lines = list(_indented(actions))
    if thinking:
        tags = f"{thinking[0]}{{{{ .Thinking }}}}{thinking[1]}"
        lines.append(
            f"{{{{- range .Messages }}}}{{{{ if false }}}}{tags}{{{{ end }}}}{{{{ end }}}}"
        )
    return "\n".join(lines)


def quoted(text: str) -> str:
    """Ollama's parser of Modelfiles drops what it cannot print."""

    def spelt(character: str) -> str:
        if character in _ESCAPES:
            return _ESCAPES[character]
        number = ord(character)
        if number > 0xFFFF:
            return f"\\U{number:08x}"
        return character if character.isprintable() else f"\\u{number:04x}"

    return f'"{"".join(map(spelt, text))}"'


def _opening(system: str | None, greets: bool) -> Iterator[str]:
    def if_first_is(role: str) -> str:
        return f'if and (gt (len $turns) 1) (eq (index $turns 0).Role "{role}")'

    yield "$turns := .Messages"
    yield f"$system := {quoted(system or '')}"
    yield f"$hasSystem := {'false' if system is None else 'true'}"
    yield if_first_is("system")
    yield from ("$system = (index $turns 0).Content", "$hasSystem = true")
    yield from ("$turns = slice $turns 1", "end")
    if not greets:
        yield from (if_first_is("assistant"), "$turns = slice $turns 1", "end")


def _actions(tree: Tree, trims: Sequence[Sides], opening: str = "if") -> Iterator[str]:
    if not isinstance(tree, Choice):
        yield from (action for piece in tree for action in _piece(piece, trims))
        return
    yield f"{opening} {TESTS[tree.test].go}"
    yield from _actions(tree.yes, trims)
    if isinstance(tree.no, Choice):
        yield from _actions(tree.no, trims, "else if")
    else:
        yield from ("else", *_actions(tree.no, trims), "end")


def _piece(piece: Piece, trims: Sequence[Sides]) -> Iterator[str]:
    match piece:
        case Content(name):
            text = "$system" if name == "system" else "$turn.Content"
            yield (
                f'template "trim{trims.index(_sides(piece))}" {text}'
                if any(_sides(piece))
                else text
            )
        case Number(name, offset) if offset >= 0:
            yield f'len (printf "%*s%*s" ${name} "" {offset} "")'
        case Number(name, offset):
            yield f'len (slice (printf "%*s" ${name} "") {-offset})'
        case Date(day, form):
            yield from _date(f"({_DATES[day]})", form)
        case str():
            yield quoted(piece)


def _date(day: str, form: str) -> Iterator[str]:
    """Of a date that reads 2031-11-25."""
    if form in _SPANS:
        yield from (f"slice {day} {start} {stop}" for start, stop in _SPANS[form])
    elif "-" in form:
        [(start, stop)] = _SPANS[form.replace("-", "")]
        yield from (
            f'if ne (slice {day} {start} {start + 1}) "0"',
            f"slice {day} {start} {start + 1}",
        )
        yield from ("end", f"slice {day} {start + 1} {stop}")
    else:
        for month in range(1, 13):
            yield f'{"if" if month == 1 else "else if"} eq (slice {day} 5 7) "{month:02}"'
            yield quoted(date(2000, month, 1).strftime(form))
        yield "end"


def _sides(content: Content) -> Sides:
    return content.left, content.right


def _trimmer(number: int, sides: Sides) -> Iterator[str]:
    """Strings are sliced by bytes, and `len (slice . 2)` is two less than the length."""
    name, opening = f'"trim{number}"', "if"
    yield f"define {name}"
    for is_right, characters in enumerate(sides):
        for width in sorted({len(character.encode()) for character in characters}):
            these = " ".join(quoted(c) for c in characters if len(c.encode()) == width)
            cut = f"(len (slice . {width}))" if is_right else str(width)
            head, tail = f"(slice . 0 {cut})", f"(slice . {cut})"
            yield f"{opening} and (ge (len .) {width}) (eq {tail if is_right else head} {these})"
            yield f"template {name} {head if is_right else tail}"
            opening = "else if"
    yield from ("else", ".", "end", "end")


def _indented(actions: Sequence[str]) -> Iterator[str]:
    depth = 0
    for action in actions:
        word = action.partition(" ")[0]
        depth -= word in ("else", "end")
        yield f"{'  ' * depth}{{{{- {action} }}}}"
        depth += word in ("if", "else", "range", "define")
