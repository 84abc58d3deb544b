"""output/merged: the quantised checkpoint unchanged, and the source's MTP layers beside it."""

import json
import re
import sys
from collections.abc import Collection, Iterator, Mapping
from functools import cache, partial
from pathlib import Path

from weightmill.formats.merged.notes import DESCRIPTION, EXEMPTIONS, noted_as_float
from weightmill.formats.merged.write import added_tensors
from weightmill.settings import Settings
from weightmill.sources.checkpoints.checkpoint import Checkpoint
from weightmill.sources.checkpoints.files import read_json
from weightmill.sources.checkpoints.fp8 import quantization
from weightmill.sources.checkpoints.names import CONFIG, INDEX_SUFFIX
from weightmill.verification.checks import Finding, Plan, Recognised
from weightmill.verification.folders import (
    check_sums,
    differing_keys,
    files_in,
    json_faults,
    read_shard,
)
from weightmill.verification.shards import (
    HARMLESS,
    Shards,
    check_stored,
    copy_faults,
    index_faults,
    licence_faults,
    read_shards,
)
from weightmill.verification.source import Rederived

MTP_SHARD = re.compile(r"mtp-\d+\.safetensors")


def recognise(path: Path, settings: Settings) -> Recognised | None:
    if settings.quantized is None or not any(path.glob("*.safetensors")):
        return None
    return Recognised("merged", {"max_shard_size": sys.maxsize})


def plan(path: Path, sources: Rederived, settings: Settings) -> Plan:
    quantized = sources.quantized
    prefixes, added = added_tensors(sources, settings)
    kept = {name: held for name, held in quantized.tensors.items() if not name.startswith(prefixes)}
    notes = noted_as_float(quantized, sources.opened["source"], prefixes, added)
    foreign = frozenset(
        name
        for name in files_in(path) - quantized.shards.keys()
        if (quantized.folder / name).exists() and not MTP_SHARD.fullmatch(name)
    )
    shards = cache(partial(read_shards, path, foreign))

    def indexes() -> Finding:
        return Finding(
            [
                *index_faults(path, shards()),
                *_shard_faults(path, shards(), foreign, settings.max_shard_size),
                *_note_faults(path, quantized, added),
                *_config_faults(path, quantized, notes),
                *licence_faults(path, sources),
            ]
        )

    return {
        "checksums": lambda: check_sums(path),
        "indexes": indexes,
        "tensors": lambda: check_stored(kept | added, kept | sources.unadapted(added), shards()),
    }


def _shard_faults(path: Path, shards: Shards, foreign: Collection[str], cap: int) -> Iterator[str]:
    """`foreign` files came with the quantised checkpoint, and are none of its shards."""
    for name in sorted(foreign):
        if name.endswith(".safetensors") and read_shard(path / name).keys() & shards.tensors:
            yield f"{name} is a stale shard"
    for name in sorted(set(filter(MTP_SHARD.fullmatch, shards.weight_map.values()))):
        sizes = [tensor.nbytes for tensor in read_shard(path / name).values()]
        if len(sizes) > 1 and sum(sizes) > cap:
            yield f"{name} holds {sum(sizes):,} bytes, and max_shard_size is {cap:,}"


def _note_faults(path: Path, quantized: Checkpoint, added: Collection[str]) -> Iterator[str]:
    """The runtime must be told that the added tensors are not quantised."""
    descriptions = list(filter(DESCRIPTION.fullmatch, quantized.companions))
    for name in descriptions:
        yield from differing_keys(name, read_json(path / name), dict.fromkeys(added, "FLOAT"))
    key = EXEMPTIONS.get(str(quantization(quantized.config).get("quant_method")))
    if key and not descriptions:
        exempt = set(map(str, quantization(read_json(path / CONFIG)).get(key) or ()))
        modules = {name.rpartition(".")[0] or name for name in added}
        yield from (f"{key} in {CONFIG} lacks {module}" for module in sorted(modules - exempt))


def _config_faults(path: Path, quantized: Checkpoint, notes: Mapping[str, bytes]) -> Iterator[str]:
    """`notes` are the files that say so. Every other is the quantised checkpoint's own."""
    for name, data in notes.items():
        yield from json_faults(path / name, json.loads(data), HARMLESS)
    copied = {
        name: original
        for name, original in quantized.companions.items()
        if name not in notes and not name.endswith(INDEX_SUFFIX)
    }
    yield from copy_faults(path, copied)
