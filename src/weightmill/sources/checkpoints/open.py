"""Opening a source: a folder, a checkpoint file, a .pap file or a hub id."""

import gc
import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from weightmill.errors import Problems, WeightmillError
from weightmill.sources.checkpoints import names as known
from weightmill.sources.checkpoints.checkpoint import Checkpoint, DamagedShards, HubOrigin
from weightmill.sources.checkpoints.files import read_json
from weightmill.sources.checkpoints.folder import list_folder, read_shards
from weightmill.sources.checkpoints.index import assign, read_index
from weightmill.sources.checkpoints.shard import Headers
from weightmill.sources.checkpoints.suggestions import similar_path
from weightmill.sources.hub.client import absent, download, is_hub_id, resolve, snapshot
from weightmill.sources.hub.headers import read_hub_shards
from weightmill.sources.hub.pins import pin_path

Wanted = Callable[[Mapping[str, Any], Sequence[str]], Collection[str]]


def open_checkpoint(
    source: str, *, revision: str, pins: Path, wanted: Wanted | None = None
) -> Checkpoint:
    """Read the small files and the headers of an absolute path or a hub id.

    `wanted` picks tensors, given the config and all names. Only the shards that hold them are
    opened, and the others may be absent.
    """
    with _collector_paused():
        if is_hub_id(source):
            return _open_hub(source, revision, pins, wanted)
        return _open_local(source, wanted)


def _open_hub(repo: str, revision: str, pins: Path, wanted: Wanted | None) -> Checkpoint:
    pin = resolve(repo, revision, pins)
    origin = HubOrigin(repo, pin.commit)
    folder = snapshot(origin)
    weights = _find_weights(pin.files, repo)
    fetch, read_headers = partial(download, origin), partial(read_hub_shards, origin, pins)
    checkpoint = _read(repo, folder, pin.files, weights, wanted, fetch, read_headers)
    remote = {str(folder / name): name for name in absent(origin, checkpoint.shards)}
    return replace(checkpoint, watched=(pin_path(repo, revision, pins),), hub=origin, remote=remote)


def _open_local(source: str, wanted: Wanted | None) -> Checkpoint:
    path = Path(source)
    if not os.path.exists(path):
        raise WeightmillError(f"There is no folder or file {source}.{similar_path(path)}")
    if not path.is_dir() and path.suffix == ".pap":
        return Checkpoint(source, path.parent, {}, {}, {}, {}, watched=(path,), pap=path)

    folder = path if path.is_dir() else path.parent
    names = list_folder(folder)
    if folder != path:
        weights: str | None = _named_weights(path)
    else:
        weights = None if known.SPLIT_META in names else _find_weights(names, source)
    checkpoint = _read(
        source, folder, names, weights, wanted, lambda _: None, partial(read_shards, folder)
    )
    looked_at = [*checkpoint.companions.values(), *(folder / name for name in checkpoint.shards)]
    return replace(checkpoint, watched=(folder, *looked_at))


def _named_weights(path: Path) -> str:
    if not (path.name.endswith((".safetensors", known.INDEX_SUFFIX)) or known.is_pickle(path.name)):
        raise WeightmillError(
            f"{path} is not a checkpoint. A source is a checkpoint's folder, a .safetensors, .bin, "
            ".pt, .pth or .ckpt file, an index of shards, a .pap file or a hub id."
        )
    return path.name


def _find_weights(names: Collection[str], label: str) -> str:
    weights = known.adapter_weights(names) or known.model_weights(names, label)
    if weights is None:
        shown = ", ".join(sorted(name for name in names if not name.startswith("."))[:8])
        raise WeightmillError(
            f"{label} holds no weights: no model.safetensors, pytorch_model.bin or index of "
            f"shards. It holds {shown or 'nothing'}. Name the checkpoint's own folder or file."
        )
    return weights


def _read(
    label: str,
    folder: Path,
    names: Collection[str],
    weights: str | None,
    wanted: Wanted | None,
    fetch: Callable[[Collection[str]], None],
    read_headers: Callable[[Collection[str], Problems], Headers],
) -> Checkpoint:
    """`fetch` brings small files into the folder."""
    small = {name for name in names if known.is_companion(name)}
    if weights and weights.endswith(known.INDEX_SUFFIX):
        small.add(weights)
    fetch(sorted(small))

    problems = Problems()
    config: dict[str, Any] = {}
    if known.CONFIG in small:
        with problems.gathering():
            config = read_json(folder / known.CONFIG)
    has_sound_config = not problems.found

    index: dict[str, str] = {}
    shards = [weights] if weights else []
    if weights and weights in small:
        with problems.gathering():
            index = read_index(folder / weights)
        shards = sorted(set(index.values()))
        single = weights.removesuffix(known.INDEX_SUFFIX)
        if single in names and single not in shards:
            # transformers leaves the old index behind when it saves one file over shards.
            small.remove(weights)
            index, shards = {}, [single]
        elif wanted:
            problems.raise_if_any()
            shards = sorted({index[name] for name in wanted(config, sorted(index))})

    headers = read_headers(shards, problems)
    held = {shard: header.tensors for shard, header in headers.items()}
    companions = {name: folder / name for name in sorted(small)}
    small_files = Checkpoint(label, folder, config, {}, {}, companions, watched=())
    try:
        tensors, contents = assign(held, index, problems)
    except WeightmillError as error:
        if has_sound_config:
            raise DamagedShards(str(error), problems, small_files) from None
        raise
    return replace(
        small_files,
        tensors=tensors,
        shards=contents,
        shard_sizes={shard: header.file_size for shard, header in headers.items()},
        shadowing=frozenset(shard for shard in held if len(contents[shard]) < len(held[shard])),
    )


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Headers make very many small objects and no cycles; scanning them doubles the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
