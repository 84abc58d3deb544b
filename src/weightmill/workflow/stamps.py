"""How Snakemake learns what is stale, with no rerun trigger, none of its records and no clock.

A rule whose result may be stale has a stamp among its inputs, which the rule `stamp` makes from a
small file with the reason. Both are dated 1970. A stale result's reason is a second newer than its
stamp, so Snakemake makes the stamp again, and with it all that follows.
"""

import os
from pathlib import Path

from weightmill.store.atomic import write_bytes

OLD, NEWER = 1, 2


def stamp(path: Path, reason: str) -> None:
    """No reason means current. Snakemake lists a folder once, so each has its own."""
    cause = path.with_name("reason")
    path.parent.mkdir(parents=True, exist_ok=True)
    for file, date in ((path, OLD), (cause, NEWER if reason else OLD)):
        if reason or not file.exists() or file.stat().st_mtime != date:
            # Snakemake passes over a newer input whose content it has seen.
            write_bytes(file, f"{reason}\n{os.urandom(8).hex()}\n".encode(errors="replace"))
            os.utime(file, (date, date))
