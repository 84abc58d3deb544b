"""Digests of our own code, so that editing a step rebuilds what the step made."""

import os
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path

from blake3 import blake3

PACKAGE = Path(__file__).parent.parent
TENSOR_CODE = ("tensors", "dtypes.py", "gguf_types.py")  # all that a recipe may use


def code_of(kinds: Iterable[type]) -> tuple[str, ...]:
    """The files and folders with the code of these classes."""
    names: set[str] = set()
    for kind in kinds:
        modules = [base.__module__ for base in kind.__mro__]
        if any(module.startswith("weightmill.tensors.") for module in modules):
            names.update(TENSOR_CODE)
        if modules[0].startswith("weightmill."):
            names.add("/".join(modules[0].split(".")[1:]) + ".py")
    return tuple(sorted(name for name in names if not name.startswith("tensors/")))


@cache
def code_digest(names: tuple[str, ...], leaving_out: tuple[str, ...] = ()) -> str:
    """Of files and folders named from the top of the package."""
    hasher = blake3()
    for name in sorted({file for each in names for file in _files(each, leaving_out)}):
        with open(f"{PACKAGE}/{name}", "rb") as file:
            source = file.read()
        hasher.update(f"{name} {len(source)}\n".encode() + source)
    return hasher.hexdigest()


def _files(name: str, leaving_out: tuple[str, ...]) -> Iterator[str]:
    if not (PACKAGE / name).is_dir():
        yield name
    for folder, inner, files in os.walk(PACKAGE / name):
        inner[:] = [each for each in inner if each not in (*leaving_out, "__pycache__")]
        place = folder[len(str(PACKAGE)) + 1 :]
        for file in files:
            if file.endswith((".py", ".c", ".h", ".txt")) and file not in leaving_out:
                yield os.path.join(place, file)
