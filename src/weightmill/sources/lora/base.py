"""Telling an adapter from a model, and finding the base that an adapter belongs to."""

import os
from pathlib import Path

from weightmill.errors import WeightmillError, warn
from weightmill.sources.checkpoints.checkpoint import Checkpoint
from weightmill.sources.checkpoints.folder import list_folder
from weightmill.sources.checkpoints.names import (
    ADAPTER_CONFIG,
    CONFIG,
    INDEX_SUFFIX,
    WEIGHTS_KEY,
    adapter_weights,
    is_adapter_file,
)
from weightmill.sources.hub.client import is_hub_id
from weightmill.sources.hub.listing import resolve
from weightmill.sources.lora.config import read_fields

_MODEL_FILES = ("model.safetensors", "pytorch_model.bin")


def is_adapter(source: str, *, revision: str, pins: Path) -> bool:
    if is_hub_id(source):
        return adapter_weights(resolve(source, revision, pins).files) is not None
    path = Path(source)
    if os.path.isfile(path):
        return is_adapter_file(path.name) and os.path.exists(path.parent / ADAPTER_CONFIG)
    return os.path.isdir(path) and adapter_weights(list_folder(path)) is not None


def base_of(adapter: Checkpoint) -> tuple[str, str]:
    """The source and the revision of the adapter's base, as transformers would find it."""
    if _has_model_beside(adapter):
        if adapter.hub is None:
            warn(
                f"{adapter.label} holds a model and an adapter, so the adapter is merged into that "
                "model. If it is merged already, name the model's file or index as the source."
            )
            return str(adapter.folder), "main"
        warn(
            f"{adapter.label} holds a model and an adapter. As in transformers, the adapter is "
            "merged into the base that it names, and the model beside it is not used."
        )
    fields = read_fields(adapter)
    base, revision = fields.get("base_model_name_or_path"), fields.get("revision") or "main"
    remedy = f"Name the base yourself: source=BASE adapter={adapter.label}"
    if not base or not all(
        isinstance(text, str) and text.isprintable() for text in (base, revision)
    ):
        raise WeightmillError(f"The adapter {adapter.label} names no base model. {remedy}")
    # An adapter from the hub has no business choosing a folder on this machine.
    for start in () if adapter.hub else (Path.cwd(), adapter.folder, adapter.folder.parent):
        path = start / os.path.expanduser(base)
        if os.path.exists(path) and not os.path.samefile(path, adapter.folder):
            return str(path), revision
    if not is_hub_id(base):
        raise WeightmillError(
            f"The adapter {adapter.label} names the base {base!r}, which is neither a hub id nor "
            f"a folder that is here. {remedy}"
        )
    return base, revision


def _has_model_beside(adapter: Checkpoint) -> bool:
    """Under a name that transformers loads. Trainers leave other weight files beside adapters."""
    names = adapter.listing
    is_named = any(name.removesuffix(INDEX_SUFFIX) in _MODEL_FILES for name in names)
    return CONFIG in names and (is_named or WEIGHTS_KEY in adapter.config)
