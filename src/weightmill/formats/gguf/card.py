"""The licence, the base models and the languages that the source's model card states."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from gguf import GGUFValue, GGUFWriter, Keys

from weightmill.errors import warn
from weightmill.formats.inputs import Sources
from weightmill.sources.checkpoints.files import is_unicode, reading
from weightmill.sources.checkpoints.names import CARD
from weightmill.sources.hub.client import is_hub_id

MOST_FRONT_MATTER_BYTES = 2 << 20  # Cards with many benchmark results have a quarter of that.
MOST_ITEMS, LONGEST_ITEM = 10_000, 2_000
HUB = "https://huggingface.co"
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\r?\n(.*?)^---[ \t]*\r?$", re.DOTALL | re.MULTILINE)


@dataclass(frozen=True)
class Card:
    license: str = ""
    license_name: str = ""
    license_link: str = ""
    base_models: tuple[str, ...] = ()  # hub ids
    languages: tuple[str, ...] = ()


def read_card(sources: Sources) -> Card:
    """An adapter's card comes first, and its base's gives what it leaves out."""
    base = _card(sources.file(CARD))
    if sources.adapter is None:
        return base
    own, hub = _card(sources.file(CARD, role="adapter")), sources.opened["source"].hub
    licensed = own if own.license else base
    # Beside a local base, a name without an owner is that of its folder.
    stated = tuple(repo for repo in own.base_models if "/" in repo)
    return Card(
        licensed.license,
        licensed.license_name,
        licensed.license_link,
        # `source` may name another base than the one that the adapter was trained on.
        (hub.repo,) if hub else stated or base.base_models,
        own.languages or base.languages,
    )


def card_in(fields: Mapping[str, GGUFValue]) -> Card:
    """What a GGUF file's own fields say."""

    def text(key: str) -> str:
        return str(fields[key].value) if key in fields else ""

    urls = (text(key) for key in fields if re.fullmatch(r"general\.base_model\.\d+\.repo_url", key))
    languages = fields[Keys.General.LANGUAGES].value if Keys.General.LANGUAGES in fields else []
    return Card(
        text(Keys.General.LICENSE),
        text(Keys.General.LICENSE_NAME),
        text(Keys.General.LICENSE_LINK),
        tuple(filter(is_hub_id, (url.removeprefix(f"{HUB}/") for url in urls))),
        tuple(languages) if isinstance(languages, list) else (),
    )


def card_fields(card: Card) -> dict[str, GGUFValue]:
    writer = GGUFWriter(None, "unused")  # It leaves out what is empty.
    writer.add_license(card.license)
    writer.add_license_name(card.license_name)
    writer.add_license_link(card.license_link)
    if card.base_models:
        writer.add_base_model_count(len(card.base_models))
    for number, repo in enumerate(card.base_models):
        organization, _, name = repo.rpartition("/")
        writer.add_base_model_name(number, name)
        writer.add_base_model_organization(number, organization)
        writer.add_base_model_repo_url(number, f"{HUB}/{repo}")
    writer.add_languages(card.languages)
    fields: dict[str, GGUFValue] = writer.kv_data[0]
    del fields[Keys.General.ARCHITECTURE]
    return fields


def _card(path: Path | None) -> Card:
    if path is None:
        return Card()
    matter = _front_matter(path)

    def texts(*keys: str) -> tuple[str, ...]:
        key = next((key for key in keys if key in matter), keys[0])
        value = matter.get(key, [])
        items = value if isinstance(value, list) else [value]
        if len(items) > MOST_ITEMS or not all(map(_is_text, items)):
            warn(f"{key} in {path} is not a short text or a list of them, and is left out.")
            return ()
        return tuple(dict.fromkeys(item for item in items if item not in ("", "null", "~")))

    return Card(
        ",".join(texts("license")),
        ",".join(texts("license_name")),
        ",".join(texts("license_link")),
        # PEFT writes the base's folder here, which is no business of those who download the file.
        tuple(filter(is_hub_id, texts("base_model"))),
        texts("language", "languages"),
    )


def _is_text(item: object) -> bool:
    return isinstance(item, str) and len(item) <= LONGEST_ITEM and is_unicode(item)


def _front_matter(path: Path) -> dict[str, Any]:
    with reading(path) as (file, _):
        text = file.read(MOST_FRONT_MATTER_BYTES).decode("utf-8-sig", errors="replace")
    if not text.lstrip().startswith("---"):
        return {}
    found, matter = _FRONT_MATTER.match(text), None
    # This loader keeps every value as text. To the others, Norwegian's "no" is false.
    with suppress(yaml.YAMLError, RecursionError, ValueError):
        matter = found and (yaml.load(found[1], yaml.BaseLoader) or {})
    if isinstance(matter, dict):
        return matter
    warn(
        f"The front matter of {path} is not a YAML mapping of at most "
        f"{MOST_FRONT_MATTER_BYTES >> 20} MiB, so no licence, base model or language comes from it."
    )
    return {}
