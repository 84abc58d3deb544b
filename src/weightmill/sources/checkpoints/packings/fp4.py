"""FP4 (E2M1), two to a byte with the first in the low bits: NVFP4 and MXFP4."""

from collections.abc import Mapping
from dataclasses import replace

from weightmill.dtypes import FLOATS
from weightmill.sources.checkpoints.packings.parts import Parts, misfit, retyped
from weightmill.tensors.recipes.coded import E2M1, Coded, Rescaled
from weightmill.tensors.recipes.mxfp4 import repack
from weightmill.tensors.recipes.streams import Unpacked, unpacked
from weightmill.tensors.recipes.tensor import Tensor
from weightmill.tensors.recipes.views import reshape, stack, transpose, unstack

EXPONENTS = ("U8", "F8_E8M0")
MX_GROUP, NV_GROUP = 32, 16


def fp4(name: str, words: Tensor, scales: Tensor) -> Coded:
    """The type of the scales tells the two apart. Their libraries all widen them to BF16."""
    is_mx = scales.dtype in EXPONENTS
    packing, group = ("MXFP4", MX_GROUP) if is_mx else ("NVFP4", NV_GROUP)
    data = retyped(words, "U8")
    cols = data.cols * 2
    shape = (*data.shape[:-1], cols)
    if len(shape) < 2 or (*scales.shape[:-1], scales.cols * group) != shape:
        raise misfit(packing, words, scales)
    scales = retyped(scales, "F8_E8M0" if is_mx else scales.dtype, (scales.rows, scales.cols))
    codes = unpacked(data, 4, cols)
    return Coded(name, "BF16", shape, packing, codes, 4, scales, group, levels=E2M1)


def beside_its_scales(parts: Parts, saved_name: str, scales_name: str) -> Coded:
    """As compressed-tensors, ModelOpt, Quark and DeepSeek name them."""
    name = saved_name.removesuffix("_packed")
    words = parts.take(saved_name, ["U8", "I8"], "FP4")
    scales = parts.take(scales_name, [*EXPONENTS, "F8_E4M3"], "FP4")
    weight = fp4(name, words, scales)
    if scales.dtype in EXPONENTS:
        return weight
    divides = name != saved_name  # compressed-tensors does, and ModelOpt multiplies
    overall = parts.take(name + ("_global_scale" if divides else "_scale_2"), FLOATS, "NVFP4")
    if overall.size != 1:
        raise misfit("NVFP4", words, overall)
    blocks = weight.scales
    return replace(weight, scales=Rescaled(name, "F32", blocks.shape, blocks, overall, divides))


def ggml_blocks(weight: Tensor) -> Tensor | None:
    """The same values in ggml's MXFP4 blocks, if this is a whole weight as `fp4` read it."""
    if not (isinstance(weight, Coded) and weight.packing == "MXFP4"):
        return None
    codes = weight.codes
    return repack(codes.words, weight.scales) if type(codes) is Unpacked else None


def with_blocks_widened(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """transformers' MXFP4 experts, `<name>_blocks` and `<name>_scales`, as `<name>` of floats.

    Those are (experts, in, out), and the packed ones (experts, out, blocks, 16 bytes).
    """
    result = dict(tensors)
    for name in _blocks(tensors):
        blocks, scales = result.pop(f"{name}_blocks"), result.pop(f"{name}_scales")
        if len(blocks.shape) != 4 or scales.dtype not in EXPONENTS or not blocks.size:
            raise misfit("MXFP4", blocks, scales)
        words = reshape(blocks, (*blocks.shape[:2], blocks.shape[2] * blocks.cols))
        result[name] = stack([transpose(each) for each in unstack(fp4(name, words, scales))])
    return result


def _blocks(tensors: Mapping[str, Tensor]) -> list[str]:
    stems = [name.removesuffix("_blocks") for name in tensors if name.endswith("_blocks")]
    return [stem for stem in stems if f"{stem}_scales" in tensors]
