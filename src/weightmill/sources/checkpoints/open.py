"""Opening a source: a folder, a checkpoint file, a .pap file or a hub id."""

import gc
import os
import reprlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from weightmill.errors import Problems, WeightmillError, WrongTarget, warn
from weightmill.sources.checkpoints import names as known
from weightmill.sources.checkpoints.checkpoint import Checkpoint, DamagedShards, HubOrigin
from weightmill.sources.checkpoints.files import read_json, reading
from weightmill.sources.checkpoints.folder import list_below, list_folder, read_shards
from weightmill.sources.checkpoints.index import assign, read_index
from weightmill.sources.checkpoints.modules import module_files, read_modules
from weightmill.sources.checkpoints.samples import by_kind
from weightmill.sources.checkpoints.shard import Headers
from weightmill.sources.checkpoints.suggestions import similar_path
from weightmill.sources.checkpoints.ungathered import refuse_fragments, refuse_ranks
from weightmill.sources.checkpoints.wrappers import Cleaning, cleaning_of
from weightmill.sources.hub.cache import snapshot
from weightmill.sources.hub.client import absent, fetch, is_hub_id
from weightmill.sources.hub.errors import Unreachable
from weightmill.sources.hub.headers import read_hub_shards
from weightmill.sources.hub.listing import resolve
from weightmill.sources.hub.pins import pin_path
from weightmill.sources.hub.records import disproofs, doubt
from weightmill.tensors.recipes.tensor import Tensor

Wanted = Callable[[Mapping[str, Any], Sequence[str]], Collection[str]]


@dataclass(frozen=True)
class _Place:
    """Where a checkpoint's files are: a folder here, or a commit on the hub."""

    label: str
    folder: Path
    names: frozenset[str]
    below: Callable[[str], Collection[str]]  # the files in a subfolder
    fetch: Callable[[Collection[str]], None]  # brings small files into the folder
    read_headers: Callable[[Collection[str], Problems], Headers]


@dataclass(frozen=True)
class _Request:
    wanted: Wanted | None
    as_base: bool
    with_weights: bool


def open_checkpoint(
    source: str,
    *,
    revision: str,
    pins: Path,
    wanted: Wanted | None = None,
    as_base: bool = False,
    with_weights: bool = True,
) -> Checkpoint:
    """Read the small files and the headers of an absolute path or a hub id.

    `wanted` picks tensors, given the config and all names. Only the shards that hold them are
    opened, and the others may be absent. Where there are both a model and an adapter, `as_base`
    opens the model. Without `with_weights`, only the small files are read.
    """
    request = _Request(wanted, as_base, with_weights)
    with _collector_paused():
        if is_hub_id(source):
            return _open_hub(source, revision, pins, request)
        return _open_local(source, request)


def with_file(checkpoint: Checkpoint, name: str) -> Checkpoint:
    """The checkpoint with another file of its listing among its companions."""
    path = checkpoint.folder / name
    try:
        if checkpoint.hub:
            fetch(checkpoint.hub, [name])
    except Unreachable as failure:
        if failure.is_answering:
            raise
        warn(f"{name} of {checkpoint.label} is left out, as the hub is unreachable.")
        return replace(checkpoint, provisional=True)
    watched = checkpoint.watched if checkpoint.hub else (*checkpoint.watched, path)
    return replace(checkpoint, companions={**checkpoint.companions, name: path}, watched=watched)


def _open_hub(repo: str, revision: str, pins: Path, request: _Request) -> Checkpoint:
    pin = resolve(repo, revision, pins)
    origin = HubOrigin(repo, pin.commit)
    place = _Place(
        repo,
        snapshot(origin),
        frozenset(pin.files),
        lambda subfolder: [name for name in pin.files if name.startswith(f"{subfolder}/")],
        partial(fetch, origin),
        partial(read_hub_shards, origin),
    )
    if not pin.is_listed:
        warn(
            f"The hub has not confirmed which files {repo} has at commit {pin.commit}, so those "
            f"in {place.folder} are used. The next run asks again."
        )
    try:
        checkpoint = _read(place, _find_weights(place, request), request)
    except WeightmillError:
        doubt(origin, absent(origin, pin.files))
        raise
    remote = {str(place.folder / name): name for name in absent(origin, checkpoint.shards)}
    watched = (pin_path(repo, revision, pins), *disproofs(origin))
    return replace(
        checkpoint, watched=watched, hub=origin, remote=remote, provisional=not pin.is_listed
    )


def _open_local(source: str, request: _Request) -> Checkpoint:
    path = Path(source)
    if not os.path.exists(path):
        raise WeightmillError(f"There is no folder or file {source}.{similar_path(path)}")
    if not path.is_dir() and path.suffix == ".pap":
        return Checkpoint(source, path.parent, {}, {}, {}, {}, watched=(path,), pap=path)

    folder = path if path.is_dir() else path.parent
    below, headers = partial(list_below, folder), partial(read_shards, folder)
    place = _Place(source, folder, list_folder(folder), below, lambda _: None, headers)
    if folder != path:
        weights = _named_weights(path) if request.with_weights else None
    else:
        weights = None if known.SPLIT_META in place.names else _find_weights(place, request)
    checkpoint = _read(place, weights, request)
    looked_at = [*checkpoint.companions.values(), *(folder / name for name in checkpoint.shards)]
    folders = sorted({folder, *(path.parent for path in looked_at)})
    return replace(checkpoint, watched=(*folders, *looked_at))


def _named_weights(path: Path) -> str:
    if path.suffix.lower() == ".gguf" or _starts_with(path, b"GGUF"):
        raise WrongTarget(
            f"{path} is a GGUF file, which can be quantised to model.gguf and to nothing else. For "
            "another target, use the checkpoint that it was made from."
        )
    if not (path.name.endswith((".safetensors", known.INDEX_SUFFIX)) or known.is_pickle(path.name)):
        raise WeightmillError(
            f"{path} is not a checkpoint. A source is a checkpoint's folder, a .safetensors, .bin, "
            ".pt, .pth or .ckpt file, an index of shards, a .pap or .gguf file or a hub id."
        )
    return path.name


def _starts_with(path: Path, magic: bytes) -> bool:
    with suppress(WeightmillError), reading(path) as (file, _):  # its reader names the fault
        return file.read(len(magic)) == magic
    return False


def _find_weights(place: _Place, request: _Request) -> str | None:
    names, adapter = place.names, known.adapter_weights(place.names)
    if not request.with_weights:
        return None
    if adapter and not request.as_base:
        return adapter
    weights = _declared_weights(place) or known.model_weights(names, place.label)
    if weights is None and adapter:
        raise WeightmillError(
            f"{place.label} is an adapter, and cannot be the base of another. Build output/bf16 "
            "from it, then use that folder as the source."
        )
    if weights is None:
        refuse_ranks(names, place.label)
        shown = ", ".join(sorted(name for name in names if not name.startswith("."))[:8])
        raise WeightmillError(
            f"{place.label} holds no weights: no model.safetensors, pytorch_model.bin or index of "
            f"shards. It holds {shown or 'nothing'}. Name the checkpoint's own folder or file."
        )
    return weights


def _declared_weights(place: _Place) -> str | None:
    """The file that config.json names, which transformers loads in place of any other."""
    if known.CONFIG not in place.names:
        return None
    place.fetch([known.CONFIG])
    name = None
    with suppress(WeightmillError):  # reported later, with the other faults
        name = read_json(place.folder / known.CONFIG).get(known.WEIGHTS_KEY)
    endings = (".safetensors", ".safetensors" + known.INDEX_SUFFIX)
    if name is None or (isinstance(name, str) and known.is_inside(name) and name.endswith(endings)):
        return name
    raise WeightmillError(
        f"{known.CONFIG} of {place.label} gives {known.WEIGHTS_KEY} as {reprlib.repr(name)}. It "
        "must name a safetensors file or index inside the checkpoint's folder."
    )


def _small_files(place: _Place, weights: str | None, as_base: bool, problems: Problems) -> set[str]:
    """The names of the files that go with these weights, which are then in the folder."""
    small = {*filter(known.is_companion, place.names), *known.mistral_files(place.names, weights)}
    if as_base:
        small.discard(known.ADAPTER_CONFIG)
    if weights and weights.endswith(known.INDEX_SUFFIX):
        small.add(weights)
    place.fetch(sorted(small))
    if known.MODULES in small:
        with problems.gathering():
            for module in read_modules(place.folder / known.MODULES):
                small.update(module_files(place.below(module.folder)) if module.folder else ())
        place.fetch(sorted(small))
    return small


def _read(place: _Place, weights: str | None, request: _Request) -> Checkpoint:
    folder, names, problems = place.folder, place.names, Problems()
    is_adapter_file = known.is_adapter_file(weights or "")
    small = _small_files(place, weights, request.as_base, problems)
    config: dict[str, Any] = {}
    if known.CONFIG in small:
        with problems.gathering():
            config = read_json(folder / known.CONFIG)
    has_sound_config = not problems.found

    clean = partial(cleaning_of, as_base=request.as_base, may_hold_both=not is_adapter_file)
    cleaning = None
    index: dict[str, str] = {}
    shards = [weights] if weights else []
    if weights and weights in small:
        with problems.gathering():
            index = read_index(folder / weights)
        shards = sorted(set(index.values()))
        single = weights.removesuffix(known.INDEX_SUFFIX)
        if single in names and single not in shards and config.get(known.WEIGHTS_KEY) != weights:
            # transformers leaves the old index behind when it saves one file over shards.
            small.remove(weights)
            index, shards = {}, [single]
        else:
            cleaning = clean(index, config)
            index = cleaning.renamed(index, weights)
            if request.wanted:
                problems.raise_if_any()
                shards = sorted({index[name] for name in request.wanted(config, sorted(index))})

    headers = place.read_headers(shards, problems)
    cleaning = cleaning or clean([n for each in headers.values() for n in each.tensors], config)
    held = {shard: _plain(each.tensors, cleaning, shard) for shard, each in headers.items()}
    companions = {name: folder / name for name in sorted(small)}
    small_files = Checkpoint(place.label, folder, config, {}, {}, companions, (), listing=names)
    try:
        tensors, contents = assign(held, index, problems)
    except WeightmillError as error:
        if has_sound_config:
            raise DamagedShards(str(error), problems, small_files) from None
        raise
    if not is_adapter_file:  # whose reader says more
        refuse_fragments(tensors, place.label)
    samples = {name: data for each in headers.values() for name, data in each.samples.items()}
    return replace(
        small_files,
        tensors=tensors,
        shards=contents,
        shard_sizes={shard: header.file_size for shard, header in headers.items()},
        shadowing=frozenset(s for s, each in headers.items() if contents[s] != tuple(each.tensors)),
        samples=by_kind(cleaning.renamed(samples, place.label), tensors),
        is_from_mlx=any(header.is_from_mlx for header in headers.values()),
        left_out=cleaning.left_out,
    )


def _plain(saved: Mapping[str, Tensor], cleaning: Cleaning, label: str) -> Mapping[str, Tensor]:
    if not cleaning.steps:
        return saved
    return {name: replace(each, name=name) for name, each in cleaning.renamed(saved, label).items()}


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
