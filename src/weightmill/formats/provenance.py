"""`<target>.provenance.json`: what an output was made from. It holds no path, host or time."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from blake3 import blake3

from weightmill import __version__
from weightmill.errors import WeightmillError
from weightmill.settings import EXAMPLE, Settings
from weightmill.store.blueprint import WHOLE, Span
from weightmill.store.checksums import SUMS
from weightmill.store.digests import digest_of_file
from weightmill.targets import TARGETS, Target

if TYPE_CHECKING:
    from weightmill.sources.checkpoints.checkpoint import Checkpoint

VERSION = 1
FIELDS: dict[str, type] = dict.fromkeys(("target", "sha256", "weightmill"), str)
FIELDS |= dict.fromkeys(("settings", "tools", "inputs"), dict)
INPUT_FIELDS = {
    "kind": str,
    "repo": str | None,
    "commit": str | None,
    "files": dict,
    "tensors": dict,
}


def describe_inputs(
    opened: Mapping[str, "Checkpoint"], names: Mapping[Span, str], digests: Mapping[Span, str]
) -> dict[str, Any]:
    role_of = {
        str(checkpoint.folder / name): role
        for role, checkpoint in opened.items()
        for name in checkpoint.shards
    }
    tensors: dict[str, dict[str, str]] = {role: {} for role in opened}
    for span, name in names.items():
        found = tensors[role_of.get(span.path, "source")]
        # Per-expert files give their tensors the same names.
        found[f"{Path(span.path).name}:{name}" if name in found else name] = digests[span]
    inputs = {}
    for role, checkpoint in opened.items():
        hub, small = checkpoint.hub, checkpoint.companions.items()
        files = {name: digest_of_file(path) for name, path in small}
        if checkpoint.header_digest:
            files["header"] = checkpoint.header_digest
        content = {"files": files, "tensors": tensors[role]}
        inputs[role] = {
            "kind": "hub" if hub else "example" if checkpoint.folder == EXAMPLE else "local",
            "repo": hub.repo if hub else None,
            "commit": hub.commit if hub else None,
            "digest": blake3(json.dumps(content, sort_keys=True).encode()).hexdigest(),
            **content,
        }
    return inputs


def document(
    target: Target,
    settings: Settings,
    inputs: Mapping[str, Any],
    files: Mapping[str, str],
    size: int,
    tools: Mapping[str, str],
) -> bytes:
    """`files` has the SHA-256 of each file of the output."""
    content = {
        "provenance_version": VERSION,
        "weightmill": __version__,
        "target": target.name,
        "sha256": files[SUMS if target.is_folder else WHOLE],
        "size": size,
        "settings": {name: getattr(settings, name) for name in target.settings},
        "tools": tools,
        "digest_algorithm": "blake3",
        "inputs": inputs,
    }
    if target.name == "release":  # whose other files hold figures that vary with the processor
        content["weights"] = {name: sha for name, sha in files.items() if name.endswith(".gguf")}
    return json.dumps(content, indent=1, sort_keys=True).encode() + b"\n"


def read_provenance(path: Path) -> dict[str, Any]:
    from weightmill.sources.checkpoints.files import read_json
    from weightmill.sources.hub.client import is_hub_id

    content = read_json(path)
    version = content.get("provenance_version")
    if version != VERSION:
        raise WeightmillError(
            f"{path} is not a provenance file of weightmill."
            if version is None
            else f"{path} has provenance version {version}, and this release reads version "
            f"{VERSION}. Upgrade weightmill."
        )
    _check_fields(path, content, FIELDS)
    for origin in content["inputs"].values():
        _check_fields(path, origin, INPUT_FIELDS)
        if origin["kind"] == "hub" and not is_hub_id(origin["repo"] or ""):
            raise WeightmillError(f'{path} is damaged: "{origin["repo"]}" is not a hub id.')
    if content["target"] not in TARGETS:
        raise WeightmillError(f'{path} describes "{content["target"]}", which is not a target.')
    return content


def _check_fields(path: Path, content: Any, fields: Mapping[str, Any]) -> None:
    for field, kind in fields.items():
        if not isinstance(content, dict) or not isinstance(content.get(field, ...), kind):
            raise WeightmillError(f'{path} is damaged: "{field}" is missing or of the wrong type.')
