"""What a GGUF file holds, before its tensors are given their types."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from gguf import GGUFValue

from weightmill.models.gguf.draft import Placed as Placed
from weightmill.tensors.recipes.recipe import Recipe


@dataclass(frozen=True)
class GgufModel:
    architecture: str
    # In the file's order, without what the writer adds: the architecture and the file's types.
    # Those of a GGUF source are all here, the tokenizer's too, and the writer adds only the types.
    fields: Mapping[str, GGUFValue]
    tokenizer: Mapping[str, GGUFValue]
    tensors: Sequence[Placed]
    checks: Sequence[Recipe] = ()  # recipes of no bytes that refuse a source by its values
    kind: str = "model"  # general.type
    # As a chat template names them. A GGUF source has none.
    named_tokens: Mapping[str, str] = field(default_factory=dict)
    newer: bool = False  # whether it needs a newer llama.cpp than build 9222
    alone: str | None = None  # the warning for a file that comes without its projector

    @property
    def weight_count(self) -> int:
        return sum(math.prod(tensor.shape) for tensor in self.tensors)
