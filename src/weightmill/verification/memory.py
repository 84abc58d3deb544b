"""How much memory verification may use."""

import os
from collections.abc import Iterator
from pathlib import Path

PROC = Path("/proc")
CGROUPS = Path("/sys/fs/cgroup")


def capacity() -> int:
    """The most that this process could ever have. Unlike `at_hand`, it does not drift."""
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min([physical, *(limit for limit, _ in _cgroups())])


def at_hand(allowed: int | None) -> int:
    """`allowed` if the user set it, or else what is free now."""
    if allowed is not None:
        return allowed
    free = [limit - used for limit, used in _cgroups()]
    if available := _counters(PROC / "meminfo").get("MemAvailable:"):
        free.append(available * 1024)
    return max(0, min([capacity(), *free]))


def _cgroups() -> Iterator[tuple[int, int]]:
    """The limit and the use of each group above this process. Page cache yields, so is no use."""
    for line in _text(PROC / "self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers:
            root, limit_file, used = CGROUPS, "memory.max", "anon"
        elif "memory" in controllers.split(","):
            root, limit_file, used = CGROUPS / "memory", "memory.limit_in_bytes", "total_rss"
        else:
            continue
        inner = Path(group.lstrip("/"))
        for folder in (inner, *inner.parents):
            limit = _text(root / folder / limit_file).strip()
            if limit.isdigit():
                yield int(limit), _counters(root / folder / "memory.stat").get(used, 0)


def _counters(path: Path) -> dict[str, int]:
    lines = (line.split() for line in _text(path).splitlines())
    return {words[0]: int(words[1]) for words in lines if len(words) > 1}


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:  # not Linux, or a container that hides the groups above its own
        return ""
