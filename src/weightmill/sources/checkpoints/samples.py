"""The few values that planning needs, which are read with the headers.

bitsandbytes and compressed-tensors keep a weight's shape in a tiny tensor. On the hub each costs a
request, so one is read for all the modules that differ only in their numbers.
"""

import re
from collections.abc import Mapping
from typing import BinaryIO

from weightmill.errors import WeightmillError
from weightmill.tensors.recipes.tensor import Stored, Tensor

MAX_SAMPLE_BYTES = 4096

_ENDINGS = ("bitsandbytes__nf4", "bitsandbytes__fp4", ".weight_shape", ".weight_format")
_NUMBERS = re.compile(r"(?<=\.)\d+(?=\.)")


def read_samples(file: BinaryIO, tensors: Mapping[str, Tensor]) -> dict[str, bytes]:
    """The bytes of the first such tensor of each kind, by its name."""
    samples, kinds = {}, set()
    for name in [name for name in tensors if name.endswith(_ENDINGS)]:
        tensor, kind = tensors[name], kind_of(name, tensors)
        if kind not in kinds and isinstance(tensor, Stored) and tensor.nbytes <= MAX_SAMPLE_BYTES:
            file.seek(tensor.offset)
            samples[name] = file.read(tensor.nbytes)
            kinds.add(kind)
    return samples


def by_kind(samples: Mapping[str, bytes], tensors: Mapping[str, Tensor]) -> dict[str, bytes]:
    return {kind_of(name, tensors): data for name, data in samples.items()}


def sample_of(name: str, tensors: Mapping[str, Tensor], kinds: Mapping[str, bytes]) -> bytes:
    """The bytes of this tensor, or of one of its kind."""
    if (kind := kind_of(name, tensors)) in kinds:
        return kinds[kind]
    if tensors[name].nbytes > MAX_SAMPLE_BYTES:
        raise WeightmillError(f"{name} is too large for a note on a weight. Use another copy.")
    return tensors[name].load().tobytes()


def kind_of(name: str, tensors: Mapping[str, Tensor]) -> str:
    """A name without its numbers, with the shape of the packed weight beside it."""
    stem = name.partition(".quant_state.")[0].removesuffix("_shape").removesuffix("_format")
    weight = tensors.get(f"{stem}_packed") or tensors.get(stem)
    return f"{_NUMBERS.sub('', name)} {weight and weight.shape}"
