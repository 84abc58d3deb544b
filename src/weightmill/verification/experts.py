"""output/experts: one layout is held to the source, and the others to that one."""

from collections.abc import Iterator
from pathlib import Path

from weightmill.formats.contents import Weight
from weightmill.formats.experts.read import layouts, read
from weightmill.formats.experts.source import expert_weights
from weightmill.formats.experts.write import describe
from weightmill.formats.inputs import Sources
from weightmill.settings import Settings
from weightmill.sources.checkpoints.experts import PARTS, PROJECTIONS
from weightmill.sources.checkpoints.files import read_json, reading
from weightmill.sources.checkpoints.names import SPLIT_META
from weightmill.tensors.recipes.affine import Packed
from weightmill.verification.checks import Finding, Plan, Recognised
from weightmill.verification.difference import same_bytes
from weightmill.verification.folders import check_sums, differing_keys, document_faults, read_shard
from weightmill.verification.tensors import check_tensors

HARMLESS = "out_dir|src_dir"  # where the packer wrote and read


def recognise(path: Path, settings: Settings) -> Recognised | None:
    if not (path / SPLIT_META).exists():
        return None
    contents = read(path)
    held = {entry.name.split(".")[1] for entry in contents.entries}
    shown = {
        "expert_bits": contents.metadata["bits"],
        "expert_group_size": contents.metadata["group_size"],
        "expert_layers": tuple(contents.metadata["moe_layers"]),
        "expert_projections": tuple(name for name in PROJECTIONS if name in held),
        "expert_layouts": layouts(path),
    }
    return Recognised("experts", shown)


def plan(path: Path, sources: Sources, settings: Settings) -> Plan:
    expected, layout = expert_weights(sources, settings), describe(sources, settings)
    passed_through = {name for name, tensor in expected.items() if isinstance(tensor, Packed)}
    checks = {
        "checksums": lambda: check_sums(path),
        "indexes": lambda: Finding(
            [*_index_faults(path, settings), *document_faults(path, layout, HARMLESS)]
        ),
        "tensors": lambda: check_tensors(expected, read(path).weights, passed_through),
    }
    if len(set(settings.expert_layouts)) > 1:
        checks["copies"] = lambda: _check_copies(path)
    return checks


def _index_faults(path: Path, settings: Settings) -> Iterator[str]:
    """What the reader does not rely on, held to the files and not to the writer's account."""
    if set(held := layouts(path)) != set(settings.expert_layouts):
        yield f"the layouts are {', '.join(held)}, not {', '.join(settings.expert_layouts)}"
    for file in sorted(path.glob("*.safetensors")):
        read_shard(file)
    for file in sorted(path.glob("compute_buffers/*.index.json")):
        index = read_json(file)
        for part in PARTS:
            match index:
                case {"num_experts": int(count), "tensors": dict(tensors)} if part in tensors:
                    name = file.name.replace("index.json", f"{part}.bin")
                    with reading(file.parent / name) as (_, size):
                        offsets = [number * size // count for number in range(count)]
                    places = {"file": name, "offsets": offsets}
                    yield from differing_keys(f"{file.name}, for {part},", tensors[part], places)
                case _:
                    yield f"{file.name} does not describe {part}"


def _check_copies(path: Path) -> Finding:
    original, faults, held = read(path).weights, [], layouts(path)
    for layout in held[1:]:
        copy = read(path, layout).weights
        faults += [
            f"{name} differs between the {held[0]} and the {layout}"
            for name in {**original, **copy}
            if name not in original or name not in copy or not _same(original[name], copy[name])
        ]
    return Finding(faults, {"layouts": list(held)})


def _same(first: Weight, second: Weight) -> bool:
    return all(same_bytes(getattr(first.values, p), getattr(second.values, p)) for p in PARTS)
