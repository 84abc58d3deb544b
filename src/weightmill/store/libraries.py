"""The versions of installed libraries."""

from functools import cache


@cache
def version(package: str) -> str | None:
    from importlib import metadata  # which is slow to load, and which few jobs need

    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
