"""output/merged: a quantised checkpoint, and the MTP layers of its source in new shards."""

import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from weightmill.errors import Problems, WeightmillError, WrongTarget, warn
from weightmill.formats import safetensors, shards
from weightmill.formats.cards.folder import publishable
from weightmill.formats.inputs import Sources
from weightmill.formats.merged.notes import OPTIONAL, needs_optional, noted_as_float
from weightmill.layout import Batch, Folder, Piece, nbytes
from weightmill.settings import Settings
from weightmill.sources.checkpoints import mtp
from weightmill.sources.checkpoints.checkpoint import Checkpoint
from weightmill.sources.checkpoints.fp8 import refuse_mxfp4, with_scales
from weightmill.sources.checkpoints.names import INDEX_SUFFIX, is_pickle
from weightmill.sources.checkpoints.safetensors import read_header
from weightmill.tensors.recipes.tensor import Stored, Tensor

MTP_SHARD = re.compile(r"mtp-\d+\.safetensors")


def describe(sources: Sources, settings: Settings) -> Folder:
    if settings.quantized is None and sources.adapter is not None:
        raise WrongTarget(
            "A model with its LoRA merged in is output/bf16. output/merged is something else: it "
            "adds the source's MTP layers to the checkpoint that quantized=FOLDER names."
        )
    if settings.quantized is None:
        raise WrongTarget(
            "output/merged adds the source's MTP layers to a quantised checkpoint. Name that "
            "checkpoint with --config quantized=FOLDER."
        )
    problems = Problems()
    with problems.gathering():
        quantized = sources.quantized
        shards.require_tensors(quantized, "output/merged")
    with problems.gathering():
        source, prefixes, added = _from_source(sources, settings)
    problems.raise_if_any()
    if settings.mtp_prefix is None:
        _require_same_model(source, quantized)
        mtp.warn_of_absent_mtp(source.config, prefixes)
    return layout(sources, source, prefixes, added, settings)


def added_tensors(
    sources: Sources, settings: Settings
) -> tuple[tuple[str, ...], dict[str, Tensor]]:
    """The prefixes that come from the source, and the tensors under them."""
    return _from_source(sources, settings)[1:]


def layout(
    sources: Sources,
    source: Checkpoint,
    prefixes: tuple[str, ...],
    added: Mapping[str, Tensor],
    settings: Settings,
) -> Folder:
    quantized = sources.quantized
    # All under the prefixes goes, so that no scale of a quantised MTP layer outlives its weight.
    kept = {n: tensor for n, tensor in quantized.tensors.items() if not n.startswith(prefixes)}
    moving = [shards.member(n, tensor, source.tensors.get(n)) for n, tensor in added.items()]
    files: dict[str, Sequence[Piece]] = {}
    weight_map: dict[str, str] = {}
    for shard, renamed in sorted(shards.shard_names(quantized).items()):
        names = [name for name in quantized.shards[shard] if name in kept]
        if MTP_SHARD.fullmatch(renamed):  # an earlier merge, perhaps of another prefix
            moving += [shards.member(name, kept[name], kept[name]) for name in names]
            continue
        if _is_unchanged(quantized, shard, names):
            files[renamed] = [_whole(quantized, shard, quantized.shard_sizes[shard])]
        elif names:
            members = (shards.member(name, kept[name], kept[name]) for name in names)
            files[renamed] = safetensors.layout(members, safetensors.TORCH_METADATA)
        weight_map.update(dict.fromkeys(names, renamed))
    total_size = sum(kept[name].nbytes for name in weight_map)

    moving.sort(key=lambda member: member.name)
    for number, run in enumerate(safetensors.split(moving, settings.max_shard_size), 1):
        shard = f"mtp-{number}.safetensors"
        files[shard] = safetensors.layout(run, safetensors.TORCH_METADATA)
        weight_map.update((member.name, shard) for member in run)
        total_size += sum(nbytes(member.data) for member in run)

    small = shards.companions(quantized) | noted_as_float(quantized, source, prefixes, added)
    small[_index_name(quantized)] = shards.index(quantized, weight_map, total_size)
    small = publishable(sources, small)
    batches = [Batch(shard, {shard: pieces}) for shard, pieces in files.items()]
    # A single file's neighbours may be anything, and the hub gives only the files that we know.
    has_folder = quantized.hub is None and not _is_one_file(str(settings.quantized))
    found = _other_files(quantized, weight_map) if has_folder else ()
    if others := {p.name: [p] for p in found if p.name not in files and p.name not in small}:
        batches.append(Batch("other files", others))
    if needs_optional(quantized) and not any(name.startswith(f"{OPTIONAL}/") for name in others):
        raise WeightmillError(
            f"The description of {quantized.label} refers to files in {OPTIONAL}/, without which "
            "the weights are wrong. Set quantized to a local folder that has them."
        )
    return Folder(batches, small)


def _from_source(
    sources: Sources, settings: Settings
) -> tuple[Checkpoint, tuple[str, ...], dict[str, Tensor]]:
    def wanted(config: Mapping[str, Any], names: Sequence[str]) -> set[str]:
        prefixes = _prefixes(config, names, settings.mtp_prefix)
        return with_scales((name for name in names if name.startswith(prefixes)), names)

    source = sources.subset(wanted)
    shards.require_tensors(source, "output/merged")
    refuse_mxfp4(source.config, "output/merged")
    names = list(source.tensors)
    # Other weights in the same shards may have their scales in shards that are absent.
    chosen = {name: source.tensors[name] for name in sorted(wanted(source.config, names))}
    try:
        added = sources.weights(replace(source, tensors=chosen))
    except WeightmillError as error:
        if sources.adapter is None:
            raise
        raise WeightmillError(
            f"{error}\noutput/merged takes only the added layers from the source, so an adapter "
            "may change no others. Build output/bf16 with the adapter, quantise that, and merge "
            "without adapter=."
        ) from None
    return source, _prefixes(source.config, names, settings.mtp_prefix), added


def _prefixes(
    config: Mapping[str, Any], names: Collection[str], named: str | None
) -> tuple[str, ...]:
    if named is not None and any(name.startswith(named) for name in names):
        return (named,)
    found = mtp.mtp_prefixes(config, names)
    if named is None and found:
        return found
    likely = ", ".join(dict.fromkeys([*found, *mtp.likely_prefixes(names)])) or "none"
    if named is not None:
        raise WeightmillError(
            f"mtp_prefix={named} matches no tensor of the source. Likely prefixes: {likely}"
        )
    declared = mtp.declared_mtp_layers(config)
    raise WrongTarget(
        f"The source holds no MTP layers, and its config.json declares {declared or 'none'}. Use "
        "the original release as the source, or name the tensors to add with mtp_prefix. Likely "
        f"prefixes: {likely}"
    )


def _require_same_model(source: Checkpoint, quantized: Checkpoint) -> None:
    ours, theirs = mtp.text_config(source.config), mtp.text_config(quantized.config)
    for key in ("hidden_size", "num_hidden_layers"):
        if key in ours and key in theirs and ours[key] != theirs[key]:
            raise WeightmillError(
                f"{key} is {ours[key]} in {source.label} and {theirs[key]} in {quantized.label}, "
                "so they are not the same model. Set source to the checkpoint that was quantised, "
                "or set mtp_prefix to add its tensors regardless."
            )


def _is_unchanged(quantized: Checkpoint, shard: str, kept: Sequence[str]) -> bool:
    whole = len(kept) == len(quantized.shards[shard])
    return whole and not is_pickle(shard) and shard not in quantized.shadowing


def _whole(checkpoint: Checkpoint, name: str, size: int) -> Stored:
    return Stored(name, "U8", (size,), str(checkpoint.folder / name), 0)


def _index_name(quantized: Checkpoint) -> str:
    name = shards.index_name(quantized) or next(iter(quantized.shards)) + INDEX_SUFFIX
    return name if name.endswith(".safetensors" + INDEX_SUFFIX) else shards.INDEX


def _is_one_file(path: str) -> bool:
    return os.path.isfile(path) and not path.endswith(INDEX_SUFFIX)


def _other_files(quantized: Checkpoint, tensors: Collection[str]) -> Iterator[Stored]:
    """What else a checkpoint's folder holds, such as a model card or a quantiser's rotations."""
    names = set(os.listdir(quantized.folder))
    if (quantized.folder / OPTIONAL).is_dir():
        names.remove(OPTIONAL)
        names.update(f"{OPTIONAL}/{name}" for name in os.listdir(quantized.folder / OPTIONAL))
    copied = {name.partition("/")[0] for name in quantized.companions}
    for name in sorted(names - {*quantized.shards, *copied, "SHA256SUMS"}):
        path = quantized.folder / name
        if path.name.startswith(".") or is_pickle(name) or name.endswith(INDEX_SUFFIX):
            continue
        if not path.is_file() or not name.isprintable() or "\\" in name:
            warn(f"{path} is left out of output/merged, which takes plain files only.")
        elif path.suffix == ".safetensors" and (
            MTP_SHARD.fullmatch(name) or any(held in tensors for held in read_header(path))
        ):
            # vllm-ascend and MindIE load every such file, whatever the index says.
            warn(f"{path} is left out of output/merged: it is a stale shard, not in the index.")
        else:
            yield _whole(quantized, name, path.stat().st_size)
