"""A head that is tied to the embedding, which checkpoints save once under either name, or twice."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from weightmill.dtypes import Array
from weightmill.errors import WeightmillError
from weightmill.models.decoder.gather import short_names
from weightmill.models.reading.family import Family, spellings_of
from weightmill.tensors.recipes.recipe import Recipe
from weightmill.tensors.recipes.tensor import Tensor


@dataclass(frozen=True, eq=False)
class SameValues(Recipe):
    """No bytes, and a refusal unless the head equals the embedding."""

    head: Tensor

    @property
    def sizes(self) -> tuple[int, ...]:
        return (0,)

    def chunks(self) -> Iterator[Array]:
        start = 0
        for chunk in self.tensor.chunks():
            other = self.head.read(range(start, start + len(chunk)), range(self.head.cols))
            start += len(chunk)
            if chunk.dtype == other.dtype and chunk.tobytes() == other.tobytes():
                continue
            if not np.array_equal(chunk.astype(np.float32), other.astype(np.float32)):
                raise WeightmillError(
                    f"config.json ties the head to the embedding, but {self.head.name} differs "
                    f"from {self.tensor.name}. Set tie_word_embeddings (tie_weights in a native "
                    "checkpoint) to false to use both, as transformers does with this checkpoint."
                )
        yield from ()


class Tie(NamedTuple):
    tied: bool
    tensors: Mapping[str, Tensor]  # with no head, if it is tied
    checks: tuple[Recipe, ...] = ()


def settle_tie(family: Family, tensors: Mapping[str, Tensor], saved: Mapping[str, Tensor]) -> Tie:
    """For a config that says tied. `saved` is `tensors` as they were before any adapter."""
    names = short_names(family, tensors)
    embedding_key, head_key = (
        f"{spellings_of(family.names, role)[0].module}.weight" for role in ("wte", "lm_head")
    )
    if head_key not in names:
        return Tie(True, tensors)
    rest = dict(tensors)
    head = rest.pop(names[head_key])
    if embedding_key not in names:
        return Tie(True, {**rest, embedding_key: head})
    embedding = rest[names[embedding_key]]
    if vars(replace(head, name=embedding.name)) == vars(embedding):
        return Tie(True, rest)
    as_saved = all(
        saved.get(names[key]) is tensors[names[key]] for key in (embedding_key, head_key)
    )
    if not as_saved or head.shape != embedding.shape:
        return Tie(False, tensors)
    # Whether the two are equal cannot be known before the weights are read, and the layout of the
    # output depends on it. Equal is what the config says, so plan for that and check it.
    return Tie(True, rest, (SameValues(embedding, head),))
