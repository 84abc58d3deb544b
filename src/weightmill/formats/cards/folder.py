"""The small files of a folder that is fit to upload."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from weightmill import __version__, losses
from weightmill.formats.cards import markdown
from weightmill.formats.cards.front import read_card
from weightmill.formats.cards.licences import licence_files
from weightmill.formats.gguf.naming import UNNAMED, model_name
from weightmill.formats.inputs import Sources
from weightmill.formats.rounding import rounded_twice
from weightmill.formats.shards import json_file
from weightmill.layout import Batch, Folder
from weightmill.sources.checkpoints.names import CARD

_CONFIG = re.compile(r"(.*/)?\w*config\w*\.json")
# transformers records there where it loaded a model or a tokenizer from, and reads none of it back.
_PLACES = re.compile(r"_?name_or_path|(special_tokens_map|tokenizer|vocab|merges)_file")


@dataclass(frozen=True)
class Runtime:
    """What a folder's card says of its format."""

    name: str  # such as MLX
    library: str  # the hub's library_name
    summary: str  # a sentence of Markdown on how the weights are stored
    commands: Sequence[Sequence[str]]  # each as its words, to be run in the folder
    tags: Sequence[str] = ()
    pipeline: str = "text-generation"


def publishable(sources: Sources, files: Mapping[str, bytes]) -> dict[str, bytes]:
    """A folder's small files without the local names in its configs, and with every licence."""
    public = {name: without_local_names(name, content) for name, content in files.items()}
    return public | licence_files(sources)


def with_card(
    sources: Sources, files: Mapping[str, bytes], runtime: Runtime, batches: Sequence[Batch]
) -> dict[str, bytes]:
    """As `publishable`, with a README.md. Call it last, so that it knows the accepted losses."""
    card, name = read_card(sources), model_name(sources.settings) or UNNAMED
    licences = licence_files(sources, card)
    title, tags = f"{name} {runtime.name}", [runtime.library, *runtime.tags]
    blocks = [
        *markdown.opening(card, title, runtime.library, runtime.pipeline, tags),
        f"{runtime.name} weights of {markdown.subject(card, name)}. {runtime.summary}"
        + markdown.licence(card, licences),
        *markdown.limits(caveats(sources, batches)),
        "## Running",
        "In this folder:",
        markdown.commands(*runtime.commands),
        f"Made by weightmill {__version__}. `sha256sum -c SHA256SUMS` checks a download.",
    ]
    return publishable(sources, files) | licences | {CARD: ("\n\n".join(blocks) + "\n").encode()}


def caveats(sources: Sources, batches: Sequence[Batch]) -> Iterator[str]:
    """In Markdown, how the output that is being laid out differs from its source."""
    for loss, meaning in losses.taken().items():
        yield f"{markdown.text(meaning)} The publisher accepted this with `accept={loss}`."
    packed = batches if sources.is_packed else ()
    rounded = {b.label: said for b in packed if (said := rounded_twice(Folder([b], {})))}
    if rounded:
        some = "" if len(rounded) == len(batches) else f" This holds for {', '.join(rounded)}."
        yield markdown.text(min(rounded.values()) + some)


def without_local_names(name: str, content: bytes) -> bytes:
    """The file unchanged, unless it is a config that says where its model lay."""
    if _CONFIG.fullmatch(name):
        with suppress(ValueError, RecursionError):
            config = json.loads(content)
            if (public := _without_places(config)) != config:
                return json_file(public)
    return content


def _without_places(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {
        key: _without_places(item)
        for key, item in value.items()
        if not (_PLACES.fullmatch(key) and isinstance(item, str) and item)
    }
