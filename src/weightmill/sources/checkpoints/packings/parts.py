"""The tensors that together hold one packed weight."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from weightmill.dtypes import NUMPY
from weightmill.errors import WeightmillError
from weightmill.tensors.recipes.tensor import Stored, Tensor

TORCH_FLOATS = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}


@dataclass
class Parts:
    """A checkpoint's tensors, as the reader of a packing takes them."""

    tensors: Mapping[str, Tensor]
    config: Mapping[str, Any]
    scheme: Mapping[str, Any]  # the config's account of its quantisation
    samples: Mapping[str, bytes]  # by kind
    taken: set[str] = field(default_factory=set)

    def take(self, name: str, dtypes: Collection[str], packing: str) -> Tensor:
        tensor = self.take_if_any(name, dtypes, packing)
        if tensor is None:
            raise WeightmillError(
                f"The checkpoint lacks {name}, which its {packing} weights need. Get a complete "
                "copy of it."
            )
        return tensor

    def take_if_any(self, name: str, dtypes: Collection[str], packing: str) -> Tensor | None:
        if (tensor := self.tensors.get(name)) is None:
            return None
        if tensor.dtype not in dtypes or not tensor.size:
            raise WeightmillError(
                f"{name} is {tensor.dtype} {list(tensor.shape)}, and {packing} weights have "
                f"{' or '.join(sorted(dtypes))} values there. Use the checkpoint that this one "
                "was quantised from."
            )
        self.taken.add(name)
        return tensor


def misfit(packing: str, *tensors: Tensor | None) -> WeightmillError:
    shapes = ", ".join(f"{each.name} {list(each.shape)}" for each in tensors if each is not None)
    return WeightmillError(
        f"These shapes are not those of one {packing} weight: {shapes}. Check the "
        "quantization_config in config.json, or get another copy of the checkpoint."
    )


def retyped(tensor: Tensor, dtype: str, shape: tuple[int, ...] | None = None) -> Tensor:
    """The first bytes of a stored tensor, as another type."""
    if not isinstance(tensor, Stored):
        raise WeightmillError(f"{tensor.name} is not contiguous. Save the model as safetensors.")
    cols = tensor.cols * NUMPY[tensor.dtype].itemsize // NUMPY[dtype].itemsize
    return replace(tensor, dtype=dtype, shape=shape or (*tensor.shape[:-1], cols))


def group_size(cols: int, groups: int, declared: object = None) -> int | None:
    """Of a row with so many groups. Only a declared size may leave the last one short."""
    if type(declared) is int and declared > 0 and -(-cols // declared) == groups:
        return declared
    return None if cols % groups else cols // groups
