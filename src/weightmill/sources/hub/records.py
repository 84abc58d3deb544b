"""What was read by range of a shard that is still on the hub.

No hash vouches for part of a file. So a record is asked for again after any refusal, and is held
to the file once that has been downloaded.
"""

import base64
import os
import zlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from weightmill.errors import WeightmillError
from weightmill.sources.checkpoints.checkpoint import HubOrigin
from weightmill.sources.hub.cache import Note


@dataclass
class Record:
    size: int = 0  # of the whole file
    ranges: dict[tuple[int, int], bytes] = field(default_factory=dict)  # by start and length
    is_doubted: bool = False


def record_note(origin: HubOrigin, name: str) -> Note:
    return Note(origin.repo, ("header", origin.commit, name))


def read_ranges(origin: HubOrigin, name: str) -> Record | None:
    if (saved := record_note(origin, name).read()) is None:
        return None
    ranges = {
        (start, length): zlib.decompress(base64.b64decode(text))
        for start, length, text in saved["ranges"]
    }
    return Record(saved["size"], ranges, saved["is_doubted"])


def write_ranges(origin: HubOrigin, name: str, record: Record) -> None:
    ranges = [
        [*span, base64.b64encode(zlib.compress(data)).decode()]
        for span, data in record.ranges.items()
    ]
    record_note(origin, name).write({"size": record.size, "ranges": ranges, "is_doubted": False})


def doubt(origin: HubOrigin, names: Iterable[str]) -> None:
    """Have the next opening ask the hub for these headers again."""
    for name in names:
        note = record_note(origin, name)
        if (saved := note.read()) and not saved["is_doubted"]:
            note.write(saved | {"is_doubted": True})


def disproofs(origin: HubOrigin) -> tuple[Path, ...]:
    """Files that change when a header proves wrong, and with it all that was planned from it."""
    return _disproof(origin).paths


def hold_to_file(origin: HubOrigin, name: str, path: Path) -> None:
    """The record stays, so that every plan which was made from it is stopped here."""
    if (record := read_ranges(origin, name)) is None:
        return
    with open(path, "rb") as file:
        if os.fstat(file.fileno()).st_size == record.size and all(
            os.pread(file.fileno(), length, start) == data
            for (start, length), data in record.ranges.items()
        ):
            return
    doubt(origin, [name])
    _disproof(origin).write(name)
    raise WeightmillError(
        f"The header that the hub first sent for {name} of {origin.repo} is not that of the file, "
        "which is now downloaded and has the hub's hash. Run again."
    )


def _disproof(origin: HubOrigin) -> Note:
    return Note(origin.repo, ("disproof", origin.commit))
