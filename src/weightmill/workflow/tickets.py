"""What the plan tells the jobs that follow it."""

from dataclasses import dataclass

from weightmill.store.signatures import Signature


@dataclass(frozen=True)
class Ticket:
    """A part's job."""

    label: str
    key: str
    files_key: str  # of the files that the job makes in a folder target
    nbytes: int
    signatures: dict[str, Signature]  # of the source files that its key was taken from


@dataclass(frozen=True)
class Plan:
    key: str
    tickets: list[Ticket]
    signatures: dict[str, Signature]
    intact: dict[str, str]  # files of the old output that are as we published them: their SHA-256
    kept: dict[str, list[str]]  # by files_key, the batches whose files are all intact
    is_published: bool  # the old output is the new one
    reused: int
