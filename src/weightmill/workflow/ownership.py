"""We remove only what we wrote. The plan asks before any work, and the link just before the end."""

import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from weightmill.errors import WeightmillError, warn
from weightmill.settings import EXAMPLE
from weightmill.store.atomic import remove
from weightmill.store.blobs import Seal
from weightmill.store.checksums import SUMS, parse_checksums, sha256_of
from weightmill.store.signatures import signature
from weightmill.workflow.build import Build, beside
from weightmill.workflow.manifest import read_manifest

TIMESTAMP = ".snakemake_timestamp"
SIDECARS = (".provenance.json", ".sha256")
WEIGHTS = (".safetensors", ".gguf", ".bin", ".blob")
MOST_NAMES_SHOWN = 5
REMEDY = "Move it, or set another output_dir."


def check_replaceable(build: Build) -> None:
    check_ours(build)
    request = build.request
    if request.settings.source != str(EXAMPLE) or request.force or not build.output.exists():
        return
    was = _provenance(build.output).get("inputs", {}).get("source", {})
    if was.get("kind", "example") != "example":
        raise WeightmillError(
            f"No source is set, so the embedded example would replace {request.shown}, which was "
            f"built from {was.get('repo') or 'a local checkpoint'}. Add --config source=..., or "
            "-f to build the example there."
        )


def check_ours(build: Build) -> None:
    output, shown = build.output, build.request.shown
    if output.is_symlink():
        raise WeightmillError(
            f"{shown} is a symbolic link, which the build would replace. To build on another "
            "disk, set output_dir there, or make the whole output folder the link."
        )
    if not output.exists():
        return
    provenance, seals = _provenance(output), _seals(build)
    if build.target.is_folder and output.is_dir():
        _check_folder(build, provenance, seals)
    elif build.target.is_folder or output.is_dir() or not (provenance or seals):
        kind = "folder" if output.is_dir() else "file"
        raise WeightmillError(f"{shown} is a {kind} that weightmill did not write. {REMEDY}")


def _provenance(output: Path) -> dict[str, Any]:
    try:
        found = json.loads(beside(output, ".provenance.json").read_bytes())
        return dict(found) if found["provenance_version"] and found["target"] else {}
    except (OSError, ValueError, KeyError, TypeError):
        return {}


def _seals(build: Build) -> dict[str, Seal]:
    """The manifest's files, if it is this output's and not that of one which stood here."""
    manifest, name = read_manifest(build), build.output.name
    files = manifest.files.items() if manifest else ()
    seals = {path: seal for path, seal in files if path.partition("/")[0] == name}
    compared = 3 if build.target.is_folder else 2  # Snakemake moves the mtime of a file target.
    for path, seal in seals.items():
        if (signature(build.output.parent / path) or [])[:compared] == seal.signature[:compared]:
            return {path.removeprefix(build.inside): seal for path, seal in seals.items()}
    return {}


def _check_folder(build: Build, provenance: Mapping[str, Any], seals: Mapping[str, Seal]) -> None:
    output, shown = build.output, build.request.shown
    ours = {name: seal.sha256 for name, seal in seals.items()}
    if (output / SUMS).is_file() and sha256_of(output / SUMS) == provenance.get("sha256"):
        ours = parse_checksums((output / SUMS).read_bytes()) | {SUMS: provenance["sha256"]}
    folders = {f"{parent}/" for name in ours for parent in Path(name).parents}
    added = [name for name in _names(output) if name not in ours and name not in folders]
    added = [name for name in added if f"{Path(name).parent}/" in folders or "/" not in name[:-1]]
    if added and not ours:
        raise WeightmillError(f"{shown} is a folder that weightmill did not write. {REMEDY}")
    if added:
        raise WeightmillError(
            f"Rebuilding {shown} would remove what weightmill did not write: {_some(added)}. Move "
            "that out of the folder, or set another output_dir."
        )
    if build.request.force:
        return
    edited = [name for name in ours if _is_edited(output / name, ours[name], seals.get(name))]
    if edited:
        raise WeightmillError(
            f"Rebuilding {shown} would lose your edits to {_some(edited)}. Move those out of the "
            "folder, set another output_dir, or add -f to replace them."
        )


def _is_edited(path: Path, sha256: str, seal: Seal | None) -> bool:
    """Damage is mended: bytes that changed under their old mtime, or in place among weights."""
    now, was = signature(path), seal.signature if seal and seal.sha256 == sha256 else None
    if now is None or path.name == SUMS or (was and now[1:3] == was[1:3]):
        return False
    if path.name.endswith(WEIGHTS) and (was is None or (now[0] == was[0] and now[1] <= was[1])):
        return False
    return sha256_of(path) != sha256


def _names(folder: Path) -> Iterator[str]:
    """All that a folder holds. The names of folders end with a slash."""
    for place, inner, files in os.walk(folder):
        start = os.path.join(place, "")[len(str(folder)) + 1 :]
        yield from (f"{start}{name}/" for name in inner)
        yield from (start + name for name in files if name != TIMESTAMP)


def _some(names: list[str]) -> str:
    hidden = len(names) - MOST_NAMES_SHOWN
    return ", ".join(sorted(names)[:MOST_NAMES_SHOWN]) + f" and {hidden} more" * (hidden > 0)


def set_aside(build: Build) -> None:
    """Leave a link in the old output's place, so that the link is all that Snakemake removes."""
    output, previous = build.output, build.steps / "previous"
    held = _contents(output)
    check_replaceable(build)
    if not output.exists():
        return
    previous.mkdir()
    (previous / "held.json").write_text(json.dumps(held))
    for ending in SIDECARS:
        with suppress(OSError):
            os.link(beside(output, ending), previous / (output.name + ending))
    output.rename(previous / output.name)
    output.symlink_to(os.path.join(build.steps.name, previous.name, output.name))


def keep_late_files(build: Build, new: Path) -> None:
    """Copy into the new folder what was written in the old one since the link looked at it."""
    old = build.steps / "previous" / build.output.name
    if not old.is_dir():
        return
    held = json.loads(old.with_name("held.json").read_bytes())
    for name, now in _contents(old).items():
        place = new / name
        if held.get(name) == now or (place.exists() and place.samefile(old / name)):
            continue
        place = beside(place, ".yours") if place.exists() else place
        place.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(old / name, place, follow_symlinks=False)
        shown = f"{build.request.shown}/{place.relative_to(new)}"
        warn(f"{name} was written while its folder was being replaced. It is kept as {shown}.")


def restore(build: Build) -> None:
    """Put back an output that was set aside by a run which then published nothing."""
    output, previous = build.output, build.steps / "previous"
    if not previous.exists():
        return
    if output.is_symlink() and output.resolve() == (previous / output.name).resolve():
        output.unlink()
    if not os.path.lexists(output):
        for ending in (*SIDECARS, ""):
            with suppress(FileNotFoundError):
                os.replace(previous / (output.name + ending), beside(output, ending))
    remove(previous)


def _contents(folder: Path) -> dict[str, list[int]]:
    files = (name for name in _names(folder) if not name.endswith("/"))
    return {name: (signature(folder / name) or [])[:3] for name in files}
