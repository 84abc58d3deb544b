"""Telling each packing by its tensors, and refusing those that are not read."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from weightmill.dtypes import FLOATS, FP8
from weightmill.errors import Problems, WeightmillError
from weightmill.sources.checkpoints.fp8 import SUPPORTED, quantization
from weightmill.sources.checkpoints.packings import bitsandbytes, compressed, fp4, gptq, mlx
from weightmill.sources.checkpoints.packings.parts import Parts
from weightmill.tensors.recipes.coded import Coded
from weightmill.tensors.recipes.tensor import Tensor

Reader = Callable[[Parts, str], Coded]

_READ = {
    *("bitsandbytes", "gptq", "awq", "auto-round", "compressed-tensors", "mxfp4", "nvfp4"),
    *("fp8", "fbgemm_fp8", "mxfp8", "modelopt", "quark"),
}
# Of these too, a config beside plain floats only tells of an earlier state. Others, such as
# BitNet, may round such weights as the model runs.
_SHOWN_BY_TENSORS = {"aqlm", "eetq", "gguf", "higgs", "hqq", "quanto", "spqr", "torchao", "vptq"}
_UNREAD = {
    ".absmax": "bitsandbytes weights that were saved without their quant_state",
    ".pre_quant_scale": "ModelOpt's smoothed weights",
    ".bitmask": "sparse compressed-tensors weights",
    ".act.scales": "an activation that AWQ scales as the model runs",
    ".weight_zero_point": "asymmetrically quantised floats",
}
_ORPHANS = (".qzeros", ".weight_shape", "_proj.biases")
CODES = frozenset({"I8", "U8", "I16", "U16", "I32", "U32"})  # the types that may hold codes


def unpack(
    tensors: Mapping[str, Tensor], config: Mapping[str, Any], samples: Mapping[str, bytes]
) -> dict[str, Tensor]:
    """The tensors with each packed weight as a `Coded`, and without its parts. FP8 stays."""
    scheme = quantization(config)
    narrow = [name for name, tensor in tensors.items() if tensor.dtype in CODES]
    _refuse_method(scheme, tensors, narrow)
    parts, problems = Parts(tensors, config, scheme, samples), Problems()
    weights = {}
    for name in [*narrow, *(name for name in tensors if name.endswith(".SCB"))]:
        if reader := _reader(name, tensors, scheme):
            with problems.gathering():
                weight = reader(parts, name)
                weights[weight.name] = weight
    problems.raise_if_any()
    result = {name: tensor for name, tensor in tensors.items() if name not in parts.taken}
    if twice := sorted(weights.keys() & result.keys()):
        raise WeightmillError(f"{twice[0]} is there both packed and plain. Remove the stale one.")
    _refuse_unread(result, [name for name in narrow if name in result] if scheme else [])
    result |= weights
    return {name: result[name] for name in sorted(result)} if weights else result


def is_spare_bias(name: str, saved: Mapping[str, Tensor]) -> bool:
    """AutoGPTQ saved a bias of zeros for each matrix that has none. transformers ignores them."""
    return name.endswith(".bias") and f"{name.removesuffix('bias')}qweight" in saved


def _reader(name: str, tensors: Mapping[str, Tensor], scheme: Mapping[str, Any]) -> Reader | None:
    """If this is the one tensor by which a packed weight is found."""
    (module, _, last), dtype = name.rpartition("."), tensors[name].dtype
    if last in ("bitsandbytes__nf4", "bitsandbytes__fp4"):
        return bitsandbytes.four_bits
    if last == "SCB":
        return bitsandbytes.eight_bits
    if last == "qweight":
        return gptq.qweight
    if last == "weight_packed" and dtype == "I32":
        return compressed.packed_integers
    if last == "weight" and dtype == "U32":
        return mlx.quantised_module
    if last not in ("weight", "weight_packed") or dtype not in ("U8", "I8"):
        return None
    for ending in ("weight_scale", "scale", "weight_scale_inv"):
        scales = tensors.get(f"{module}.{ending}")
        if scales is not None and scales.dtype not in FLOATS:
            return partial(fp4.beside_its_scales, scales_name=f"{module}.{ending}")
    # Other libraries give bytes and scales the same names, and another meaning.
    is_ours = scheme.get("quant_method") == "compressed-tensors"
    return compressed.bytewise_integers if is_ours and last == "weight" else None


def _refuse_method(
    scheme: Mapping[str, Any], tensors: Mapping[str, Tensor], narrow: list[str]
) -> None:
    method = str(scheme.get("quant_method") or "").lower()
    if not method or method in _READ:
        return
    is_stale = method in _SHOWN_BY_TENSORS and not narrow
    if not is_stale and not any(tensor.dtype in FP8 for tensor in tensors.values()):
        raise WeightmillError(f"config.json says that the weights are {method}. {SUPPORTED}")


def _refuse_unread(tensors: Mapping[str, Tensor], narrow: list[str]) -> None:
    endings = tuple(_UNREAD)
    for name in [name for name in tensors if name.endswith(endings)]:
        kind = next(kind for ending, kind in _UNREAD.items() if name.endswith(ending))
        raise WeightmillError(f"{name} belongs to {kind}. {SUPPORTED}")
    for name in [name for name in tensors if name.endswith(_ORPHANS)]:
        raise WeightmillError(f"{name} has no packed weight beside it. Get a complete copy.")
    for name in narrow:
        if name.endswith((".weight", ".weight_packed")):
            raise WeightmillError(f"{name} is quantised as {tensors[name].dtype}. {SUPPORTED}")
