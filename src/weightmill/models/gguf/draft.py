"""A GGUF file's fields, and its tensors before they have types."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, NoReturn

from weightmill.errors import WrongTarget
from weightmill.models.reading.weights import Weights
from weightmill.tensors.recipes.tensor import Tensor

if TYPE_CHECKING:
    from gguf import GGUFWriter


@dataclass(frozen=True)
class Placed:
    """One tensor of the file. Its parts are encoded one by one, so a fault names its expert."""

    name: str
    shape: tuple[int, ...]  # slowest axis first
    parts: tuple[Tensor, ...]  # whose rows follow each other
    always_f32: bool = False  # llama.cpp computes with it in no other type, as with every vector
    packed: str | None = None  # ggml's type, if the parts are its finished bytes


@dataclass(frozen=True)
class Draft:
    """Shapes are torch's. A name in the file gets ".weight" unless it has an `ending` of its own.

    A field under "tokenizer." replaces the one that the source's tokenizer gives.
    """

    writer: "GGUFWriter"  # for the fields only
    saved: Weights
    tensors: dict[str, Placed] = field(default_factory=dict)  # in the order of the file
    newer: bool = False  # whether it needs a newer llama.cpp than build 9222
    task: str = "generate"
    # What `within` puts before the names in the file and in the checkpoint.
    file_prefix: str = ""
    saved_prefix: str = ""

    def within(self, file_prefix: str, saved_prefix: str) -> "Draft":
        """The same file, for names that start alike, as with ("blk.3.", "layers.3.")."""
        return replace(
            self,
            file_prefix=self.file_prefix + file_prefix,
            saved_prefix=self.saved_prefix + saved_prefix,
        )

    def refuse(self, *differences: str) -> NoReturn:
        """Each completes "its graph cannot have"."""
        raise WrongTarget(
            "llama.cpp would compute something else than this model does. Its "
            f"{self.writer.arch} graph cannot have {'; nor '.join(differences)}."
        )

    def take(self, name: str | tuple[str, ...], *shape: int, dtype: str | None = None) -> Tensor:
        """The checkpoint's tensor of this whole name, or of any of these."""
        names = (name,) if isinstance(name, str) else name
        return self.saved.take(tuple(self.saved_prefix + n for n in names), *shape, dtype=dtype)

    def put(
        self,
        name: str,
        *parts: Tensor,
        ending: str = ".weight",
        f32: bool = False,
        shape: tuple[int, ...] | None = None,
    ) -> None:
        """One tensor, or several joined along their first axis."""
        name = self.file_prefix + name + ending
        shape = shape or (sum(part.shape[0] for part in parts), *parts[0].shape[1:])
        self.tensors[name] = Placed(name, shape, parts, f32)

    def copy(
        self,
        name: str,
        module: str | tuple[str, ...],
        *shape: int,
        bias: bool = False,
        f32: bool = False,
        step: Callable[[Tensor], Tensor] = lambda tensor: tensor,
    ) -> None:
        """A module's weight, and its bias if it has one, each through `step`."""
        modules = (module,) if isinstance(module, str) else module
        for ending, size in ((".weight", shape), (".bias", shape[:1]))[: 1 + bias]:
            tensor = self.take(tuple(each + ending for each in modules), *size)
            self.put(name, step(tensor), ending=ending, f32=f32)
