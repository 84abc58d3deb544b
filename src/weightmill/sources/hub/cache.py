"""huggingface_hub's cache, and what we note of a model beside its files there."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from weightmill.errors import WeightmillError
from weightmill.sources.checkpoints.checkpoint import HubOrigin
from weightmill.store.atomic import read_record, write_record
from weightmill.store.cache import Cache
from weightmill.store.digests import digest_of


def hub_cache() -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE).absolute()


def _user_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME", "~/.cache")).expanduser().absolute()


def repo_folder(repo: str) -> str:
    from huggingface_hub.file_download import repo_folder_name

    return repo_folder_name(repo_id=repo, repo_type="model")


def snapshot(origin: HubOrigin) -> Path:
    """The folder where the commit's files are, or will be."""
    return hub_cache() / repo_folder(origin.repo) / "snapshots" / origin.commit


@dataclass(frozen=True)
class Note:
    """A record that every project shares, and that goes when the model leaves the hub's cache.

    Where that cache is read-only, it is kept in the user's own.
    """

    repo: str
    subject: tuple[str, ...]

    @property
    def paths(self) -> tuple[Path, Path]:
        name = f"{self.subject[0]}-{digest_of(*self.subject)[:32]}"
        model, own = repo_folder(self.repo), _user_cache() / "weightmill"
        return hub_cache() / model / "weightmill" / name, own / model / name

    def read(self) -> Any:
        return next(filter(None, map(read_record, reversed(self.paths))), None)

    def write(self, value: Any) -> None:
        shared, own = self.paths
        try:
            try:
                write_record(shared, value, _made(shared).file_mode)
            except OSError:
                write_record(own, value, _made(own).file_mode)
            else:
                if os.path.exists(own):
                    own.unlink(missing_ok=True)
        except OSError as error:
            raise WeightmillError(
                f"{shared.parent} cannot be written: {error.strerror}. Make room, or set HF_HOME "
                "to a folder that can hold the hub's cache."
            ) from None

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Keeps other jobs from the same subject, where the cache can be written at all."""
        with ExitStack() as stack:
            with suppress(OSError):
                stack.enter_context(_made(self.paths[0]).alone_on(self.paths[0].name))
            yield


def _made(note: Path) -> Cache:
    """The note's folder, open to the same users as the one two above it whatever our umask."""
    root = note.parents[2]
    root.mkdir(parents=True, exist_ok=True)
    for folder in (note.parents[1], note.parent):
        Cache(root).folder(str(folder.relative_to(root)))
    return Cache(note.parent)
