"""We remove only what we wrote. The plan asks before any work, and the link just before the end."""

import json
import os
from pathlib import Path
from typing import Any

from weightmill.errors import WeightmillError
from weightmill.settings import EXAMPLE
from weightmill.store.checksums import SUMS, parse_checksums
from weightmill.store.link import sha256_of
from weightmill.store.signatures import signature
from weightmill.targets import TARGETS
from weightmill.workflow.build import Request, beside
from weightmill.workflow.receipt import read_receipt, receipt_of

SNAKEMAKES = ".snakemake_timestamp"
MEANT_FOR_EDITING = ("README.md", "Modelfile")  # in a release
MOST_NAMES_SHOWN = 5
REMEDY = "Move it, or set another output_dir."


def check_replaceable(request: Request) -> None:
    check_ours(request)
    output = Path(request.path)
    was = _provenance(output).get("inputs", {}).get("source", {}) if output.exists() else {}
    is_example = request.settings.source == str(EXAMPLE)
    if is_example and was.get("kind", "example") != "example" and not request.force:
        raise WeightmillError(
            f"No source is set, so the embedded example would replace {request.shown}, which was "
            f"built from {was.get('repo') or 'a local checkpoint'}. Add --config source=..., or "
            "-f to build the example there."
        )


def check_ours(request: Request) -> None:
    output, shown = Path(request.path), request.shown
    if output.is_symlink():
        raise WeightmillError(
            f"{shown} is a symbolic link, which the build would replace. To build on another "
            "disk, set output_dir there, or make the whole output folder the link."
        )
    if not output.exists():
        return
    provenance = _provenance(output)
    if TARGETS[request.target].is_folder != output.is_dir():
        kind = "folder" if output.is_dir() else "file"
        raise WeightmillError(f"{shown} is a {kind} that weightmill did not write. {REMEDY}")
    if output.is_dir():
        _check_folder(request, provenance)
    elif not provenance and not _receipted(output):
        raise WeightmillError(f"{shown} is a file that weightmill did not write. {REMEDY}")


def _provenance(output: Path) -> dict[str, Any]:
    try:
        found = json.loads(beside(output, ".provenance.json").read_bytes())
        return dict(found) if found["provenance_version"] and found["target"] else {}
    except (OSError, ValueError, KeyError, TypeError):
        return {}


def _receipted(output: Path) -> list[str]:
    """The names on the receipt, if it is this output's and not that of one which stood here."""
    receipt = read_receipt(receipt_of(output))
    for name, was in receipt.signatures.items() if receipt else ():
        now = signature(output.parent / name)
        is_inside = name == output.name or name.startswith(f"{output.name}/")
        # Snakemake moves the mtime of a file target, and not those of a folder's files.
        compared = 3 if output.is_dir() else 2
        if receipt and is_inside and now and was and now[:compared] == was[:compared]:
            return receipt.names
    return []


def _check_folder(request: Request, provenance: dict[str, Any]) -> None:
    output, shown, sums = Path(request.path), request.shown, Path(request.path, SUMS)
    listed = {}
    if sums.is_file() and sha256_of(sums) == provenance.get("sha256"):
        listed = parse_checksums(sums.read_bytes()) | {SUMS: provenance["sha256"]}
    ours = {*listed, *(name.partition("/")[2] for name in _receipted(output))} - {""}
    folders = {str(parent) for name in ours if "/" in name for parent in Path(name).parents}
    foreign = []
    for folder, inner, files in os.walk(output):
        place = folder[len(str(output)) + 1 :]
        own = [name for name in inner if os.path.join(place, name) in folders]
        foreign += [os.path.join(place, name, "") for name in inner if name not in own]
        foreign += {os.path.join(place, name) for name in files} - ours - {SNAKEMAKES}
        inner[:] = own
    if foreign and not ours:
        raise WeightmillError(f"{shown} is a folder that weightmill did not write. {REMEDY}")
    if request.target == "release":
        present = [
            name for name in MEANT_FOR_EDITING if name in listed and (output / name).exists()
        ]
        edited = [name for name in present if sha256_of(output / name) != listed[name]]
        foreign += [f"your edits to {name}" for name in edited]
    if foreign:
        hidden = len(foreign) - MOST_NAMES_SHOWN
        names = ", ".join(sorted(foreign)[:MOST_NAMES_SHOWN])
        raise WeightmillError(
            f"Rebuilding {shown} would remove what weightmill did not write: {names}"
            f"{f' and {hidden} more' if hidden > 0 else ''}. Move that out of the folder, or set "
            "another output_dir."
        )
