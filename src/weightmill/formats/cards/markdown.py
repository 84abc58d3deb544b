"""The parts that every card of ours has. Text from a source or a setting stays text."""

import re
import shlex
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from html import escape
from typing import Any
from urllib.parse import quote

import yaml

from weightmill.formats.cards.front import HUB, Card


def text(words: str) -> str:
    """One line that Markdown and HTML show as it is."""
    plain = escape("".join(c if c.isprintable() else " " for c in words), quote=False)
    return re.sub(r"[\\`*\[\]{}#|~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", plain)


def link(file: str) -> str:
    return f"[{text(file)}](./{quote(file)})"


def commands(*lines: Sequence[str]) -> str:
    script = "\n".join(map(shlex.join, lines))
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", script))])
    return f"{fence}sh\n{script}\n{fence}"


def front_matter(matter: Mapping[str, Any]) -> str:
    return f"---\n{yaml.safe_dump(matter, sort_keys=False, allow_unicode=True, width=1 << 30)}---"


def opening(
    card: Card, title: str, library: str, pipeline: str | None, tags: Sequence[str]
) -> Iterator[str]:
    """The front matter, the publisher's text and our title."""
    usual = {"library_name": library, "pipeline_tag": pipeline}
    resolved = {
        "license": _one_or_many(card.licenses),
        "license_name": card.license_name,
        "license_link": card.license_link,
        "language": list(card.languages),
        "base_model": _one_or_many(card.base_models),
        "base_model_relation": card.relation if card.base_models else "",
        "tags": list(dict.fromkeys([*card.tags, *tags])),
    }
    matter = {**resolved, **usual, **card.matter, **resolved}
    stated = {key: value for key, value in matter.items() if value not in (None, "", [])}
    yield front_matter(stated)
    if card.text:
        yield card.text
    yield f"{'##' if card.text else '#'} {text(title)}"


def subject(card: Card, name: str) -> str:
    """What the files are made of."""
    bases = " and ".join(f"[{text(repo)}]({HUB}/{quote(repo)})" for repo in card.base_models)
    if not bases:
        return text(name)
    return bases if card.relation == "quantized" else f"{text(name)}, which is based on {bases}"


def licence(card: Card, files: Collection[str]) -> str:
    """Nothing, or sentences that start with a space."""
    name = card.license_name or " and ".join(card.licenses)
    named = f" The licence is {text(name)}." if name else ""
    return named + (f" See {', '.join(map(link, files))}." if files else "")


def limits(notes: Iterable[str]) -> Iterator[str]:
    """`notes` are Markdown."""
    if items := "\n".join(f"- {note}" for note in notes):
        yield "## Limits"
        yield items


def _one_or_many(items: Sequence[str]) -> str | list[str]:
    return list(items) if items[1:] else "".join(items)
