"""Telling an adapter from a model, and finding the base that an adapter belongs to."""

import math
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np

from weightmill.errors import WeightmillError, warn
from weightmill.sources.checkpoints.checkpoint import Checkpoint
from weightmill.sources.checkpoints.folder import list_folder
from weightmill.sources.checkpoints.names import (
    ADAPTER_CONFIG,
    CONFIG,
    INDEX_SUFFIX,
    PARAMS,
    WEIGHTS_KEY,
    adapter_weights,
    is_adapter_file,
)
from weightmill.sources.checkpoints.open import open_checkpoint
from weightmill.sources.checkpoints.plain import plain_weights
from weightmill.sources.checkpoints.wrappers import BASE, has_factors
from weightmill.sources.hub.client import is_hub_id
from weightmill.sources.hub.listing import resolve
from weightmill.sources.lora.adapter import merge
from weightmill.sources.lora.config import read_fields
from weightmill.tensors.recipes.tensor import Tensor

_MODEL_FILES = ("model.safetensors", "pytorch_model.bin")
_ROWS_COMPARED = 16


def is_adapter(source: str, *, revision: str, pins: Path) -> bool:
    """Under another name than an adapter's, the tensors say what a file is."""
    path = Path(source)
    if is_hub_id(source):
        names = frozenset(resolve(source, revision, pins).files)
    elif os.path.isfile(path) and path.suffix not in (".pap", ".gguf"):
        names = frozenset({path.name, ADAPTER_CONFIG}) & list_folder(path.parent)
    else:
        names = list_folder(path) if os.path.isdir(path) else frozenset()
    if ADAPTER_CONFIG not in names:
        return False
    if adapter_weights(names) or (os.path.isfile(path) and is_adapter_file(path.name)):
        return True
    return has_factors(open_checkpoint(source, revision=revision, pins=pins).tensors)


def base_of(
    adapter: Checkpoint, revision: str = "main", *, into_its_folder: bool = False
) -> tuple[str, str]:
    """The source and the revision of the base of an adapter at this revision.

    With `into_its_folder`, a model that lies beside the adapter is the base, with no more ado.
    """
    if BASE in adapter.left_out:  # one state dict holds both
        return adapter.label, revision
    if not _has_model_beside(adapter):
        return _named_base(adapter)
    if adapter.hub is None:
        folder = str(adapter.folder)
        return (folder, "main") if into_its_folder else _beside_or_named(adapter)
    if into_its_folder:
        return adapter.label, revision
    named = _named_base(adapter)
    if named[0] != adapter.hub.repo:
        warn(
            f"{adapter.label} holds a model and an adapter. As in transformers, the adapter is "
            "merged into the base that it names, and the model beside it is not used."
        )
    return named


def _named_base(adapter: Checkpoint) -> tuple[str, str]:
    fields = read_fields(adapter)
    base, revision = fields.get("base_model_name_or_path"), fields.get("revision") or "main"
    remedy = f"Name the base yourself: source=BASE adapter={adapter.label}"
    if not base or not all(
        isinstance(text, str) and text.isprintable() for text in (base, revision)
    ):
        raise WeightmillError(f"The adapter {adapter.label} names no base model. {remedy}")
    if folder := _local_base(adapter, base):
        return str(folder), revision
    if not is_hub_id(base) or _is_a_lost_path(adapter, base):
        raise WeightmillError(
            f"The adapter {adapter.label} names the base {base!r}, which is neither a hub id nor "
            f"a folder that is here. {remedy}"
        )
    return base, revision


def _local_base(adapter: Checkpoint, base: str) -> Path | None:
    """The trainer's working folder is usually this one, or one above the adapter."""
    if adapter.hub:  # it has no business choosing a folder on this machine
        return None
    for start in (Path.cwd(), adapter.folder, *adapter.folder.parents):
        path = start / os.path.expanduser(base)
        is_model = any(os.path.exists(path / name) for name in (CONFIG, PARAMS))
        # A run's folder may be named after its base, and hold a copy of its config.
        is_run = is_model and adapter.folder.resolve() == path.resolve()
        is_run |= os.path.exists(path / ADAPTER_CONFIG) and not _holds_a_model(list_folder(path))
        if (is_model and not is_run) or os.path.isfile(path):
            return path
    path = Path(os.path.expanduser(base))  # weights with no config beside them
    is_other = path.is_absolute() and os.path.isdir(path) and not path.samefile(adapter.folder)
    return path if is_other else None


def _is_a_lost_path(adapter: Checkpoint, base: str) -> bool:
    """`models/mine` has the form of a hub id, but beside a folder `models` it is a stranger's."""
    first = Path.cwd() / base.partition("/")[0]
    return not adapter.hub and os.path.isdir(first) and not adapter.folder.is_relative_to(first)


def _beside_or_named(adapter: Checkpoint) -> tuple[str, str]:
    """The model beside an adapter is its base, or else the result of merging it."""
    folder, named = str(adapter.folder), str(read_fields(adapter).get("base_model_name_or_path"))
    beside = open_checkpoint(folder, revision="main", pins=Path(), as_base=True)
    if not beside.tensors:  # only the adapter once more, or TRL's value head
        return _named_base(adapter)
    local = _local_base(adapter, named) if named.isprintable() else None
    if local is None and Path(named).name == adapter.folder.name and not _is_repo(adapter, named):
        return folder, "main"
    if local is None:
        raise WeightmillError(
            f"{adapter.label} holds a model and an adapter. The base that the adapter names is not "
            "here, so nothing tells whether that model has the adapter in it already. If it has "
            f"not, set adapter={adapter.label} as well. If it has, use "
            f"source={adapter.folder / _model_files(beside)[0]}"
        )
    from_base = from_merged = math.inf
    with suppress(WeightmillError):  # then it is another model than the one beside the adapter
        base = open_checkpoint(str(local), revision="main", pins=Path(), as_base=True)
        plain, held = plain_weights(base), plain_weights(beside)
        merged = merge(plain, base.config, adapter)
        changed = [n for n in plain.keys() & held.keys() if merged.get(n) is not plain[n]]
        from_base, from_merged = (_distance(held, each, changed) for each in (plain, merged))
    if from_merged < from_base / 2:  # a merge that was saved in 16 bits is only near ours
        return str(local), "main"
    if from_base:
        warn(
            f"{adapter.label} holds a model and an adapter. As in transformers, the adapter is "
            f"merged into that model, which is neither {local} nor the result of merging into that."
        )
    return folder, "main"


def _is_repo(adapter: Checkpoint, named: str) -> bool:
    """Whether the name is more likely a hub id than the path of the adapter's own folder."""
    return "/" in named and is_hub_id(named) and not adapter.folder.match(named)


def _distance(first: Mapping[str, Tensor], second: Mapping[str, Tensor], names: list[str]) -> float:
    """The squared distance between the first rows of some tensors."""
    total = 0.0
    for one, other in ((first[name], second.get(name, first[name])) for name in sorted(names)):
        if one.shape[-1:] != other.shape[-1:]:
            return math.inf
        window = range(min(one.rows, other.rows, _ROWS_COMPARED)), range(one.cols)
        ours, theirs = (each.read(*window).astype(np.float64) for each in (one, other))
        total += float(np.square(ours - theirs).sum())
    return total


def _model_files(checkpoint: Checkpoint) -> list[str]:
    return [
        *(name for name in checkpoint.companions if name.endswith(INDEX_SUFFIX)),
        *checkpoint.shards,
    ]


def _has_model_beside(adapter: Checkpoint) -> bool:
    """Under a name that transformers loads. Trainers leave other weight files beside adapters."""
    is_named = _holds_a_model(adapter.listing - {*adapter.shards, *adapter.companions})
    return CONFIG in adapter.listing and (is_named or WEIGHTS_KEY in adapter.config)


def _holds_a_model(names: frozenset[str]) -> bool:
    return any(name.removesuffix(INDEX_SUFFIX) in _MODEL_FILES for name in names)
