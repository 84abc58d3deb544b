"""`weightmill reproduce`: rebuild what a provenance file describes, in an empty cache."""

import argparse
import os
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import yaml

from weightmill import __version__
from weightmill.cli.display import Display
from weightmill.cli.launch import launch
from weightmill.cli.terminal import print_lines
from weightmill.configuration.values import CONFIG, absolute, locate
from weightmill.errors import WeightmillError
from weightmill.formats.provenance import read_provenance
from weightmill.losses import LOSSES
from weightmill.release.shipped import shipped_settings
from weightmill.settings import NO_EVALUATION, NO_NAME
from weightmill.store.checksums import SUMS, parse_checksums, sha256_of
from weightmill.targets import REVISIONS, TARGETS

MOST_NAMES_SHOWN = 10
INSIDE = "provenance.json"  # the copy in a release's folder
FILES = {
    "imatrix": "the importance matrix, if there was one",
    "calibration": "output/calibration, or the text on which to measure it or the matrix again",
    "chat_template": "the Jinja file that took the place of the source's template",
    "card": "the Markdown file that led the model card",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exits with 0 if the bytes are the same, 1 if they differ, and 2 on an error."
    parser.add_argument("provenance", type=Path, help="X.provenance.json, or a release's folder")
    for role in REVISIONS:
        parser.add_argument(f"--{role}", metavar="PATH", help=f"the {role} input, if it was local")
    for role, meaning in FILES.items():
        parser.add_argument(_flag(role), metavar="PATH", help=meaning)
    parser.add_argument("--evaluation", metavar="FILE", help="not needed: no figure is compared")
    parser.add_argument("-j", "--jobs", type=int, default=os.cpu_count(), help="jobs at once")
    parser.add_argument(
        "--work-dir", metavar="FOLDER", help="where to make the temporary folder for the rebuild"
    )


def _flag(role: str) -> str:
    return f"--{role.replace('_', '-')}"


def main(args: argparse.Namespace) -> int:
    path, output = _places(args.provenance)
    recorded = read_provenance(path)
    target = recorded["target"]
    with TemporaryDirectory(prefix="weightmill-", dir=args.work_dir) as name:
        folder = Path(name).absolute()
        settings = _settings(recorded, args) | _files(recorded, args, output, folder)
        rebuilt = _rebuild(target, settings, folder, args.jobs)
    differences = list(_differences(recorded, rebuilt))
    # A release's card and table hold measured figures, which may vary with the processor.
    compared = "weights" if "weights" in recorded else "sha256"
    is_same = rebuilt.get(compared) == recorded[compared]
    if not is_same:
        sums = [f"  recorded {recorded.get('sha256')}", f"  rebuilt  {rebuilt['sha256']}"]
        lines = [
            f"Different bytes: {target}",
            *(sums if compared == "sha256" else ()),
            *(differences or ["Every recorded input, setting and version is the same."]),
        ]
    elif compared == "weights":
        lines = [f"Same bytes in each GGUF file of {target}. Measured figures are not compared."]
    else:
        lines = [f"Same bytes: {target} has sha256 {rebuilt['sha256']}"]
    if is_same and differences:
        lines += ["These differ, to no effect:", *differences]
    if output != path and (damaged := _damaged(output, recorded)):
        heading = f"Different bytes: {output} is not what its provenance records ({damaged})."
        is_rebuilt = "A rebuild gives the recorded bytes, so that copy is damaged or was replaced."
        lines = [heading, *([is_rebuilt] if is_same else lines)]
        is_same = False
    print_lines(lines)
    return 0 if is_same else 1


def _places(given: Path) -> tuple[Path, Path]:
    """The provenance, and the output that it describes, which may be absent."""
    if given.is_dir():
        inside = given / INSIDE
        return inside if inside.exists() else Path(f"{given.absolute()}.{INSIDE}"), given
    if given.name == INSIDE:
        return given, given.parent
    return given, given.with_name(given.name.removesuffix(f".{INSIDE}"))


def _damaged(output: Path, recorded: Mapping[str, Any]) -> str | None:
    """What is wrong with the output that stands beside the provenance, if one does."""
    if output.is_file() and (found := sha256_of(output)) != recorded.get("sha256"):
        return f"its sha256 is {found}"
    if not output.is_dir():
        return None
    files = recorded.get("weights")
    if not isinstance(files, dict):
        if not (output / SUMS).is_file() or sha256_of(output / SUMS) != recorded["sha256"]:
            return f"{SUMS} differs"
        files = parse_checksums((output / SUMS).read_bytes())
    for name, sha256 in files.items():
        if "sha256" not in recorded and not (output / name).exists():
            continue  # People download the one type that they want.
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
    if "accept" not in given:
        settings["accept"] = list(LOSSES)  # Releases that recorded none refused none of them.
    if recorded["target"] == "release":
        settings |= {"evaluation": NO_EVALUATION, "max_kl": None, "device": None}
    return settings | {"keep_parts": False}


def _files(
    recorded: Mapping[str, Any], args: argparse.Namespace, output: Path, scratch: Path
) -> dict[str, str]:
    files = {role: absolute(name, Path.cwd()) for role in FILES if (name := getattr(args, role))}
    has_text = "calibration" in files and not os.path.isdir(files["calibration"])
    if recorded["target"] == "release" and output.is_dir():
        held = shipped_settings(output, scratch).items()
        used = {role: path for role, path in held if role in recorded["inputs"]}
        files = {role: used[role] for role in used if role != "imatrix" or not has_text} | files
    for role in FILES:
        if (
            role in recorded["inputs"]
            and role not in files
            and not (role == "imatrix" and has_text)
        ):
            raise WeightmillError(
                f"{recorded['target']} was made with a file for {role}, and provenance holds no "
                f"path. Name it with {_flag(role)} PATH."
            )
    return files


def _rebuild(target: str, settings: Mapping[str, Any], folder: Path, jobs: int) -> dict[str, Any]:
    display = Display(has_bar=sys.stderr.isatty())
    (folder / CONFIG).parent.mkdir()
    (folder / CONFIG).write_text(yaml.safe_dump(dict(settings)), "utf-8")
    outcome = launch(
        [f"output/{target}", f"-j{jobs}", f"--directory={folder}"],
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
        if role == "card" and "weights" in recorded:
            continue  # The files hold only its front matter, which a download gives back.
        then, now = (each["inputs"].get(role) for each in (recorded, rebuilt))
        if then and now:
            for kind in ("files", "tensors"):
                yield from _changes(f"{role} {kind}", then[kind], now[kind])
        elif then or now:
            yield f"{role}: {'not used now' if then else 'not used then'}"
    given = {k: v for k, v in recorded["settings"].items() if k not in ("max_kl", "device")}
    yield from _changes("settings", given, {name: rebuilt["settings"].get(name) for name in given})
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
