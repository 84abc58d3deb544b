"""Refusing a build that the disks cannot hold, before it starts."""

import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from weightmill.errors import WeightmillError
from weightmill.progress import human_size


def check_room(needs: Iterable[tuple[Path, int]]) -> None:
    """Each need is a folder, which may not exist yet, and the bytes that it will gain."""
    disks: dict[int, tuple[Path, int]] = {}
    for folder, count in needs:
        existing = next(path for path in (folder, *folder.parents) if path.exists())
        device = os.stat(existing).st_dev
        first, total = disks.get(device, (existing, 0))
        disks[device] = (first, total + count)
    for folder, needed in disks.values():
        free = shutil.disk_usage(folder).free
        if needed > free:
            raise WeightmillError(
                f"Too little disk at {folder}: {needed:,} bytes ({human_size(needed)}) needed, "
                f"{free:,} ({human_size(free)}) free. Make room (weightmill gc), move output_dir "
                "or cache_dir, or set keep_parts=false."
            )
