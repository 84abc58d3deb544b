"""What verification of a target would use. A change here makes a cached result stale."""

import ast
import os
import shutil
from functools import cache
from pathlib import Path

from weightmill.settings import Settings
from weightmill.store.libraries import version
from weightmill.targets import TARGETS
from weightmill.verification.memory import capacity


def available(target: str, settings: Settings) -> dict[str, str | None]:
    """An identity for each library and program, or None where it is not installed."""
    found = libraries(target)
    found.update({name: _program(name) for name in _declared(target, "PROGRAMS")})
    if "torch" in found:
        found["memory"] = str(settings.verify_memory or capacity())
    return found


def libraries(target: str) -> dict[str, str | None]:
    names = _declared(target, "LIBRARIES")
    # The source itself may be an adapter, so the settings don't tell whether PEFT is needed.
    return {name: version(name) for name in (*names, *(["peft"] if "torch" in names else []))}


def checks_module(target: str) -> str:
    return TARGETS[target].module.rpartition(".")[0] + ".verify"


def checks_file(target: str) -> Path:
    return Path(__file__).parents[2].joinpath(*checks_module(target).split(".")).with_suffix(".py")


@cache
def _declared(target: str, constant: str) -> tuple[str, ...]:
    """Read and not imported: every run asks, and the module's imports take most of a second."""
    for statement in ast.parse(checks_file(target).read_bytes()).body:
        match statement:
            case ast.Assign([ast.Name(name)], value) if name == constant:
                return tuple(ast.literal_eval(value))
    return ()


def _program(name: str) -> str | None:
    path = shutil.which(name)
    if path is None:
        return None
    status = os.stat(path)
    return f"{status.st_size}:{status.st_mtime_ns}"
