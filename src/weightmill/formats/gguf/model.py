"""What a GGUF file holds, before its tensors are given their types."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from gguf import GGUFValue

from weightmill.tensors.recipes.recipe import Recipe
from weightmill.tensors.recipes.tensor import Tensor


@dataclass(frozen=True)
class Placed:
    """One tensor of the file. Its parts are encoded one by one, so a fault names its expert."""

    name: str
    shape: tuple[int, ...]  # slowest axis first
    parts: tuple[Tensor, ...]  # whose rows follow each other
    always_f32: bool = False  # llama.cpp computes with it in no other type, as with every vector
    packed: str | None = None  # ggml's type, if the parts are its finished bytes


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
