"""The licence and notice files of every input, which must go wherever its weights go."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path, PurePosixPath

from weightmill.errors import WeightmillError
from weightmill.formats.cards.front import Card, listed_file
from weightmill.formats.inputs import Sources
from weightmill.sources.checkpoints.files import reading
from weightmill.sources.checkpoints.names import CARD

MOST_BYTES = 16 << 20
# Such as LICENSE-MODEL, "Acme License Agreement.pdf" or THIRD_PARTY_NOTICES.md. The rarer words
# count only in capitals, so that a user's terms.txt stays at home.
_NAME = re.compile(
    r"([\w -]+[ _-])?((?i:licen[cs]es?|notices?|us(e|age)[ _-]policy)"
    r"|COPYING|COPYRIGHT|EULA|PATENTS|TERMS|UNLICENSE)([ _.-][\w .+-]*)?"
)
_DOCUMENT = re.compile(r"(?i)(\.(txt|md|rst|pdf|html?|docx?|rtf|lesser|mit|apache|\d+))?")
# In the order in which they keep a name that several have, with the word that marks the others.
_ROLES = {"adapter": "adapter", "source": "base", "quantized": "quantized"}


def licence_files(sources: Sources, card: Card | None = None) -> dict[str, bytes]:
    """By name. Given the output's card, also the file that its link names."""
    linked = card.license_link.removeprefix("./") if card else ""
    files: dict[str, bytes] = {}
    for name, mark, path in _candidates(sources, linked):
        if path is None or not path.is_file():
            continue
        content = _content(path)
        if files.setdefault(name, content) != content:
            own = PurePosixPath(name)
            files[f"{own.stem}-{mark}{own.suffix}"] = content
    return dict(sorted(files.items()))


def is_licence(name: str) -> bool:
    return bool(_NAME.fullmatch(name)) and _is_document(name)


def _is_document(name: str) -> bool:
    is_ours = name in (CARD, "Modelfile", "SHA256SUMS")
    return not is_ours and "/" not in name and bool(_DOCUMENT.fullmatch(PurePosixPath(name).suffix))


def _candidates(sources: Sources, linked: str) -> Iterator[tuple[str, str, Path | None]]:
    linked = linked if _is_document(linked) else ""
    if linked and (card := sources.opened.get("card")) and (card.folder / linked).is_file():
        sources.opened["card"] = replace(card, listing=frozenset([linked]))
        yield linked, "card", listed_file(sources, "card", linked)
    for role, mark in _ROLES.items():
        names = sources.opened[role].listing if role in sources.opened else ()
        for name in sorted(name for name in names if name == linked or is_licence(name)):
            yield name, mark, listed_file(sources, role, name)


def _content(path: Path) -> bytes:
    with reading(path) as (file, size):
        if size > MOST_BYTES:
            raise WeightmillError(f"{path} is over {MOST_BYTES >> 20} MiB, the limit of a licence.")
        return file.read()
