"""What the readers of adapters need to know of a family, which they cannot ask themselves."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from weightmill.models.reading.family import Family
from weightmill.models.reading.registry import FAMILIES, load_family
from weightmill.models.reading.weights import renaming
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
    table, outer = _text_table(config), _table(kind)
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
    traits = traits_of(config)
    if (held := _as_trained(_text_table(config), tensors, adapter)) is None:
        return merge(tensors, config, adapter, traits)
    trained = {name: part for parts in held.values() for name, part in parts.items()}
    merged, saved = merge(trained, config, adapter, traits), dict(tensors)
    for name, parts in held.items():
        new = [merged.pop(part) for part in parts]
        if any(now is not old for now, old in zip(new, parts.values(), strict=True)):
            saved[name] = replace(concatenate(new) if new[1:] else new[0], name=name)
    return saved | merged


def _as_trained(table: object, tensors: Tensors, adapter: Checkpoint) -> dict[str, Tensors] | None:
    """Each tensor as the adapter's model had it, unless that is as it was saved."""
    if isinstance(table, Family) and table.as_trained:
        return {name: table.as_trained(name, t, adapter.tensors) for name, t in tensors.items()}
    if isinstance(table, Family) and table.renames:
        renamed = renaming(table.renames)
        if all(renamed(name) == name for name in adapter.tensors):
            return {name: {renamed(name): tensor} for name, tensor in tensors.items()}
    return None


def _text_table(config: Mapping[str, Any]) -> object:
    outer, text = _table(str(config.get("model_type"))), config.get("text_config")
    if not isinstance(outer, Nested):
        return outer
    inner = _table(str(text.get("model_type"))) if isinstance(text, Mapping) else None
    return inner if isinstance(inner, Family) else _table(outer.text_type)


def _table(kind: str) -> object:
    name = kind.replace("-", "_")
    return load_family(name) if name in FAMILIES else None
