"""`<target>.provenance.json`: what an output was made from. It holds no path, host or time."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from blake3 import blake3

from weightmill import __version__
from weightmill.errors import WeightmillError
from weightmill.settings import EXAMPLE, Settings
from weightmill.store.digests import digest_of_file
from weightmill.store.segments import Span
from weightmill.targets import TARGETS, Target

if TYPE_CHECKING:
    from weightmill.sources.checkpoints.checkpoint import Checkpoint

VERSION = 1
FIELDS: dict[str, type] = dict.fromkeys(("target", "weightmill"), str)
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
        inputs[role] = {
            "kind": "hub" if hub else "example" if checkpoint.folder == EXAMPLE else "local",
            "repo": hub.repo if hub else None,
            "commit": hub.commit if hub else None,
            "files": files,
            "tensors": tensors[role],
        }
    return inputs


def with_digests(inputs: Mapping[str, Any], streamed: Mapping[str, str]) -> dict[str, Any]:
    """Each input with one digest of all of it. `streamed` has those that the plan lacked."""
    whole = {}
    for role, each in inputs.items():
        tensors = {name: streamed.get(digest, digest) for name, digest in each["tensors"].items()}
        content = {"files": each["files"], "tensors": tensors}
        digest = blake3(json.dumps(content, sort_keys=True).encode()).hexdigest()
        whole[role] = each | content | {"digest": digest}
    return whole


def origin(
    target: Target,
    settings: Settings,
    inputs: Mapping[str, Any],
    files: Mapping[str, str],
    tools: Mapping[str, str],
) -> dict[str, Any]:
    """All but the size and the checksum of the whole, which a copy inside it cannot hold."""
    content = {
        "provenance_version": VERSION,
        "weightmill": __version__,
        "target": target.name,
        "settings": {name: getattr(settings, name) for name in (*target.settings, "accept")},
        "tools": tools,
        "digest_algorithm": "blake3",
        "inputs": inputs,
    }
    if target.name == "release":  # whose other files hold figures that vary with the processor
        content["weights"] = {name: sha for name, sha in files.items() if name.endswith(".gguf")}
    return content


def pack(content: Mapping[str, Any]) -> bytes:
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
    _check_fields(
        path, content, FIELDS | ({"weights": dict} if "weights" in content else {"sha256": str})
    )
    for each in content["inputs"].values():
        _check_fields(path, each, INPUT_FIELDS)
        if each["kind"] == "hub" and not is_hub_id(each["repo"] or ""):
            raise WeightmillError(f'{path} is damaged: "{each["repo"]}" is not a hub id.')
    if content["target"] not in TARGETS:
        raise WeightmillError(f'{path} describes "{content["target"]}", which is not a target.')
    return content


def _check_fields(path: Path, content: Any, fields: Mapping[str, Any]) -> None:
    for field, kind in fields.items():
        if not isinstance(content, dict) or not isinstance(content.get(field, ...), kind):
            raise WeightmillError(f'{path} is damaged: "{field}" is missing or of the wrong type.')
