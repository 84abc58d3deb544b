"""Experts that MLX has already quantised: in its checkpoints, or in per-expert files."""

import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from weightmill.dtypes import FLOATS
from weightmill.errors import Problems, WeightmillError
from weightmill.sources.checkpoints.checkpoint import Checkpoint
from weightmill.sources.checkpoints.files import read_json
from weightmill.sources.checkpoints.names import SPLIT_META
from weightmill.sources.checkpoints.safetensors import read_header
from weightmill.tensors.kernels.affine import BITS, GROUP_SIZES
from weightmill.tensors.recipes.affine import Packed
from weightmill.tensors.recipes.tensor import Stored, Tensor

MAX_EXPERT_FILES = 1 << 20
_EXPERT_FILE = re.compile(r"layer\d+_expert\d+\.safetensors")


def expert_file(layer: int, expert: int) -> str:
    return f"layer{layer:02d}_expert{expert:03d}.safetensors"


def packed(
    weight: Tensor, scales: Tensor, biases: Tensor, width: int | None, config: Mapping[str, Any]
) -> Packed:
    """The shapes give the bits and the group size, which a config may vary by module."""
    if width is None:
        scheme = config.get("quantization")
        group_size = scheme.get("group_size") if isinstance(scheme, Mapping) else None
        width = scales.cols * (group_size if isinstance(group_size, int) else 0)
    for bits in BITS:
        for group_size in GROUP_SIZES:
            if (
                weight.cols * 32 == width * bits
                and scales.cols * group_size == width
                and (biases.dtype, biases.shape) == (scales.dtype, scales.shape)
                and scales.dtype in FLOATS
            ):
                shape = (weight.rows, width)
                return Packed(weight.name, "F32", shape, weight, scales, biases, bits, group_size)
    raise WeightmillError(
        f"{weight.name} is {list(weight.shape)} an expert, with {scales.dtype} scales "
        f"{list(scales.shape)} and {biases.dtype} biases {list(biases.shape)}. That is no affine "
        f"quantisation of {width or 'any number of'} columns. Quantise the checkpoint again."
    )


def read_split_meta(folder: Path) -> tuple[list[int], dict[str, int]]:
    """The layers and the dimensions that a folder of experts declares."""
    path = folder / SPLIT_META
    meta = read_json(path)
    layers, dims = meta.get("moe_layers"), meta.get("dims")
    if not (
        isinstance(layers, list)
        and layers
        and all(type(layer) is int and 0 <= layer < 10**6 for layer in layers)
        and isinstance(dims, dict)
        and type(dims.get("num_experts")) is int
        and 0 < dims["num_experts"] * len(layers) <= MAX_EXPERT_FILES
    ):
        raise WeightmillError(
            f'{path} must list "moe_layers" and give "num_experts" in "dims", for at most '
            f"{MAX_EXPERT_FILES:,} experts in all. Split the experts again."
        )
    return sorted(set(layers)), {key: size for key, size in dims.items() if type(size) is int}


def open_split(checkpoint: Checkpoint, layers: Collection[int]) -> Checkpoint:
    """These layers of a folder of per-expert files, under the names that Qwen would give them."""
    folder = checkpoint.folder
    if not any(_EXPERT_FILE.fullmatch(path.name) for path in folder.iterdir()):
        raise WeightmillError(
            f"{checkpoint.label} has {SPLIT_META}, but no per-expert files such as "
            f"{expert_file(min(layers), 0)}. Use a local folder that has them, or the checkpoint."
        )
    dims = read_split_meta(folder)[1]
    problems = Problems()
    tensors: dict[str, Tensor] = {}
    for layer in layers:
        for expert in range(dims["num_experts"]):
            with problems.gathering():
                for part, held in read_header(folder / expert_file(layer, expert)).items():
                    name = f"model.layers.{layer}.mlp.experts.{expert}.{part}"
                    label = f"{part} in {expert_file(layer, expert)}"
                    tensors[name] = Stored(label, held.dtype, held.shape, held.path, held.offset)
    problems.raise_if_any()
    return replace(checkpoint, config={"quantization": dims}, tensors=tensors)
