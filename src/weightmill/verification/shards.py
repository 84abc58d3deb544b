"""The checks of a target that is itself a checkpoint."""

from codecs import BOM_UTF8
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from weightmill.formats.cards.licences import is_licence, licence_files
from weightmill.formats.contents import Weight
from weightmill.formats.shards import SINGLE
from weightmill.sources.checkpoints.files import read_any_json, read_json
from weightmill.tensors.recipes.tensor import Stored, Tensor
from weightmill.verification.bounds import loosened, tolerance
from weightmill.verification.checks import Finding
from weightmill.verification.folders import differing_keys, files_in, json_faults, read_shard
from weightmill.verification.source import Rederived
from weightmill.verification.tensors import check_tensors

# Keys of a config that say who saved it and where, and an index's notes beside its total size.
HARMLESS = (
    r"(.*\.)?(transformers_version|_?name_or_path|(special_tokens_map|tokenizer|vocab|merges)_file)"
    r"|_from_model_config|metadata\.(?!total_size$).*"
)


@dataclass(frozen=True)
class Shards:
    tensors: Mapping[str, Stored]
    weight_map: Mapping[str, str]
    duplicates: tuple[str, ...]


def read_shards(folder: Path, foreign: frozenset[str] = frozenset()) -> Shards:
    """Every shard, listed in the index or not, because some runtimes load them all."""
    tensors: dict[str, Stored] = {}
    weight_map, duplicates = {}, []
    for file in sorted(
        name for name in files_in(folder) - foreign if name.endswith(".safetensors")
    ):
        held = read_shard(folder / file)
        duplicates += [name for name in held if name in tensors]
        tensors.update(held)
        weight_map.update(dict.fromkeys(held, file))
    return Shards(tensors, weight_map, tuple(duplicates))


def index_faults(folder: Path, shards: Shards) -> Iterator[str]:
    yield from (f"{name} is in two shards" for name in shards.duplicates)
    indexes = sorted(folder.glob("*.safetensors.index.json"))
    if not indexes and set(shards.weight_map.values()) == {SINGLE}:
        return
    if len(indexes) != 1:
        yield f"there are {len(indexes)} indexes of shards, not one"
        return
    name, index = indexes[0].name, read_json(indexes[0])
    listed = index.get("weight_map")
    yield from differing_keys(name, listed, shards.weight_map)
    for tensor in sorted(listed.keys() - shards.tensors.keys()) if isinstance(listed, dict) else ():
        yield f"{name} lists {tensor}, which no shard holds"
    total = sum(tensor.nbytes for tensor in shards.tensors.values())
    yield from differing_keys(name, index.get("metadata"), {"total_size": total})


def copy_faults(folder: Path, originals: Mapping[str, Path]) -> Iterator[str]:
    """A copy of a JSON file may be laid out otherwise, and no copy needs a byte-order mark."""
    for name, original in originals.items():
        if is_licence(name):  # an adapter's may have taken its name
            continue
        copy, content = folder / name, original.read_bytes()
        if not copy.is_file():
            yield f"{name} is missing"
        elif copy.read_bytes().removeprefix(BOM_UTF8) == content.removeprefix(BOM_UTF8):
            continue
        elif name.endswith(".json"):
            yield from json_faults(copy, read_any_json(original), HARMLESS)
        else:
            yield f"{name} differs from the input's"


def licence_faults(folder: Path, sources: Rederived) -> Iterator[str]:
    """Our own folders hold every input's, under whatever name."""
    if not sources.foreign:
        held = {(folder / name).read_bytes() for name in files_in(folder) if is_licence(name)}
        lacking = (name for name, text in licence_files(sources).items() if text not in held)
        yield from (f"{name} is missing, or differs from the input's" for name in lacking)


def check_stored(
    expected: Mapping[str, Tensor],
    exact: Container[str],
    shards: Shards,
    merging_error: float = 0.0,
) -> Finding:
    """`exact` names the tensors that no adapter has changed. Only the others may be rounded."""
    weights = {name: Weight(held, held.dtype.lower()) for name, held in shards.tensors.items()}
    finding = check_tensors(
        expected, weights, exact, lambda *pair: loosened(tolerance(*pair), merging_error)
    )
    retyped = [
        f"{name} is {held.dtype}, not {expected[name].dtype}"
        for name, held in shards.tensors.items()
        if name in exact and held.dtype != expected[name].dtype
    ]
    return Finding([*retyped, *finding.faults], finding.figures, finding.notes)
