"""Pairs FP8 weights with their scales, in each dialect, and refuses other quantisations."""

import math
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from weightmill.dtypes import FLOATS, FP8
from weightmill.errors import Problems, WeightmillError, WrongTarget
from weightmill.recipes.fp8 import Widened
from weightmill.recipes.tensor import Tensor
from weightmill.recipes.views import reshape

Block = tuple[int, int]

# DeepSeek's own inference checkpoints have grids and no quantization_config.
DEFAULT_BLOCK = (128, 128)
SCALE_TYPES = FLOATS | {"F8_E8M0", "U8"}
CONFIG_KEYS = ("quantization_config", "compression_config")
FP8_METHODS = ("fp8", "fbgemm_fp8", "mxfp8", "compressed-tensors", "modelopt", "quark")
SUPPORTED = (
    "Supported weights are F32, F16, BF16 and FP8 (e4m3fn, e5m2, e4m3fnuz): use the checkpoint "
    "that this one was quantised from."
)

# These scale what an FP8 runtime computes, and mean nothing once the weights are BF16.
_ACTIVATION_SCALES = ("input_scale", "input_scale_ub", "activation_scale", "output_scale")
_CACHE_SCALES = (".k_scale", ".v_scale", ".kv_scale", ".q_scale", ".prob_scale")
_FOREIGN = {
    "qweight": "GPTQ or AWQ",
    "absmax": "bitsandbytes",
    "SCB": "bitsandbytes",
    "weight_packed": "packed compressed-tensors",
    "weight_scale_2": "NVFP4",
}


def widen(tensors: Mapping[str, Tensor], config: Mapping[str, Any]) -> dict[str, Tensor]:
    """The tensors with each FP8 weight as lazy BF16, and without their scales."""
    scheme = quantization(config)
    weights = [name for name, tensor in tensors.items() if tensor.dtype in FP8]
    _refuse_foreign(tensors, scheme, bool(weights))
    blocks = _declared_blocks(scheme)
    problems = Problems()
    result = dict(tensors)
    for name in weights:
        found = [scale for scale in scale_names(name) if scale in tensors]
        for scale in found:
            result.pop(scale, None)
        try:
            result[name] = _widened(name, tensors[name], [tensors[s] for s in found], blocks)
        except WeightmillError as error:
            problems.add(str(error))
    quantized = bool(weights or scheme)
    for name, tensor in list(result.items()):
        if "scale" not in name:
            continue
        if quantized and _scales_activations(name, tensor, scheme):
            del result[name]
        elif complaint := _stray_scale(name, tensors, quantized):
            problems.add(complaint)
    problems.raise_if_any()
    return result


def scale_names(weight: str) -> tuple[str, ...]:
    """What each dialect calls the scale of this weight."""
    if weight.endswith(".weight"):
        return weight + "_scale_inv", weight + "_scale", weight.removesuffix("weight") + "scale"
    # A stack of experts is a parameter of its own, such as `experts.gate_up_proj`.
    return weight + "_scale_inv", weight + "_scale", weight + "_weight_scale"


def with_scales(chosen: Iterable[str], names: Collection[str]) -> set[str]:
    """The chosen names, and those of their scales, which may lie in other shards."""
    known, wanted = set(names), set(chosen)
    return wanted | {scale for name in wanted for scale in scale_names(name) if scale in known}


def quantization(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """The config's account of its quantisation, or nothing."""
    for holder in (config, config.get("text_config")):
        for key in CONFIG_KEYS:
            if isinstance(holder, Mapping) and isinstance(holder.get(key), Mapping):
                return dict(holder[key])
    return {}


def _refuse_foreign(
    tensors: Mapping[str, Tensor], scheme: Mapping[str, Any], has_fp8: bool
) -> None:
    method = scheme.get("quant_method")
    if scheme.get("load_in_4bit") or scheme.get("load_in_8bit"):
        method = "bitsandbytes"
    if method and str(method).lower() not in FP8_METHODS and not has_fp8:
        spelling = {"gptq": "GPTQ", "awq": "AWQ"}.get(str(method).lower(), method)
        raise WeightmillError(f"config.json says that the weights are {spelling}. {SUPPORTED}")
    for name, tensor in tensors.items():
        module, _, last = name.rpartition(".")
        if last in _FOREIGN:
            raise WeightmillError(f"{name} belongs to {_FOREIGN[last]} weights. {SUPPORTED}")
        if tensor.dtype == "U32" and last == "weight" and f"{module}.scales" in tensors:
            raise WrongTarget(f"{name} is already quantised by MLX. {SUPPORTED}")


def _declared_blocks(scheme: Mapping[str, Any]) -> list[Block]:
    sizes = [scheme.get("weight_block_size")]
    groups = scheme.get("config_groups")
    for group in groups.values() if isinstance(groups, Mapping) else ():
        weights = group.get("weights") if isinstance(group, Mapping) else None
        if isinstance(weights, Mapping):
            sizes.append(weights.get("block_structure"))
            if weights.get("strategy") == "group":
                sizes.append([1, weights.get("group_size")])
    return [_block(size) for size in sizes if size is not None]


def _block(size: Any) -> Block:
    if isinstance(size, str):  # older compressed-tensors writes "128x128"
        size = [int(side) if side.isdecimal() else side for side in size.split("x")]
    match size:
        case [int(rows), int(cols)] if 0 < rows < 1 << 31 and 0 < cols < 1 << 31:
            return rows, cols
    raise WeightmillError(
        f"config.json gives the FP8 block size as {size!r}. Set quantization_config."
        "weight_block_size to two positive integers, such as [128, 128]."
    )


def _widened(name: str, codes: Tensor, scales: list[Tensor], blocks: list[Block]) -> Widened:
    if not scales:
        raise WeightmillError(
            f"{name} is FP8 and has no scale: the checkpoint holds none of "
            f"{', '.join(scale_names(name))}. Get a complete copy of the checkpoint."
        )
    if len(scales) > 1:
        raise WeightmillError(
            f"{name} has two scales, {scales[0].name} and {scales[1].name}. Remove the stale one."
        )
    scale = scales[0]
    if scale.dtype not in SCALE_TYPES:
        raise WeightmillError(
            f"{scale.name} is {scale.dtype}. A scale must be a float, F8_E8M0 or U8 exponents."
        )
    height, block = _tiling(name, codes, scale, blocks)
    across = -(-codes.cols // block[1]) or 1
    grids = reshape(scale, (scale.size // across, across))
    return Widened(codes.name, "BF16", codes.shape, codes, grids, height, *block)


def _tiling(name: str, codes: Tensor, scale: Tensor, blocks: list[Block]) -> tuple[int, Block]:
    """The rows that one grid covers, and the size of a block in it."""
    shape, height = codes.shape, max(1, math.prod(codes.shape[-2:-1]))
    grids = {
        (*shape[:-2], -(-height // block[0]), -(-codes.cols // block[1])): block
        for block in blocks or [DEFAULT_BLOCK]
    }
    if scale.shape in grids:
        return height, grids[scale.shape]
    # Otherwise one scale covers all that lies under some leading axes: the whole tensor, an
    # expert or a row. Where blocks are declared, [1, 1] is a grid of the wrong size instead.
    for axes in range(max(1, len(shape))):
        padding = scale.shape[axes:]
        per_row = axes > 0 and axes == len(shape) - 1
        if (
            scale.shape[:axes] == shape[:axes]
            and all(side == 1 for side in padding)
            and (len(padding) == 1 if per_row else len(padding) < 2 or not blocks)
        ):
            return max(1, codes.rows), (max(1, math.prod(shape[axes:-1])), max(1, codes.cols))
    expected = " or ".join(f"{list(grid)} for blocks of {list(b)}" for grid, b in grids.items())
    raise WeightmillError(
        f"{scale.name} has shape {list(scale.shape)}, which fits no FP8 dialect: {name} is "
        f"{list(shape)}, so it takes one scale, one per row, or {expected}. Check "
        "quantization_config.weight_block_size in config.json."
    )


def _scales_activations(name: str, tensor: Tensor, scheme: Mapping[str, Any]) -> bool:
    if name.endswith(_CACHE_SCALES):
        # Some architectures have a learned vector of the same name.
        return tensor.size == 1 or bool(scheme.get("kv_cache_scheme"))
    return name.endswith(_ACTIVATION_SCALES)


def _stray_scale(name: str, tensors: Mapping[str, Tensor], quantized: bool) -> str | None:
    """The complaint about a weight's scale that no FP8 weight has claimed."""
    module, _, last = name.rpartition(".")
    if last not in ("weight_scale_inv", "weight_scale", "scale"):
        return None
    weight = tensors.get(f"{module}.weight")
    if weight is not None and weight.dtype not in FLOATS:
        return f"{weight.name} is quantised as {weight.dtype}. {SUPPORTED}"
    if last == "scale" or (last == "weight_scale" and not quantized):
        return None  # an ordinary parameter
    if weight is None:
        return f"{name} is the scale of {module}.weight, which is missing. Get a complete copy."
    return (
        f"{name} is the scale of a weight that is {weight.dtype}, not FP8, so it may or may not "
        "have been applied. Use the FP8 checkpoint, or remove the scale if it has been."
    )
