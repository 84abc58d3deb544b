"""What the readers of adapters need to know of a family, which they cannot ask themselves."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from weightmill.models.reading.family import Family
from weightmill.models.reading.registry import FAMILIES, load_family
from weightmill.models.reading.wrapper import TIE, Nested, Tensors
from weightmill.sources.checkpoints.checkpoint import Checkpoint
from weightmill.sources.lora.adapter import merge
from weightmill.sources.lora.ends import Traits
from weightmill.tensors.recipes.tensor import Tensor
from weightmill.tensors.recipes.views import concatenate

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
    )


def with_adapter(
    tensors: Tensors, config: Mapping[str, Any], adapter: Checkpoint
) -> dict[str, Tensor]:
    """`merge`, with what the family's table says. The tensors keep the names that they had."""
    table, traits = _table(str(config.get("model_type"))), traits_of(config)
    if not (isinstance(table, Family) and table.as_trained):
        return merge(tensors, config, adapter, traits)
    held = {name: table.as_trained(name, each, adapter.tensors) for name, each in tensors.items()}
    trained = {name: part for parts in held.values() for name, part in parts.items()}
    merged, saved = merge(trained, config, adapter, traits), dict(tensors)
    for name, parts in held.items():
        new = [merged.pop(part) for part in parts]
        if any(now is not old for now, old in zip(new, parts.values(), strict=True)):
            saved[name] = replace(concatenate(new) if new[1:] else new[0], name=name)
    return saved | merged


def _table(kind: str) -> object:
    name = kind.replace("-", "_")
    return load_family(name) if name in FAMILIES else None
