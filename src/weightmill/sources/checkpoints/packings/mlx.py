"""MLX's quantised modules: a U32 weight with scales, and with biases in the affine mode."""

from collections.abc import Mapping
from typing import Any

from weightmill.dtypes import FLOATS
from weightmill.errors import WeightmillError
from weightmill.sources.checkpoints.packings.fp4 import MX_GROUP, NV_GROUP, fp4
from weightmill.sources.checkpoints.packings.parts import Parts, misfit, retyped
from weightmill.tensors.recipes.coded import E4M3, Coded
from weightmill.tensors.recipes.streams import unpacked
from weightmill.tensors.recipes.tensor import Tensor
from weightmill.tensors.recipes.views import reshape

BITS = range(1, 9)


def quantised_module(parts: Parts, name: str) -> Coded:
    module = name.removesuffix(".weight")
    words = parts.take(name, ["U32"], "MLX")
    scales = parts.take(f"{module}.scales", [*FLOATS, "U8"], "MLX")
    if len(words.shape) < 2 or words.shape[:-1] != scales.shape[:-1]:
        raise misfit("MLX", words, scales)
    if f"{module}.global_scale" in parts.tensors:
        raise WeightmillError(
            f"{name} is MLX's NVFP4 with a global scale, which is not supported. Widen the "
            "checkpoint with mlx_lm.convert --dequantize."
        )
    if scales.dtype == "U8":
        return _floats(name, words, scales)
    biases = parts.take(f"{module}.biases", [scales.dtype], "MLX")
    # The shapes give only the product of the bits and the group size.
    group = _group_size(parts.config, module)
    cols = scales.cols * group
    fitting = [bits for bits in BITS if cols * bits == words.cols * 32]
    if not fitting or biases.shape != scales.shape:
        raise misfit(f"MLX (in groups of {group})", words, scales, biases)
    bits, grid = fitting[0], (scales.rows, scales.cols)
    return Coded(
        name,
        scales.dtype,
        (*words.shape[:-1], cols),
        f"{bits}-bit MLX",
        unpacked(words, bits, cols),
        bits,
        reshape(scales, grid),
        group,
        biases=reshape(biases, grid),
    )


def _floats(name: str, words: Tensor, scales: Tensor) -> Coded:
    """The bytes that share a scale tell the mode."""
    if words.cols * 4 == scales.cols * MX_GROUP:
        shape = (*words.shape[:-1], words.cols * 4)
        codes = retyped(words, "U8", (words.rows, shape[-1]))
        exponents = retyped(scales, "F8_E8M0", (scales.rows, scales.cols))
        return Coded(name, "BF16", shape, "MXFP8", codes, 8, exponents, MX_GROUP, levels=E4M3)
    is_nv = words.cols * 8 == scales.cols * NV_GROUP
    return fp4(name, words, retyped(scales, "F8_E4M3") if is_nv else scales)


def _group_size(config: Mapping[str, Any], module: str) -> int:
    scheme = config.get("quantization") or config.get("quantization_config")
    own = scheme.get(module) if isinstance(scheme, Mapping) else None
    match own if isinstance(own, Mapping) else scheme:
        case {"group_size": int(size)} if size > 0:
            return size
    raise WeightmillError(
        f"{module} is quantised by MLX, and config.json does not give its group_size under "
        '"quantization". Use the config.json that MLX saved with these weights.'
    )
