"""The tensors of one weight file, in either format."""

from collections.abc import Mapping
from typing import BinaryIO, NamedTuple

from weightmill.sources.checkpoints.names import is_pickle
from weightmill.sources.checkpoints.pickles import read_pickle
from weightmill.sources.checkpoints.safetensors import read_safetensors
from weightmill.sources.checkpoints.samples import read_samples
from weightmill.tensors.recipes.tensor import Tensor


class Header(NamedTuple):
    tensors: Mapping[str, Tensor]
    file_size: int
    samples: Mapping[str, bytes]
    is_from_mlx: bool


Headers = dict[str, Header]  # by shard


def read_shard(file: BinaryIO, size: int, label: str, path: str) -> Header:
    """The tensors of the file that is, or will be, at `path`."""
    tensors: Mapping[str, Tensor]
    if is_pickle(path):
        tensors, metadata = read_pickle(file, size, label, path), None
    else:
        tensors, metadata = read_safetensors(file, size, label, path)
    is_from_mlx = isinstance(metadata, dict) and metadata.get("format") == "mlx"
    return Header(tensors, size, read_samples(file, tensors), is_from_mlx)
