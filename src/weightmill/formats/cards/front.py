"""The licence, base models and languages of an output, from the cards of its inputs."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import yaml

from weightmill.errors import WeightmillError, warn
from weightmill.formats.inputs import Sources
from weightmill.sources.checkpoints.checkpoint import Checkpoint
from weightmill.sources.checkpoints.files import is_unicode, reading
from weightmill.sources.checkpoints.names import CARD
from weightmill.sources.checkpoints.open import with_file
from weightmill.sources.hub.client import is_hub_id
from weightmill.text import decoded, read_text

MOST_BYTES = 2 << 20  # Front matter with many benchmark results has a quarter of that.
MOST_ITEMS, LONGEST_ITEM = 10_000, 2_000
HUB = "https://huggingface.co"
_OPENING = re.compile(rb"[\x80-\xff]{0,3}\s*---[ \t]*\r?\n")  # after any byte order mark
_CLOSING = re.compile(rb"^---[ \t]*\r?$", re.MULTILINE)


@dataclass(frozen=True)
class Card:
    licenses: tuple[str, ...] = ()
    license_name: str = ""
    license_link: str = ""
    languages: tuple[str, ...] = ()
    base_models: tuple[str, ...] = ()  # known to be on the hub, or named by the publisher
    relation: str = ""  # to those: quantized, finetune or merge
    # Bases that a local card names. A trainer writes a folder's path there just as a hub id.
    unconfirmed: tuple[str, ...] = ()
    tags: tuple[str, ...] = ()  # the publisher's, as are the next two
    matter: Mapping[str, Any] = field(default_factory=dict)
    text: str = ""


def read_card(sources: Sources, base: Card | None = None) -> Card:
    """The publisher's card comes first, then an adapter's, and then its base's.

    `base` stands for the card of a source that is not a folder.
    """
    card = base or stated_card(sources, "source")
    is_tuned = "adapter" in sources.opened
    if is_tuned:
        own = stated_card(sources, "adapter")
        # `source` may name another base than the one that the adapter was trained on.
        card = replace(_over(own, card), unconfirmed=own.unconfirmed or card.unconfirmed)
    if hub := sources.opened["source"].hub:
        relation = "finetune" if is_tuned else "quantized"
        card = replace(card, base_models=(hub.repo,), relation=relation)
    return card if sources.settings.card is None else _published(sources, card)


def stated_card(sources: Sources, role: str) -> Card:
    """What the README.md of one input says. Its user may be unable to mend it."""
    path = listed_file(sources, role, CARD)
    if path is None:
        return Card()
    with reading(path) as (file, _):
        start = file.read(MOST_BYTES)
    try:
        return _card(_mapping(_split(start, path)[0], path, yaml.BaseLoader), path)
    except WeightmillError as fault:
        warn(f"{fault} No licence or language comes from it. State them in a card=FILE.")
        return Card()


def listed_file(sources: Sources, role: str, name: str) -> Path | None:
    """As `Sources.file`, but it opens no more of the input than the target has."""
    if name not in sources.opened[role].listing:
        return None
    sources.opened[role] = with_file(sources.opened[role], name)
    return sources.opened[role].companions.get(name)


def derived_relation(bases: tuple[str, ...]) -> str:
    """Of a model to the bases that its own card names."""
    return "merge" if bases[1:] else "finetune"


def _published(sources: Sources, card: Card) -> Card:
    path = Path(sources.settings.card or "")
    if not path.is_file():
        raise WeightmillError(f"card={path} is not a file. It names a Markdown file.")
    sources.opened["card"] = Checkpoint(str(path), path.parent, {}, {}, {}, {"text": path}, (path,))
    front, text = _split(read_text(path, MOST_BYTES, "a card").encode(), path)
    matter = _mapping(front, path, yaml.BaseLoader)
    own = _card(matter, path)
    bases, relation = card.base_models, card.relation
    if "base_model" in matter and (named := _texts(matter, "base_model", path)) != bases:
        if named != own.unconfirmed:
            raise WeightmillError(f"base_model in {path} is not a hub id, such as acme/Base-1B.")
        is_its_base = named == card.unconfirmed
        bases, relation = named, derived_relation(named) if is_its_base else "quantized"
    return replace(
        _over(own, card),
        base_models=bases,
        relation="".join(_texts(matter, "base_model_relation", path)) or relation,
        unconfirmed=() if "base_model" in matter else card.unconfirmed,
        tags=_texts(matter, "tags", path),
        matter=_mapping(front, path, yaml.SafeLoader),
        text=text.decode().replace("\r\n", "\n").strip("\n"),
    )


def _over(first: Card, second: Card) -> Card:
    """A licence's name and link belong to the card that states the licence."""
    licensed = first if first.licenses else second
    return replace(
        second,
        licenses=licensed.licenses,
        license_name=first.license_name or licensed.license_name,
        license_link=first.license_link or licensed.license_link,
        languages=first.languages or second.languages,
    )


def _card(matter: Mapping[str, Any], path: Path) -> Card:
    link = ",".join(_texts(matter, "license_link", path))
    is_public = link.startswith(("https://", "http://")) or "/" not in link.removeprefix("./")
    return Card(
        licenses=_texts(matter, "license", path),
        license_name=",".join(_texts(matter, "license_name", path)),
        license_link=link if is_public else "",
        languages=_texts(matter, "language", path) or _texts(matter, "languages", path),
        unconfirmed=tuple(filter(is_hub_id, _texts(matter, "base_model", path))),
    )


def _texts(matter: Mapping[str, Any], key: str, path: Path) -> tuple[str, ...]:
    value = matter.get(key, [])
    items = value if isinstance(value, list) else [value]
    if len(items) > MOST_ITEMS or not all(map(_is_text, items)):
        raise WeightmillError(f"{key} in {path} is not a short text or a list of them.")
    lines = (" ".join(item.split()) for item in items)
    return tuple(dict.fromkeys(line for line in lines if line not in ("", "null", "~")))


def _is_text(item: object) -> bool:
    return isinstance(item, str) and len(item) <= LONGEST_ITEM and is_unicode(item)


def _split(content: bytes, path: Path) -> tuple[str, bytes]:
    """The front matter, and the rest, which need not be text."""
    if b"\0" in content[:64]:
        raise WeightmillError(f"{path} is not UTF-8 text, and may be UTF-16. Save it as UTF-8.")
    opening = _OPENING.match(content)
    if opening is None:
        return "", content
    closing = _CLOSING.search(content, opening.end())
    if closing is None:
        raise WeightmillError(
            f"The front matter of {path} has no closing --- within {MOST_BYTES >> 20} MiB."
        )
    return decoded(content[opening.end() : closing.start()], path), content[closing.end() :]


def _mapping(front: str, path: Path, loader: Any) -> dict[str, Any]:
    """The base loader keeps every value as text. To the others, Norwegian's "no" is false."""
    with suppress(yaml.YAMLError, RecursionError, ValueError):
        if isinstance(matter := yaml.load(front, loader) or {}, dict):
            return matter
    raise WeightmillError(f"The front matter of {path} is not a YAML mapping.")
