"""One model's sizes and options, as its family's table reads them from config.json."""

from collections.abc import Callable
from dataclasses import MISSING, fields
from typing import TYPE_CHECKING, Any

from weightmill.models.decoder.model import DecoderConfig
from weightmill.models.reading.family import ACTIVATIONS, Family, Graph
from weightmill.models.reading.fields import MOST_WIDTH, Fields
from weightmill.models.reading.weights import Weights

# What a model has of each attribute that its table leaves out.
USUAL = {
    **{each.name: each.default for each in fields(DecoderConfig) if each.default is not MISSING},
    "norm": "rms",
    "activation": "silu",
    "rope": None,
    "tied": False,
    "rotates": True,  # False if no layer applies `rope`
    "plus_one": False,  # whether norms multiply by 1 + w
    "attends": (),  # by layer, in a hybrid: False for a recurrent one
    "mtp_layers": 0,  # that a GGUF file is to hold
    "modules": (),  # the kinds of sentence-transformers' modules that the table has rows for
    "classifier": "score",  # the module that gives a reranker's scores
}


class Config:
    """`c.name` is that entry of the table's `config`, or else that key of config.json.

    A key has the type of its default, and may be 0 only if that is. Entries are worked out when
    first used, so they can use each other in any order.
    """

    # Only while a GGUF file is laid out:
    graph: Graph
    longest: int  # the context that the source and the setting give
    context: int  # the one that the file declares

    def __init__(self, table: Family, fields: Fields, saved: Weights) -> None:
        self.table, self.fields, self.saved = table, fields, saved
        self.family = fields.get("model_type")
        self.task = table.tasks[0]
        self.is_read = False  # From then on, a bad key is refused at once.

    def __getattr__(self, name: str) -> Any:
        if name in self.table.config:
            entry = self.table.config[name]
            value = entry(self) if callable(entry) else entry
        elif name in USUAL:
            value = USUAL[name]
        elif name in self.table.defaults:
            value = self._key(name, self.table.defaults[name])
        else:
            raise AttributeError(f"the {self.table.title} table has no {name}")
        if self.is_read:
            self.fields.problems.raise_if_any()
        setattr(self, name, value)
        return value

    if TYPE_CHECKING:  # What the tensors or a format settle replaces what the table reads.

        def __setattr__(self, name: str, value: Any) -> None: ...

    def entries(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.table.config}

    def _key(self, key: str, default: object) -> Any:
        if isinstance(default, bool):
            return self.fields.flag(key)
        if isinstance(default, int):
            return self.fields.size(key, least=min(default, 1))
        if isinstance(default, float):
            return self.fields.number(key, zero=not default)
        return self.fields.get(key)


def size(*keys: str, least: int = 1, most: int = MOST_WIDTH) -> Callable[[Config], int]:
    """The entry for a whole number under the first of these keys that is given."""
    return lambda c: c.fields.size(c.fields.spelled(*keys), least=least, most=most)


def number(key: str, fallback: float | None = None, *, zero: bool = False) -> Callable[..., float]:
    return lambda c: c.fields.number(key, fallback, zero=zero)


def flag(*keys: str) -> Callable[[Config], bool]:
    return lambda c: c.fields.flag(c.fields.spelled(*keys))


def activation(key: str) -> Callable[[Config], str]:
    return lambda c: c.fields.choice(key, ACTIVATIONS)


def vocabulary_rows(c: Config) -> int:
    """The embedding says, because a trainer that adds tokens may leave the old vocab_size."""
    declared = c.fields.size("vocab_size")
    embedding = c.saved.peek(f"{c.table.embedding}.weight")
    is_matrix = embedding is not None and embedding.shape[1:] == (c.d_model,)
    return embedding.rows if embedding and is_matrix and embedding.rows else declared


def scaling(c: Config) -> Fields:
    """The rotary parameters, under transformers 4's key or 5's."""
    return c.fields.section("rope_scaling" if c.fields.get("rope_scaling") else "rope_parameters")
