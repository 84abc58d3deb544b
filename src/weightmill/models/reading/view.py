"""Between a table's rows and the decoder view, whose roles follow from llama.cpp's names."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import fields, replace

from weightmill.errors import Problems, WrongTarget
from weightmill.models.decoder import names
from weightmill.models.decoder.anatomy import slots
from weightmill.models.decoder.model import DecoderConfig
from weightmill.models.reading.config import USUAL, Config
from weightmill.models.reading.family import Family, Graph
from weightmill.models.reading.fields import Fields
from weightmill.models.reading.naming import gguf_name
from weightmill.models.reading.rows import Found, Weight
from weightmill.models.reading.weights import Weights
from weightmill.sources.checkpoints.checkpoint import Checkpoint
from weightmill.tensors.recipes.tensor import Tensor
from weightmill.tensors.recipes.views import split

_ROLES = {
    name: role
    for role, name in (names.BEFORE_LAYERS | names.IN_LAYER | names.AFTER_LAYERS).items()
    if role != names.GATE_UP
}


def view_config(c: Config) -> DecoderConfig:
    return DecoderConfig(**{each.name: getattr(c, each.name) for each in fields(DecoderConfig)})


def table_config(table: Family, config: DecoderConfig, source: Checkpoint) -> Config:
    """For a model that was read as the decoder view, and so has no config.json."""
    c = Config(table, Fields({}, source.label, Problems()), Weights(table, source, {}))
    for name, value in vars(config).items():
        if name not in ("family", *table.config) and value != USUAL.get(name):
            raise WrongTarget(f"{source.label} has a {name} that no {table.title} model has.")
        setattr(c, name, value)
    return c


def decoder_view(c: Config, found: Iterable[Found]) -> tuple[DecoderConfig, dict[str, Tensor]]:
    config = view_config(c)
    shapes, tensors = {slot.name: slot.shape for slot in slots(config)}, dict[str, Tensor]()
    for each in found:
        members, parts = _members(c, each.row, each.row.ending), each.values
        if len(members) > len(parts):
            parts = split(parts[0], *(shapes[member][0] for member in members))
        tensors.update(zip(members, parts, strict=True))
    return config, {name: tensors[name] for name in shapes}


def from_view(c: Config, tensors: Mapping[str, Tensor]) -> Iterator[Found]:
    """The rows of a model that was read as the decoder view."""
    left = dict(tensors)
    for row in (row for row in c.table.tensors(c) if row.when and row.shape):
        for ending in (".weight", ".bias")[: 1 + row.bias]:
            members = ["wte" if c.tied and m == "lm_head" else m for m in _members(c, row, ending)]
            if absent := [member for member in members if member not in tensors]:
                raise WrongTarget(f"A {c.table.title} model needs {absent[0]}, which this lacks.")
            parts = tuple(left.pop(member, tensors[member]) for member in members)
            yield Found(replace(row, ending=ending, plus_one=False), "", parts)
    if left:
        raise WrongTarget(f"A {c.table.title} model has no place for {min(left)}.")


def _members(c: Config, row: Weight, ending: str) -> list[str]:
    """The canonical tensors whose rows follow each other in this one."""
    graph = c.table.gguf if isinstance(c.table.gguf, Graph) else Graph("")
    role = _ROLES[gguf_name(row, graph.name, c.table.prefix).removeprefix(row.block)]
    if role == "ffn.w1" and names.GATE_UP in graph.fused:
        role = names.GATE_UP
    roles = map(role.format, range(row.shape[0])) if row.stacked else names.FUSED.get(role, [role])
    layer = row.block.replace("blk.", "l")
    return [layer + each + ending.removeprefix(".weight") for each in roles]
