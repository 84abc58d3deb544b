"""Copies of the project, and virtual environments that borrow this one's libraries."""

import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
from importlib.metadata import distribution
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from support import ROOT, run

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
# pip may find nothing but what a test hands it.
OFFLINE = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": ""}


def closure(requirements):
    """The installed distributions that these requirements need, by name."""
    found, seen = {}, set()
    pending = [Requirement(text) for text in requirements]
    while pending:
        requirement = pending.pop()
        name = canonicalize_name(requirement.name)
        found[name] = distribution(name)
        for extra in {"", *requirement.extras}:
            if (name, extra) not in seen:
                seen.add((name, extra))
                needs = map(Requirement, found[name].requires or ())
                pending += [n for n in needs if not n.marker or n.marker.evaluate({"extra": extra})]
    return found


def copy_project(folder):
    """What a clone would hold if the work tree were committed."""
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(command, cwd=ROOT, text=True).split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    return folder


def bare_environment(folder):
    """A virtual environment that sees pip, setuptools and the plain dependencies: no extras."""
    venv.create(folder, symlinks=True)
    # pip never uninstalls what lies outside an environment.
    borrowed = folder.with_name(f"{folder.name}-libraries")
    borrowed.mkdir()
    for library in closure([*PROJECT["dependencies"], "pip", "setuptools"]).values():
        for entry in {file.parts[0] for file in library.files} - {"..", "__pycache__"}:
            if not (borrowed / entry).is_symlink():
                (borrowed / entry).symlink_to(library.locate_file(entry))
    packages = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    (packages / "borrowed.pth").write_text(f"{borrowed}\n")
    return folder


def install(folder, requirement, env=None):
    """The `weightmill` program of a new bare environment with `requirement` installed."""
    programs = bare_environment(folder) / "bin"
    pip = [programs / "python", "-m", "pip", "install", "--no-build-isolation", requirement]
    run(pip, env=OFFLINE | (env or {}), cwd=folder)
    return programs / "weightmill"


def kernels_of(python):
    code = "from weightmill.tensors.kernels.backend import active; print(active())"
    return run([python, "-c", code], cwd=Path(sys.prefix)).text.strip()
