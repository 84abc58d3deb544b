"""Digests of our own code, so that editing a step rebuilds what the step made."""

import os
import re
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from blake3 import blake3

PACKAGE = Path(__file__).parent.parent
IMPORT = re.compile(rb"^\s*from (weightmill[\w.]*) import \(?\s*(\w+)", re.MULTILINE)
# These only word messages.
SHAPES_NO_BYTES = {"weightmill.errors", "weightmill.progress"}


def _file(module: str) -> Path:
    return PACKAGE.joinpath(*module.split(".")[1:]).with_suffix(".py")


@cache
def _source(path: Path) -> bytes:
    return path.read_bytes()


def _digest(paths: Iterable[Path]) -> str:
    hasher = blake3()
    for path in sorted(paths):
        hasher.update(f"{path.relative_to(PACKAGE)} {len(_source(path))}\n".encode())
        hasher.update(_source(path))
    return hasher.hexdigest()


@cache
def steps_digest(modules: tuple[str, ...]) -> str:
    """Covers the modules, all that they import from this package, and the C of their kernels."""
    files: set[Path] = set()
    pending = [module for module in modules if module.startswith("weightmill.")]
    while pending:
        module = pending.pop()
        path = _file(module)
        if module in SHAPES_NO_BYTES or path in files or not path.is_file():
            continue
        files.add(path)
        for package, name in IMPORT.findall(_source(path)):
            pending += [package.decode(), f"{package.decode()}.{name.decode()}"]
        if path.with_suffix(".c").is_file():
            files |= {path.with_suffix(".c"), *path.parent.glob("*.h")}
            files |= set(path.parent.glob("module.c"))
    return _digest(files)


@cache
def package_digest(leaving_out: tuple[str, ...]) -> str:
    """Covers the whole package but for the named subpackages."""
    files = []
    for folder, inner, names in os.walk(PACKAGE):
        inner[:] = [name for name in inner if name not in (*leaving_out, "__pycache__")]
        files += [Path(folder, name) for name in names if name.endswith((".py", ".c", ".h"))]
    return _digest(files)
