"""A model's linear layers, for a format that keeps the checkpoint's own names."""

from collections.abc import Callable
from dataclasses import dataclass

from weightmill.errors import WrongTarget
from weightmill.models.reading.naming import gguf_name
from weightmill.models.reading.registry import found_in, open_model
from weightmill.models.reading.rows import Weight
from weightmill.models.reading.wrapper import Tensors
from weightmill.sources.checkpoints.checkpoint import Checkpoint

# By llama.cpp's names: gates of one value a head, which are too narrow for quantised kernels.
_NARROW = ("ssm_alpha", "ssm_beta", "ssm_ba", "indexer.proj")


@dataclass(frozen=True)
class Linears:
    """By the names in the checkpoint."""

    kept: frozenset[str]  # all but the layers' plain matrices: ends, routers, towers, MTP and more
    renamed: Callable[[str], str]  # to the name that transformers gives it on loading


def linear_layers(checkpoint: Checkpoint, tensors: Tensors) -> Linears | None:
    """None for a model that no table describes. Missing or spare tensors are not refused."""
    try:
        c = open_model(checkpoint, tensors)
    except WrongTarget:
        return None
    c.mtp_layers, graph = 0, c.table.graph(c)
    plain: set[str] = set()
    for found in found_in(c):
        row = found.row
        if found.key and _is_plain(row):
            name = gguf_name(row, graph.name if graph else "", c.table.prefix)
            if name.removeprefix(row.block) not in _NARROW:
                plain.update(part.name for part in found.parts)
    return Linears(frozenset(tensors.keys() - plain), c.saved.renamed)


def _is_plain(row: Weight) -> bool:
    is_matrix = len(row.shape) == 2 + row.stacked and row.ending == ".weight"
    return is_matrix and "blk." in row.block and not (row.f32 or row.transposed or row.bare)
