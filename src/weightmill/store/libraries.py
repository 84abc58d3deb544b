"""The versions of installed libraries."""

from functools import cache
from importlib import metadata


@cache
def version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
