"""`weightmill reproduce`: rebuild what a provenance file describes, in an empty cache."""

import argparse
import json
import os
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from weightmill import __version__
from weightmill.cli.display import Display
from weightmill.cli.launch import launch
from weightmill.cli.terminal import print_lines
from weightmill.configuration.values import CONFIG, absolute, locate
from weightmill.errors import WeightmillError
from weightmill.formats.gguf.imatrix import FILE_NAME
from weightmill.formats.provenance import read_provenance
from weightmill.settings import NO_NAME
from weightmill.store.checksums import SUMS, parse_checksums, sha256_of
from weightmill.targets import REVISIONS, TARGETS

MOST_NAMES_SHOWN = 10
FILES = {
    "imatrix": "the importance matrix, if there was one",
    "calibration": "the text from which to compute that matrix again",
    "evaluation": "the text on which a release was measured",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exits with 0 if the bytes are the same, 1 if they differ, and 2 on an error."
    parser.add_argument("provenance", type=Path, metavar="X.provenance.json")
    for role in REVISIONS:
        parser.add_argument(f"--{role}", metavar="PATH", help=f"the {role} input, if it was local")
    for role, meaning in FILES.items():
        parser.add_argument(f"--{role}", metavar="FILE", help=meaning)
    parser.add_argument("-j", "--jobs", type=int, default=os.cpu_count(), help="jobs at once")
    parser.add_argument(
        "--work-dir", metavar="FOLDER", help="where to make the temporary folder for the rebuild"
    )


def main(args: argparse.Namespace) -> int:
    recorded = read_provenance(args.provenance)
    target = recorded["target"]
    rebuilt = _rebuild(target, _settings(recorded, args), args)
    differences = list(_differences(recorded, rebuilt))
    # A release's card and table hold measured figures, which may vary with the processor.
    compared = "weights" if "weights" in recorded else "sha256"
    is_same = rebuilt.get(compared) == recorded[compared]
    if not is_same:
        lines = [
            f"Different bytes: {target}",
            f"  recorded {recorded['sha256']}",
            f"  rebuilt  {rebuilt['sha256']}",
            *(differences or ["Every recorded input, setting and version is the same."]),
        ]
    elif compared == "weights":
        lines = [f"Same bytes in each GGUF file of {target}. Measured figures are not compared."]
    else:
        lines = [f"Same bytes: {target} has sha256 {rebuilt['sha256']}"]
    if is_same and differences:
        lines += ["These differ, to no effect:", *differences]
    output = args.provenance.with_name(args.provenance.name.removesuffix(".provenance.json"))
    if output != args.provenance and (damaged := _damaged(output, recorded)):
        heading = f"Different bytes: {output} is not what its provenance records ({damaged})."
        is_rebuilt = "A rebuild gives the recorded bytes, so that copy is damaged or was replaced."
        lines = [heading, *([is_rebuilt] if is_same else lines)]
        is_same = False
    print_lines(lines)
    return 0 if is_same else 1


def _damaged(output: Path, recorded: Mapping[str, Any]) -> str | None:
    """What is wrong with the output that stands beside the provenance, if one does."""
    if output.is_file() and (found := sha256_of(output)) != recorded["sha256"]:
        return f"its sha256 is {found}"
    if not output.is_dir():
        return None
    files = recorded.get("weights")
    if not isinstance(files, dict):
        if not (output / SUMS).is_file() or sha256_of(output / SUMS) != recorded["sha256"]:
            return f"{SUMS} differs"
        files = parse_checksums((output / SUMS).read_bytes())
    for name, sha256 in files.items():
        if not (output / name).is_file() or sha256_of(output / name) != sha256:
            return f"{name} differs"
    return None


def _settings(recorded: Mapping[str, Any], args: argparse.Namespace) -> dict[str, Any]:
    """The file may come from anyone, so it chooses no path and only its target's own settings."""
    given = recorded["settings"]
    settings = {name: given.get(name) for name in (*TARGETS[recorded["target"]].settings, "accept")}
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
    if "model_name" in settings and "model_name" not in given:
        settings["model_name"] = NO_NAME  # The first release wrote no general.name.
    files = {role: absolute(name, Path.cwd()) for role in FILES if (name := getattr(args, role))}
    # A release holds the matrix that it was made with.
    shipped = args.provenance.with_name("release") / FILE_NAME
    if recorded["target"] == "release" and shipped.is_file() and "calibration" not in files:
        files.setdefault("imatrix", str(shipped.absolute()))
    for role in ("imatrix", "calibration"):
        if role in recorded["inputs"] and not files.keys() & {role, "calibration"}:
            raise WeightmillError(
                f"{recorded['target']} was made with a file for {role}, and provenance holds no "
                f"path. Name it with --{role} FILE."
            )
    return settings | files | {"keep_parts": False}


def _rebuild(target: str, settings: Mapping[str, Any], args: argparse.Namespace) -> dict[str, Any]:
    with TemporaryDirectory(prefix="weightmill-", dir=args.work_dir) as name:
        folder, display = Path(name).absolute(), Display(has_bar=sys.stderr.isatty())
        (folder / CONFIG).parent.mkdir()
        (folder / CONFIG).write_text(json.dumps(settings, ensure_ascii=False), "utf-8")
        outcome = launch(
            [f"output/{target}", f"-j{args.jobs}", f"--directory={folder}"],
            lambda new: display.show([e for e in new if e["kind"] not in ("note", "result")]),
            folder,
        )
        display.close()
        if outcome.status:
            causes = "\n".join(line.removeprefix("error: ") for line in outcome.errors)
            raise WeightmillError(f"{target} could not be rebuilt. {causes}")
        return read_provenance(folder / "output" / f"{target}.provenance.json")


def _differences(recorded: Mapping[str, Any], rebuilt: Mapping[str, Any]) -> Iterator[str]:
    for role in (*REVISIONS, *FILES):
        then, now = (each["inputs"].get(role) for each in (recorded, rebuilt))
        if then and now:
            for kind in ("files", "tensors"):
                yield from _changes(f"{role} {kind}", then[kind], now[kind])
        elif then or now:
            yield f"{role}: {'not used now' if then else 'not used then'}"
    settings = {name: rebuilt["settings"].get(name) for name in recorded["settings"]}
    yield from _changes("settings", recorded["settings"], settings)
    yield from _changes("files", recorded.get("weights", {}), rebuilt.get("weights", {}))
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
