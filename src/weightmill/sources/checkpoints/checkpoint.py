"""An opened checkpoint: its headers and small files have been read, and none of its weights."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from weightmill.errors import Problems, WeightmillError
from weightmill.sources.checkpoints.files import read_json
from weightmill.sources.checkpoints.names import PARAMS
from weightmill.tensors.recipes.tensor import Tensor


@dataclass(frozen=True)
class HubOrigin:
    repo: str
    commit: str


@dataclass(frozen=True)
class Checkpoint:
    label: str  # what the user called it, for messages only
    folder: Path
    config: Mapping[str, Any]  # config.json, or empty
    tensors: Mapping[str, Tensor]  # as saved, under plain names: nothing is widened or merged
    shards: Mapping[str, tuple[str, ...]]  # file name inside the folder -> its tensors
    companions: Mapping[str, Path]  # config, index, tokenizer and such files, by name
    # Files and folders whose change calls for a new look at this checkpoint.
    watched: tuple[Path, ...]
    hub: HubOrigin | None = None
    # Paths that tensors name and that are still to be downloaded -> their names on the hub.
    remote: Mapping[str, str] = field(default_factory=dict)
    pap: Path | None = None  # set when the source is a .pap file, which `tensors` then omits
    shard_sizes: Mapping[str, int] = field(default_factory=dict)  # of the files, in bytes
    # Shards that hold other names than `shards` lists, such as a second copy of a tensor.
    shadowing: frozenset[str] = frozenset()
    listing: frozenset[str] = frozenset()  # the names of all files beside the weights
    # Files may be lacking because the hub was unreachable, so the next run must look again.
    provisional: bool = False
    # Of a file that is its own config and tokenizer: the digest of all that is not its tensors.
    header_digest: str | None = None
    is_from_mlx: bool = False  # as its headers say
    samples: Mapping[str, bytes] = field(default_factory=dict)  # see samples.py
    # What the files hold beside these tensors, such as a value head: a name of each kind.
    left_out: Mapping[str, str] = field(default_factory=dict)

    def document(self, name: str) -> dict[str, Any]:
        """The JSON object in one of the companions, or an empty one if there is no such file."""
        return read_json(self.companions[name]) if name in self.companions else {}


def is_consolidated(checkpoint: Checkpoint) -> bool:
    """Whether the weights are in Mistral's own layout, even beside a config.json."""
    has_its_names = not checkpoint.config or "tok_embeddings.weight" in checkpoint.tensors
    return has_its_names and PARAMS in checkpoint.companions


class DamagedShards(WeightmillError):
    """The weights cannot be read, but the config and the tokenizer can still be checked."""

    def __init__(self, message: str, problems: Problems, small_files: Checkpoint) -> None:
        super().__init__(message)
        self.problems = problems  # for the catcher to add to
        self.small_files = small_files  # a checkpoint without tensors
