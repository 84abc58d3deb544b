"""What the check of a source found, for the jobs that follow it."""

from dataclasses import dataclass

from weightmill.store.digests import Extent
from weightmill.store.signatures import Signature


@dataclass(frozen=True)
class Origin:
    """One input: the source, the adapter or the quantised checkpoint."""

    repo: str | None  # on the hub
    commit: str | None
    small_files: dict[str, str]  # the digest of each, by name
    paths: frozenset[str]  # of its shards
    downloads: list[str]  # names on the hub of the shards that are needed and not here yet
    is_example: bool


@dataclass(frozen=True)
class Inventory:
    origins: dict[str, Origin]  # by role
    extents: dict[str, list[Extent]]  # what is read of each file
    signatures: dict[str, Signature]  # of the local ones, when their headers were read
    watched: dict[str, str]
    batches: list[list[str]]  # the files that need hashing, a list per job
