"""Finished work that waits beside the output, where it outlives a killed run."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from weightmill.store.atomic import read_record, write_record
from weightmill.workflow.build import Build


@dataclass(frozen=True)
class Linked:
    """A whole output that is ready to be published."""

    path: Path | None  # None if the published one is already right
    files: dict[str, str]  # as in `Receipt`
    batches: dict[str, list[str]] = field(default_factory=dict)
    tools: dict[str, str] = field(default_factory=dict)  # other programs that shaped its bytes


def _stamp(path: Path) -> list[int]:
    # No ctime, which a hard link changes.
    status = os.stat(path)
    return [status.st_size, status.st_mtime_ns]


def record_files(build: Build, files_key: str, files: dict[str, str]) -> None:
    folder = build.staging / files_key
    record = {name: [sha256, _stamp(folder / name)] for name, sha256 in files.items()}
    write_record(build.staging / f"{files_key}.json", record)


def staged_files(build: Build, files_key: str) -> dict[str, str] | None:
    """The SHA-256 of each file of a batch, if all are there as their job left them."""
    record = read_record(build.staging / f"{files_key}.json")
    folder = build.staging / files_key
    try:
        if record is None or any(_stamp(folder / name) != record[name][1] for name in record):
            return None
    except OSError:
        return None
    return {name: sha256 for name, (sha256, _) in record.items()}
