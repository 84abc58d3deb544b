"""Pairs FP8 weights with their scales, in each dialect."""

import math
import re
from collections.abc import Collection, Iterable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from weightmill.dtypes import FLOATS, FP8
from weightmill.errors import Problems, WeightmillError, WrongTarget
from weightmill.sources.checkpoints.checkpoint import Checkpoint
from weightmill.sources.checkpoints.files import read_json
from weightmill.sources.checkpoints.names import PARAMS
from weightmill.tensors.recipes.fp8 import Widened
from weightmill.tensors.recipes.tensor import Tensor
from weightmill.tensors.recipes.views import reshape

Block = tuple[int, int]
Shape = tuple[int, ...]

# DeepSeek's own inference checkpoints have grids and no quantization_config.
DEFAULT_BLOCK = (128, 128)
SCALE_TYPES = FLOATS | {"F8_E8M0", "U8"}
CONFIG_KEYS = ("quantization_config", "compression_config")
MX_BLOCK = (1, 32)
SUPPORTED = (
    "Supported weights are F32, F16, BF16 and FP8, and those of bitsandbytes, GPTQ, AWQ, "
    "compressed-tensors and MLX: use the checkpoint that this one was quantised from."
)

# These scale what an FP8 runtime computes, and mean nothing once the weights are BF16.
_ACTIVATION_SCALES = (
    *("input_scale", "input_scale_ub", "input_global_scale", "input_zero_point"),
    *("activation_scale", "output_scale", "output_zero_point", "qscale_act"),
)
_CACHE_SCALES = (
    *(".k_scale", ".v_scale", ".kv_scale", ".q_scale", ".prob_scale", ".prob_output_scale"),
    *(".k_zero_point", ".v_zero_point", ".q_zero_point"),
)
_CACHE_BIASES = (".k_proj.k_bias", ".v_proj.v_bias")  # taken off to store, and added back
# The runs of rows in which a huge embedding is saved, with one scale for them all.
_SHARD = re.compile(r"(.*)\.shard_\d+\.weight")
_SCHEME_FILES = ("quantize_config.json", "quant_config.json", "hf_quant_config.json")
_FOLDED_TRANSFORMS = ("weight_input", "weight_output")
_QUARK_ROTATIONS = ("online_r1_rotation", "r3", "r4")


class _Tiling(NamedTuple):
    height: int  # the rows that one grid covers
    block: Block
    grids: Block  # the shape of all grids, one below the other


def widen(tensors: Mapping[str, Tensor], config: Mapping[str, Any]) -> dict[str, Tensor]:
    """The tensors with each FP8 weight as lazy BF16, and without their scales."""
    scheme = quantization(config)
    weights = [name for name, tensor in tensors.items() if tensor.dtype in FP8]
    blocks = _declared_blocks(scheme) if weights else ()
    _refuse_transforms(scheme)
    flat_rows = _has_flat_rows(scheme)
    problems = Problems()
    result = dict(tensors)
    for name in weights:
        scales = []
        for scale in scale_names(name):
            if scale in tensors:
                scales.append(tensors[scale])
                result.pop(scale, None)
        try:
            result[name] = _widened(name, tensors[name], scales, blocks, flat_rows)
        except WeightmillError as error:
            problems.add(str(error))
    quantized = bool(weights or scheme)
    for name in [n for n in result if "scale" in n or n.endswith(("_zero_point", *_CACHE_BIASES))]:
        if quantized and _scales_activations(name, tensors, scheme):
            del result[name]
        elif complaint := _stray_scale(name, tensors, quantized):
            problems.add(complaint)
    problems.raise_if_any()
    return result


def quantization_holder(checkpoint: Checkpoint) -> Mapping[str, Any]:
    """The config to widen by. Older tools, and Mistral, declare a quantisation in another file."""
    config, files = checkpoint.config, checkpoint.companions
    if quantization(config):
        return config
    schemes = [quantization(read_json(files[PARAMS]))] if PARAMS in files else []
    schemes += [read_json(files[name]) for name in _SCHEME_FILES if name in files]
    return next(({**config, CONFIG_KEYS[0]: scheme} for scheme in schemes if scheme), config)


def has_mxfp4(config: Mapping[str, Any]) -> bool:
    """Whether the config says that experts are held as `<name>_blocks` and `<name>_scales`."""
    return quantization(config).get("quant_method") == "mxfp4"


def refuse_mxfp4(config: Mapping[str, Any], target: str) -> None:
    if has_mxfp4(config):
        raise WrongTarget(
            f"The source's experts are MXFP4, which {target} cannot hold. Build output/bf16, "
            "and use that as the source."
        )


def scale_names(weight: str) -> tuple[str, ...]:
    """What each dialect calls the scale of this weight."""
    if weight.endswith(".weight"):
        module = weight.removesuffix("weight")
        own = weight + "_scale_inv", weight + "_scale", module + "scale", module + "qscale_weight"
        shard = _SHARD.fullmatch(weight)
        return (*own, f"{shard[1]}.weight_scale") if shard else own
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


def _refuse_transforms(scheme: Mapping[str, Any]) -> None:
    """Rotations that were folded into the weights on both sides are no concern of ours."""
    groups = _part(scheme, "transform_config", "config_groups")
    places = [
        str(step.get("location") if isinstance(step, Mapping) else step)
        for name in groups
        for step in _listed(_part(groups, name).get("apply"))
    ]
    found = [f"transform_config at {p}" for p in places if p not in _FOLDED_TRANSFORMS]
    for step in _listed(scheme.get("algo_config")):
        if isinstance(step, Mapping):
            found += [f"algo_config with {key}" for key in _QUARK_ROTATIONS if step.get(key)]
    if scheme.get("rotation"):  # GPTQModel's
        found.append("rotation")
    if found:
        raise WeightmillError(
            f"config.json has a quantization_config whose {found[0]} rotates activations as the "
            "model runs. The weights are rotated to match, and no output can hold that step. "
            + SUPPORTED
        )


def _part(document: Any, *keys: str) -> Mapping[str, Any]:
    for key in keys:
        document = document.get(key) if isinstance(document, Mapping) else None
    return document if isinstance(document, Mapping) else {}


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []


def _has_flat_rows(scheme: Mapping[str, Any]) -> bool:
    """Whether a square weight's flat scale is one for each row. It could be one for each column."""
    if scheme.get("quant_method") == "quark":
        return _part(scheme, "global_quant_config", "weight").get("ch_axis") in (0, -2, None)
    return scheme.get("quant_method") == "modelopt"


def _declared_blocks(scheme: Mapping[str, Any]) -> tuple[Block, ...]:
    quark = _part(scheme, "global_quant_config", "weight")
    sizes = [scheme.get("weight_block_size"), quark.get("block_size")]
    if quark.get("qscheme") == "per_group":
        sizes.append([1, quark.get("group_size")])
    groups = scheme.get("config_groups")
    for group in groups.values() if isinstance(groups, Mapping) else ():
        weights = group.get("weights") if isinstance(group, Mapping) else None
        if isinstance(weights, Mapping):
            sizes.append(weights.get("block_structure"))
            if weights.get("strategy") == "group":
                sizes.append([1, weights.get("group_size")])
    return tuple(_block(size) for size in sizes if size is not None)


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


def _widened(
    name: str, codes: Tensor, scales: list[Tensor], blocks: tuple[Block, ...], flat_rows: bool
) -> Widened:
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
    if scale.dtype not in FLOATS and scale.shape in _grids(codes.shape, (MX_BLOCK,)):
        blocks = (MX_BLOCK,)
    if scale.shape == codes.shape[:-1] and (flat_rows or scale.cols != codes.cols):
        scale = reshape(scale, (*scale.shape, 1))
    elif len(scale.shape) == len(codes.shape) + 2 and scale.shape[-3::2] == (1, 1):
        # ModelOpt keeps the axes that ran inside each block: [down, 1, across, 1].
        scale = reshape(scale, (*scale.shape[:-3], scale.shape[-2]))
    tiling = _tiling(codes.shape, scale.shape, blocks)
    if tiling is None:
        expected = " or ".join(
            f"{list(grid)} for blocks of {list(block)}"
            for grid, block in _grids(codes.shape, blocks).items()
        )
        raise WeightmillError(
            f"{scale.name} has shape {list(scale.shape)}, which fits no FP8 dialect: {name} is "
            f"{list(codes.shape)}, so it takes one scale, a column of one per row, or "
            f"{expected}. Check quantization_config.weight_block_size in config.json."
        )
    if scale.shape != tiling.grids:
        scale = reshape(scale, tiling.grids)
    return Widened(codes.name, "BF16", codes.shape, codes, scale, tiling.height, *tiling.block)


def _grids(shape: Shape, blocks: tuple[Block, ...]) -> dict[Shape, Block]:
    """The shape that a weight's scale has for each size of block."""
    height, cols = (1, 1, *shape)[-2:]
    return {
        (*shape[:-2], -(-max(1, height) // block[0]), -(-cols // block[1])): block
        for block in blocks or [DEFAULT_BLOCK]
    }


# Tens of thousands of weights share a few shapes.
@lru_cache
def _tiling(shape: Shape, scale: Shape, blocks: tuple[Block, ...]) -> _Tiling | None:
    height, cols = (max(1, side) for side in (1, 1, *shape)[-2:])
    if block := _grids(shape, blocks).get(scale):
        across = -(-cols // block[1])
        return _Tiling(height, block, (math.prod(scale) // across, across))
    # Otherwise one scale covers all that lies under some leading axes: the whole tensor, an
    # expert or a row. Where blocks are declared, [1, 1] is a grid of the wrong size instead.
    for axes in range(max(1, len(shape))):
        padding = scale[axes:]
        per_row = axes > 0 and axes == len(shape) - 1
        if (
            scale[:axes] == shape[:axes]
            and all(side == 1 for side in padding)
            and (len(padding) == 1 if per_row else len(padding) < 2 or not blocks)
        ):
            block = (max(1, math.prod(shape[axes:-1])), cols)
            return _Tiling(max(1, math.prod(shape[:-1])), block, (math.prod(scale), 1))
    return None


def _scales_activations(
    name: str, tensors: Mapping[str, Tensor], scheme: Mapping[str, Any]
) -> bool:
    """Some architectures have learned vectors with like names, such as `correct_output_scale`."""
    if name.endswith(_CACHE_BIASES):
        return True
    if name.endswith(_CACHE_SCALES):
        return tensors[name].size == 1 or bool(scheme.get("kv_cache_scheme"))
    owners = [name.removesuffix(end) for end in _ACTIVATION_SCALES if name.endswith(end)]
    return any(owner.endswith(".") or owner[:-1] in tensors for owner in owners)


def _stray_scale(name: str, tensors: Mapping[str, Tensor], quantized: bool) -> str | None:
    """The complaint about a weight's scale that no FP8 weight has claimed."""
    module, _, last = name.rpartition(".")
    stack = name.removesuffix("_inv").removesuffix("_scale").removesuffix("_weight")
    weight = tensors.get(stack if stack != name and stack in tensors else f"{module}.weight")
    if weight is not None and weight.dtype not in FLOATS | FP8:
        return f"{weight.name} is quantised as {weight.dtype}. {SUPPORTED}"
    if not (last.endswith("_scale_inv") or (last == "weight_scale" and quantized)):
        return None  # an ordinary parameter
    if weight is None:
        return f"{name} is the scale of {stack}, which is missing. Get a complete copy."
    return (
        f"{name} is the scale of a weight that is {weight.dtype}, not FP8, so it may or may not "
        "have been applied. Use the FP8 checkpoint, or remove the scale if it has been."
    )
