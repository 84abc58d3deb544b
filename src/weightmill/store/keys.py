"""What a recipe does, spelled without the name or the place of anything that it reads."""

from dataclasses import fields, is_dataclass
from functools import cache
from typing import Any

from blake3 import blake3

from weightmill.store.blueprint import Span
from weightmill.tensors.recipes.tensor import Stored

PLAIN = frozenset({int, float, str, bool, type(None)})


@cache
def _keyed_fields(kind: Any) -> tuple[str, ...]:
    if not is_dataclass(kind):
        raise TypeError(f"a step cannot hold a {kind.__name__}, which has no key")
    return tuple(field.name for field in fields(kind) if field.name != "name")


class Keys:
    """Spells recipes, and notes the spans and the code that they use."""

    def __init__(self) -> None:
        self.names: dict[Span, str] = {}

    def span(self, tensor: Stored) -> Span:
        span = Span(tensor.path, tensor.offset, tensor.nbytes)
        self.names.setdefault(span, tensor.name)
        return span

    def spell(self, value: Any, spans: list[Span], kinds: set[type]) -> str:
        kind: Any = type(value)
        if kind in PLAIN:
            return repr(value)
        if kind is tuple:
            if PLAIN.issuperset(map(type, value)):
                return repr(value)
            return f"({','.join([self.spell(item, spans, kinds) for item in value])})"
        if kind is bytes:
            return blake3(value).hexdigest()
        kinds.add(kind)
        if kind is Stored:
            spans.append(self.span(value))
            return f"{value.dtype}{value.shape}"
        spelled = [self.spell(getattr(value, name), spans, kinds) for name in _keyed_fields(kind)]
        return f"{kind.__module__}.{kind.__name__}({','.join(spelled)})"
