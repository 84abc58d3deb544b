"""Digests of our own code, so that editing a step rebuilds what the step made."""

import ast
import os
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path

from blake3 import blake3

PACKAGE = Path(__file__).parent.parent
# These only word messages.
SHAPES_NO_BYTES = {"weightmill.errors", "weightmill.progress"}


@cache
def _source(name: str) -> bytes:
    return (PACKAGE / name).read_bytes()


def files_digest(names: Iterable[str]) -> str:
    """Of files named from the top of the package."""
    hasher = blake3()
    for name in sorted(names):
        hasher.update(f"{name} {len(_source(name))}\n".encode())
        hasher.update(_source(name))
    return hasher.hexdigest()


def imports(source: bytes) -> Iterator[str]:
    """Every dotted name that an import statement may mean as a module."""
    pending: list[ast.AST] = [ast.parse(source)]
    while pending:
        node = pending.pop()
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module:
            yield node.module
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        # Not ast.walk: no expression holds an import, and they are most of the nodes.
        pending += [each for each in ast.iter_child_nodes(node) if not isinstance(each, ast.expr)]


@cache
def _imported_by(name: str) -> list[str]:
    return list(imports(_source(name)))


@cache
def files_of(modules: tuple[str, ...]) -> tuple[str, ...]:
    """The modules, all that they import from this package, and the C of their kernels."""
    names: set[str] = set()
    pending = list(modules)
    while pending:
        module = pending.pop()
        if not module.startswith("weightmill.") or module in SHAPES_NO_BYTES:
            continue
        name = "/".join(module.split(".")[1:]) + ".py"
        path = PACKAGE / name
        if name in names or not path.is_file():
            continue
        names.add(name)
        pending += _imported_by(name)
        if path.with_suffix(".c").is_file():
            for pattern in (f"{path.stem}*.c", "*.h", "module.c"):
                names |= {str(file.relative_to(PACKAGE)) for file in path.parent.glob(pattern)}
    return tuple(sorted(names))


@cache
def package_digest(leaving_out: tuple[str, ...]) -> str:
    """Covers the whole package but for the named folders and files."""
    names = []
    for folder, inner, files in os.walk(PACKAGE):
        inner[:] = [name for name in inner if name not in (*leaving_out, "__pycache__")]
        place = folder[len(str(PACKAGE)) + 1 :]
        names += [
            os.path.join(place, name)
            for name in files
            if name.endswith((".py", ".c", ".h", ".txt")) and name not in leaving_out
        ]
    return files_digest(names)
