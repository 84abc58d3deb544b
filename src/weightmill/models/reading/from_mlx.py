"""Weights that mlx-lm has rearranged, put back into transformers' form by the family's table."""

import re

from weightmill.errors import WeightmillError, WrongTarget
from weightmill.models.reading.family import Family, Port
from weightmill.models.reading.registry import read_config
from weightmill.models.reading.wrapper import Tensors
from weightmill.sources.checkpoints.checkpoint import Checkpoint
from weightmill.tensors.recipes.arithmetic import less_one
from weightmill.tensors.recipes.tensor import Tensor
from weightmill.tensors.recipes.views import concatenate, reshape, transpose


def from_mlx(checkpoint: Checkpoint, tensors: Tensors) -> Tensors:
    """For a folder that MLX saved. Its stacks of experts and latent halves are joined already."""
    try:
        c = read_config(checkpoint, tensors=tensors)
    except WrongTarget:  # Only the formats that need no family can take it.
        return tensors
    port, saved, c.mtp_layers = c.table.mlx, c.saved, 0
    if port is None:
        return tensors
    if not port.is_reversible:
        raise WeightmillError(
            f"mlx-lm has multiplied the weights of {checkpoint.label} by {c.table.title}'s "
            "multipliers and rounded them. Convert the checkpoint that it was made from."
        )
    rows = [
        row
        for row in c.table.tensors(c)
        if row.when and row.modules and row.shape and not row.stacked
    ]
    # mlx-lm adds the 1 to the norms when it turns the convolutions, and not again.
    is_turned = any(_is_turned(saved.peek(f"{row.modules[0]}.weight")) for row in rows)
    restored = dict(tensors)
    for row in rows:
        for ending in (".weight", ".bias")[: 1 + row.bias]:
            own, theirs = row.modules[0] + ending, port.name_of(row.modules[0] + ending, row.name)
            name = saved.full_name(theirs)
            if name not in restored:
                continue
            tensor, name = restored.pop(name), name.removesuffix(theirs) + own
            if _is_turned(tensor):
                tensor = reshape(tensor, (tensor.shape[0], 1, tensor.shape[1]))
            elif row.transposed and ending == ".weight":
                tensor = transpose(tensor)
            elif row.plus_one and port.plus_one and is_turned:
                tensor = less_one(tensor)
            restored[name] = concatenate([restored[name], tensor]) if name in restored else tensor
    return {_prefixed(name, c.table, port): tensor for name, tensor in restored.items()}


def _prefixed(name: str, family: Family, port: Port) -> str:
    """With the prefix that transformers looks for, since output/bf16 keeps these names."""
    if port.model_type and name.startswith("language_model."):
        return re.sub(r"^model\.", "model.language_model.", name.removeprefix("language_model."))
    if not name.startswith(port.prefix):
        return name
    inner = name.removeprefix(port.prefix)
    return inner if inner.startswith(family.head) else family.prefix + inner


def _is_turned(kernels: Tensor | None) -> bool:
    """MLX has a convolution's channels last."""
    return kernels is not None and len(kernels.shape) == 3 and kernels.shape[1] > kernels.cols == 1
