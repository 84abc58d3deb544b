"""`weightmill reproduce`: rebuild what a provenance file describes, in an empty cache."""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from weightmill import __version__
from weightmill.cli.build import snakemake_command
from weightmill.cli.terminal import print_lines
from weightmill.configuration.values import CONFIG, locate
from weightmill.errors import WeightmillError
from weightmill.targets import REVISIONS, TARGETS
from weightmill.workflow.provenance import read_provenance

MOST_NAMES_SHOWN = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exits with 0 if the bytes are the same, 1 if they differ, and 2 on an error."
    parser.add_argument("provenance", type=Path, metavar="X.provenance.json")
    for role in REVISIONS:
        parser.add_argument(f"--{role}", metavar="PATH", help=f"the {role} input, if it was local")
    parser.add_argument("-j", "--jobs", type=int, default=os.cpu_count(), help="jobs at once")
    parser.add_argument(
        "--work-dir", metavar="FOLDER", help="where to make the temporary folder for the rebuild"
    )


def main(args: argparse.Namespace) -> int:
    recorded = read_provenance(args.provenance)
    rebuilt = _rebuild(recorded["target"], _settings(recorded, args), args)
    differences = list(_differences(recorded, rebuilt))
    if rebuilt["sha256"] == recorded["sha256"]:
        heading = f"Same bytes: {recorded['target']} has sha256 {rebuilt['sha256']}"
        print_lines([heading, *(["These differ, to no effect:", *differences] * bool(differences))])
        return 0
    print_lines(
        [
            f"Different bytes: {recorded['target']}",
            f"  recorded {recorded['sha256']}",
            f"  rebuilt  {rebuilt['sha256']}",
            *(differences or ["Every recorded input, setting and version is the same."]),
        ]
    )
    return 1


def _settings(recorded: Mapping[str, Any], args: argparse.Namespace) -> dict[str, Any]:
    """The file may come from anyone, so it chooses no path and only its target's own settings."""
    given = recorded["settings"]
    settings = {name: given.get(name) for name in TARGETS[recorded["target"]].settings}
    for role, revision in REVISIONS.items():
        origin, named = recorded["inputs"].get(role), getattr(args, role)
        if named is not None:
            settings[role] = locate(named, Path.cwd())
            if origin and settings[role] == origin["repo"]:
                settings[revision] = origin["commit"]
        elif origin and origin["kind"] == "hub":
            settings |= {role: origin["repo"], revision: origin["commit"]}
        elif origin and origin["kind"] == "local":
            raise WeightmillError(
                f"The {role} input was a local checkpoint, and provenance holds no path. Name it "
                f"with --{role} PATH."
            )
    return settings | {"keep_parts": False}


def _rebuild(target: str, settings: Mapping[str, Any], args: argparse.Namespace) -> dict[str, Any]:
    with TemporaryDirectory(prefix="weightmill-", dir=args.work_dir) as name:
        folder = Path(name).absolute()
        (folder / CONFIG).parent.mkdir()
        (folder / CONFIG).write_text(json.dumps(settings))
        command = snakemake_command([f"output/{target}", f"-j{args.jobs}", "--quiet", "all"])
        if subprocess.run(command, cwd=folder, stdout=sys.stderr).returncode != 0:
            raise WeightmillError(f"{target} could not be rebuilt, for the reason above.")
        return read_provenance(folder / "output" / f"{target}.provenance.json")


def _differences(recorded: Mapping[str, Any], rebuilt: Mapping[str, Any]) -> Iterator[str]:
    for role in REVISIONS:
        then, now = (each["inputs"].get(role) for each in (recorded, rebuilt))
        if then and now:
            for kind in ("files", "tensors"):
                yield from _changes(f"{role} {kind}", then[kind], now[kind])
        elif then or now:
            yield f"{role}: {'not used now' if then else 'not used then'}"
    yield from _changes("settings", recorded["settings"], rebuilt["settings"])
    yield from _changes("programs", recorded["tools"], rebuilt["tools"])
    if recorded["weightmill"] != __version__:
        yield f"weightmill: was {recorded['weightmill']}, and is {__version__}"


def _changes(label: str, then: Mapping[str, Any], now: Mapping[str, Any]) -> Iterator[str]:
    for change, names in (
        ("changed", [name for name in then if name in now and then[name] != now[name]]),
        ("missing", [name for name in then if name not in now]),
        ("new", [name for name in now if name not in then]),
    ):
        if names:
            hidden = len(names) - MOST_NAMES_SHOWN
            more = f" and {hidden:,} more" if hidden > 0 else ""
            yield f"{label} {change}: {', '.join(names[:MOST_NAMES_SHOWN])}{more}"
