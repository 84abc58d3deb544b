"""Recipes and measurements as JSON: the text is both their key and what their job is given.

It holds no name and no path. Those are listed beside it, in the order in which it uses them.
"""

import base64
import importlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from enum import Enum
from functools import cache, cached_property
from typing import Any

from weightmill.layout import Batch
from weightmill.measuring import Measurement
from weightmill.store.segments import Span
from weightmill.tensors.recipes.tensor import Stored, Tensor

PLAIN = frozenset({int, float, str, bool, type(None)})


@dataclass
class Spelled:
    text: str = ""
    names: list[str] = field(default_factory=list)  # of tensors, and of the measurement itself
    tensors: list[Stored] = field(default_factory=list)
    steps: list[Batch | Measurement] = field(default_factory=list)  # among its fields
    kinds: set[type] = field(default_factory=set)

    @cached_property
    def spans(self) -> list[Span]:
        return list(map(span_of, self.tensors))


def span_of(tensor: Stored) -> Span:
    return Span(tensor.path, tensor.offset, tensor.nbytes)


def spell(value: object) -> Spelled:
    spelled = Spelled()
    spelled.text = json.dumps(_spell_object(value, spelled), separators=(",", ":"))
    return spelled


def _spell(value: Any, into: Spelled) -> object:
    kind = type(value)
    if kind in PLAIN:
        return value
    if kind is tuple:
        return value if PLAIN.issuperset(map(type, value)) else [_spell(v, into) for v in value]
    if kind is Stored:
        into.names.append(value.name)
        into.tensors.append(value)
        return {"stored": [value.dtype, value.shape]}
    if is_dataclass(kind) and not isinstance(value, Batch | Measurement):
        return _spell_object(value, into)
    if isinstance(value, Batch | Measurement):
        into.steps.append(value)
        return {"step": []}
    if kind is bytes:
        return {"bytes": [base64.b64encode(value).decode()]}
    if isinstance(value, Mapping):
        return {"dict": [_spell(item, into) for item in value.items()]}
    if kind in (list, set, frozenset):
        items = value if kind is list else sorted(value)
        return {kind.__name__: [_spell(item, into) for item in items]}
    if isinstance(value, tuple | Enum):
        items = value if isinstance(value, tuple) else [value.value]
        return {_tag(kind): [_spell(item, into) for item in items]}
    raise TypeError(f"a step cannot hold a {kind.__name__}, which has no key")


def _spell_object(value: Any, into: Spelled) -> object:
    kind: Any = type(value)
    into.kinds.add(kind)
    values = [getattr(value, name) for name in _field_names(kind)]
    if isinstance(value, Tensor | Measurement):
        into.names.append(values.pop(0))
    return {_tag(kind): [_spell(each, into) for each in values]}


@cache
def _field_names(kind: Any) -> tuple[str, ...]:
    return tuple(each.name for each in fields(kind))


def _tag(kind: type) -> str:
    return f"{kind.__module__}:{kind.__name__}"


def revive(
    text: str, names: Iterable[str], spans: Iterable[Span], steps: Iterable[object] = ()
) -> Any:
    """The value that was spelled, with these spans and steps in the places of its own."""
    names_left, spans_left, steps_left = iter(names), iter(spans), iter(steps)

    def build(value: Any) -> Any:
        if type(value) is list:
            return tuple(map(build, value))
        if type(value) is not dict:
            return value
        [(tag, items)] = value.items()
        if tag == "stored":
            span = next(spans_left)
            return Stored(next(names_left), items[0], tuple(items[1]), span.path, span.offset)
        if tag == "step":
            return next(steps_left)
        if tag == "bytes":
            return base64.b64decode(items[0])
        if tag in _COLLECTIONS:
            return _COLLECTIONS[tag](map(build, items))
        kind = _kind(tag)
        name = [next(names_left)] if issubclass(kind, Tensor | Measurement) else []
        values = [*name, *map(build, items)]
        if issubclass(kind, tuple | Enum):
            return kind(*values)
        return kind(**dict(zip(_field_names(kind), values, strict=True)))

    return build(json.loads(text))


_COLLECTIONS: dict[str, Any] = {kind.__name__: kind for kind in (dict, list, set, frozenset)}


@cache
def _kind(tag: str) -> Any:
    module, _, name = tag.partition(":")
    kind = getattr(importlib.import_module(module), name)
    if not (is_dataclass(kind) or issubclass(kind, tuple | Enum)):
        raise TypeError(f"{tag} is not plain data")
    return kind
