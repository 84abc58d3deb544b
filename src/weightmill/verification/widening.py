"""FP8 weights widened by a second route, which shares no arithmetic with the build's."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from weightmill.dtypes import FP8, NUMPY, Array
from weightmill.errors import WeightmillError
from weightmill.sources.checkpoints.fp8 import quantization
from weightmill.tensors.recipes.tensor import CHUNK_ELEMENTS, Tensor

Block = tuple[int, int]

MX_BLOCK = (1, 32)  # of scales that are powers of two
RUNTIME_SCALE = re.compile(
    r"(.*)([._])(?:input_scale|input_scale_ub|input_zero_point|activation_scale|output_scale"
    r"|input_global_scale|output_zero_point|qscale_act)"
)
CACHE_SCALE = re.compile(r".*\.((k|v|kv|q|prob|prob_output)_scale|[kvq]_zero_point)")
CACHE_BIASES = (".k_proj.k_bias", ".v_proj.v_bias")


@dataclass(frozen=True, eq=False)
class Product(Tensor):
    """Codes times scales in float32, rounded to BF16."""

    codes: Tensor
    scales: Tensor
    height: int  # the rows under one grid of scales
    block: Block

    def grids(self) -> Array:
        """The scales as float32, one grid after another."""
        scales = self.scales.load()
        if self.scales.dtype == "U8":
            scales = scales.view(NUMPY["F8_E8M0"])
        return scales.astype(np.float32).reshape(-1, math.ceil(self.cols / self.block[1]))

    def read(self, rows: range, cols: range) -> Array:
        value_of = np.arange(256, dtype=np.uint8).view(NUMPY[self.codes.dtype]).astype(np.float32)
        grid, row = np.divmod(np.arange(rows.start, rows.stop), self.height)
        down = grid * math.ceil(self.height / self.block[0]) + row // self.block[0]
        across = np.arange(cols.start, cols.stop) // self.block[1]
        scales, codes = self.grids(), self.codes.read(rows, cols).view(np.uint8)
        window = np.empty(codes.shape, NUMPY["BF16"])
        step = max(1, CHUNK_ELEMENTS // 8 // max(1, len(cols)))
        with np.errstate(all="ignore"):
            for first in range(0, len(rows), step):
                band = slice(first, first + step)
                window[band] = value_of.take(codes[band]) * scales[down[band]].take(across, axis=1)
        return window


def widened(tensors: Mapping[str, Tensor], config: Mapping[str, Any]) -> dict[str, Tensor]:
    """The tensors with a `Product` for each FP8 weight, and without the scales."""
    scheme = quantization(config)
    blocks = _blocks(scheme) or [(128, 128)]
    weights = {name: tensor for name, tensor in tensors.items() if tensor.dtype in FP8}
    result = {
        name: tensor
        for name, tensor in tensors.items()
        if not ((weights or scheme) and _serves_runtime(name, tensors, scheme))
    }
    for name, codes in weights.items():
        spellings = [name + ending for ending in ("_scale_inv", "_scale", "_weight_scale")]
        spellings += [name.removesuffix(".weight") + end for end in (".scale", ".qscale_weight")]
        if ".shard_" in name:  # of a table, which has one scale
            spellings.append(name.rpartition(".shard_")[0] + ".weight_scale")
        scale = next((spelling for spelling in spellings if spelling in tensors), None)
        if scale is None:
            raise WeightmillError(f"{name} is FP8 and has no scale in the source.")
        result.pop(scale, None)
        result[name] = _product(codes, tensors[scale], blocks)
    return result


def _serves_runtime(name: str, tensors: Mapping[str, Tensor], scheme: Mapping[str, Any]) -> bool:
    if name.endswith(CACHE_BIASES):
        return True
    if CACHE_SCALE.fullmatch(name):
        return tensors[name].size == 1 or bool(scheme.get("kv_cache_scheme"))
    # It belongs to a module or to a stack of experts. Any other such name is a learned vector.
    match = RUNTIME_SCALE.fullmatch(name)
    return match is not None and (match[2] == "." or match[1] in tensors)


def _product(codes: Tensor, scales: Tensor, blocks: list[Block]) -> Product:
    stack, height = codes.shape[:-2], math.prod(codes.shape[-2:-1])
    for block in [*blocks, *[MX_BLOCK] * (scales.dtype in ("U8", "F8_E8M0"))]:
        grid = (math.ceil(height / block[0]), math.ceil(codes.cols / block[1]))
        # ModelOpt keeps the axes that ran inside each block.
        if scales.shape in ((*stack, *grid), (*stack, grid[0], 1, grid[1], 1)):
            break
    else:  # a scale for each equal run of whole rows: the tensor, an expert, or one row
        if scales.size == 0 or codes.rows % scales.size:
            raise WeightmillError(f"{scales.name} has a shape that fits no FP8 dialect.")
        height, block = codes.rows, (codes.rows // scales.size, codes.cols)
    return Product(codes.name, "BF16", codes.shape, codes, scales, height, block)


def _blocks(scheme: Mapping[str, Any]) -> list[Block]:
    sizes = [scheme.get("weight_block_size")]
    match scheme.get("global_quant_config"):  # Quark's
        case {"weight": {"qscheme": "per_group", "group_size": size}}:
            sizes.append([1, size])
        case {"weight": {"block_size": size}}:
            sizes.append(size)
    groups = scheme.get("config_groups")
    for group in groups.values() if isinstance(groups, Mapping) else ():
        weights = (group.get("weights") if isinstance(group, Mapping) else None) or {}
        grouped = weights.get("strategy") == "group"
        sizes.append([1, weights["group_size"]] if grouped else weights.get("block_structure"))
    sides = [size.split("x") if isinstance(size, str) else size for size in sizes if size]
    return [(int(rows), int(cols)) for rows, cols in sides]
