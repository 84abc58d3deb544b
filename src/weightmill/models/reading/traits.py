"""What the readers of adapters need to know of a family, which they cannot ask themselves."""

from collections.abc import Mapping
from typing import Any

from weightmill.models.reading.family import Family
from weightmill.models.reading.registry import FAMILIES, load_family
from weightmill.models.reading.wrapper import TIE, Nested
from weightmill.sources.lora.ends import Traits

# Those of the model types that have no table.
_OTHERS = {
    "whisper": Traits(embedding="decoder.embed_tokens", head="proj_out", tied=True),
    "openai-gpt": Traits(in_out="linears"),
    "imagegpt": Traits(in_out="linears"),
}


def traits_of(config: Mapping[str, Any]) -> Traits:
    """Never refuses. A model of no known family is taken to be like Llama."""
    kind = str(config.get("model_type"))
    table = outer = _table(kind)
    if isinstance(outer, Nested):
        text = config.get("text_config")
        inner = text.get("model_type") if isinstance(text, Mapping) else None
        table = _table(str(inner or outer.text_type))
    if not isinstance(table, Family):
        return _OTHERS.get(kind, Traits())
    return Traits(
        embedding=table.embedding,
        head=next(iter(table.head), None),
        copies=table.copies,
        tied=outer.tied if isinstance(outer, Nested) else table.defaults.get(TIE, False),
        in_out=table.in_out,
        as_trained=table.as_trained,
    )


def _table(kind: str) -> object:
    name = kind.replace("-", "_")
    return load_family(name) if name in FAMILIES else None
