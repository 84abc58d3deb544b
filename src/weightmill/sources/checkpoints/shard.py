"""The tensors of one weight file, in either format, under their module names."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import BinaryIO, NamedTuple

from weightmill.errors import WeightmillError
from weightmill.sources.checkpoints.names import is_pickle
from weightmill.sources.checkpoints.pickles import read_pickle
from weightmill.sources.checkpoints.safetensors import read_safetensors
from weightmill.tensors.recipes.tensor import Tensor


class Header(NamedTuple):
    tensors: Mapping[str, Tensor]
    file_size: int


Headers = dict[str, Header]  # by shard

# What DataParallel and torch.compile add to names. A single block may have been compiled.
_WRAPPER = re.compile(r"^(module\.|_orig_mod\.)+|(?<=\.)_orig_mod\.")


def read_shard(file: BinaryIO, size: int, label: str, path: str) -> Header:
    """The tensors of the file that is, or will be, at `path`."""
    tensors: Mapping[str, Tensor]
    tensors = (read_pickle if is_pickle(path) else read_safetensors)(file, size, label, path)
    if not has_wrappers(tensors):
        return Header(tensors, size)
    renamed: dict[str, Tensor] = {}
    for name, tensor in tensors.items():
        plain = unwrapped(name)
        if plain in renamed:
            raise WeightmillError(f"{label} holds {plain} twice, once as {name}. Remove one.")
        renamed[plain] = replace(tensor, name=plain)
    return Header(renamed, size)


def has_wrappers(named: Mapping[str, object]) -> bool:
    """A quick look at all names at once, since nearly every checkpoint has none."""
    names = "\n" + "\n".join(named)
    return "\nmodule." in names or "_orig_mod." in names


def unwrapped(name: str) -> str:
    return _WRAPPER.sub("", name)
