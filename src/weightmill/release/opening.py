"""The start of a release's card, and its last command: what they say of the source."""

import os
from collections.abc import Collection, Iterator
from dataclasses import replace

from weightmill.formats.cards import markdown
from weightmill.formats.cards.front import Card, derived_relation
from weightmill.formats.inputs import Sources
from weightmill.gguf_types import is_fitted, label
from weightmill.release.facts import MATRIX, TEMPLATE
from weightmill.settings import Settings
from weightmill.sources.hub.cache import hub_cache, repo_folder
from weightmill.targets import REVISIONS

PIPELINES = {"generate": "text-generation", "embed": "feature-extraction", "rerank": "text-ranking"}
_SHAPING = (
    *("model_name", "tensor_types", "task", "context_length", "gguf_pre_tokenizer"),
    *("eos_token", "max_file_size"),
)


def with_known_bases(card: Card) -> Card:
    """A base that was once downloaded to this machine is on the hub.

    Only the card says so, since the GGUF files are to be the same on every machine.
    """
    known = tuple(repo for repo in card.unconfirmed if _was_downloaded(repo))
    if card.base_models or not known:
        return card
    return replace(card, base_models=known, relation=derived_relation(card.unconfirmed))


def _was_downloaded(repo: str) -> bool:
    return any((hub_cache() / repo_folder(repo)).glob("snapshots/*/*"))


def introduction(
    card: Card, name: str, architecture: str, context: int, licences: Collection[str]
) -> str:
    tokens = f", with a context of {context:,} tokens" if context else ""
    return (
        f"GGUF files of {markdown.subject(card, name)}. llama.cpp runs them as "
        f"`{architecture}`{tokens}.{markdown.licence(card, licences)}"
    )


def local_roles(sources: Sources, settings: Settings) -> Iterator[str]:
    """The inputs that neither the hub nor a download has."""
    for role in ("source", "adapter"):
        if role in sources.opened and sources.opened[role].hub is None:
            yield role
    if any(map(is_fitted, settings.quants)):
        yield "calibration"


def rebuilding(sources: Sources, settings: Settings) -> Iterator[tuple[str, str]]:
    """Settings that give these weights. The matrix is the release's own, not computed again."""
    for role in ("source", "adapter"):
        if (given := getattr(settings, role)) is None:
            continue
        is_adapter = "adapter" in sources.opened and settings.adapter in (None, given)
        yield (
            role,
            f"PATH/TO/{'ADAPTER' if is_adapter else 'SOURCE'}" if os.path.isabs(given) else given,
        )
        hubs = (opened.hub for opened in sources.opened.values())
        yield from ((REVISIONS[role], hub.commit) for hub in hubs if hub and hub.repo == given)
    yield "quants", ",".join(label(dtype).lower() for dtype in settings.quants)
    if settings.imatrix is not None:
        yield "imatrix", MATRIX
    if any(map(is_fitted, settings.quants)):
        yield "calibration", "PATH/TO/CALIBRATION"
    if settings.chat_template is not None:
        yield "chat_template", TEMPLATE
    if settings.accept:
        yield "accept", ",".join(settings.accept)
    for name in _SHAPING:
        if (value := getattr(settings, name)) not in (getattr(Settings, name), ""):
            yield name, " ".join(str(value).split()) if name == "tensor_types" else str(value)
