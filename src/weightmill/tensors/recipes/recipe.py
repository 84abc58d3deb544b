"""The last step of a tensor: its bytes in an output."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from weightmill.dtypes import Array
from weightmill.errors import WeightmillError
from weightmill.tensors.kernels.faults import NotFinite, Overflow
from weightmill.tensors.recipes.tensor import Stored, Tensor


@dataclass(frozen=True, eq=False)
class Recipe:
    """Bytes whose size and key are known before any weight is read.

    Subclasses are keyed as the steps of a `Tensor` are.
    """

    tensor: Tensor

    @property
    def sizes(self) -> tuple[int, ...]:
        """The length of each section. Most recipes have one."""
        raise NotImplementedError

    @property
    def nbytes(self) -> int:
        return sum(self.sizes)

    def chunks(self) -> Iterator[Array]:
        """The sections in order, as contiguous arrays. No chunk spans two sections."""
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class Raw(Recipe):
    @property
    def sizes(self) -> tuple[int, ...]:
        return (self.tensor.nbytes,)

    def chunks(self) -> Iterator[Array]:
        return self.tensor.chunks()


def verbatim(tensor: Tensor) -> Recipe | Stored:
    """The tensor's bytes in its own type, unchecked. Stored ones bypass the cache."""
    return tensor if isinstance(tensor, Stored) else Raw(tensor)


@contextmanager
def naming_faults(tensor: Tensor, encoding: str) -> Iterator[None]:
    """Turn a kernel's complaint about values into a refusal that names the tensor."""
    try:
        yield
    except NotFinite:
        raise WeightmillError(
            f"{tensor.name} holds NaN or infinity, which computes nonsense in every dtype. The "
            "checkpoint is damaged or its training diverged: use another copy or an earlier step."
        ) from None
    except Overflow:
        raise WeightmillError(
            f"{tensor.name} holds a value too large for {encoding}. dtype=f32 would hold it."
        ) from None
