"""Holds our widening of a packed source to that of the library which packed it."""

from collections.abc import Callable, Mapping
from importlib.util import find_spec
from typing import Any

import numpy as np

from weightmill.dtypes import Array
from weightmill.tensors.recipes.coded import Coded
from weightmill.tensors.recipes.tensor import Tensor
from weightmill.verification.checks import Finding, NotRun
from weightmill.verification.reference import attempting, require_torch

Parts = Mapping[str, Tensor]  # the saved tensors of one module, by their names inside it
Widen = Callable[[Coded, Parts], Array]


def by_library(weights: Mapping[str, Coded], saved: Parts) -> dict[str, list[tuple[Coded, Parts]]]:
    """One weight of each packing and shape, since the others take the same steps.

    The libraries of GPTQ and AWQ, and ModelOpt, have no function that widens a saved weight.
    """
    samples = {(each.packing, each.shape): name for name, each in reversed(list(weights.items()))}
    found: dict[str, list[tuple[Coded, Parts]]] = {}
    for name in samples.values():
        weight, module = weights[name], name.removesuffix("weight")
        parts = {own.removeprefix(module): saved[own] for own in saved if own.startswith(module)}
        if weight.index is not None:  # which compressed-tensors no longer reads
            continue
        if weight.packing.startswith("bitsandbytes"):
            found.setdefault("bitsandbytes", []).append((weight, parts))
        elif weight.packing.startswith("compressed-tensors") or "weight_packed" in parts:
            found.setdefault("compressed_tensors", []).append((weight, parts))
        elif parts.keys() >= {"weight", "scales"}:
            found.setdefault("mlx", []).append((weight, parts))
    return found


def check_widening(samples: Mapping[str, list[tuple[Coded, Parts]]]) -> Finding:
    faults = []
    for library, weights in samples.items():
        if not find_spec(library):
            raise NotRun(f"{library} is not installed, and it packed the source. Install it.")
        for weight, parts in weights:
            with attempting(f"{library} cannot widen {weight.name}"):
                theirs = WIDEN[library](weight, parts)
            ours = weight.load().astype(np.float32)
            if theirs.shape != ours.shape or not np.array_equal(ours, theirs, equal_nan=True):
                faults.append(f"{weight.name} is widened to other values than {library} gives")
    figures = {"reference": ", ".join(samples), "tensors": sum(map(len, samples.values()))}
    return Finding(faults, figures)


def _in_torch(parts: Parts) -> dict[str, Any]:
    require_torch("Widening by the source's library")
    import torch

    types = {"BF16": torch.bfloat16, "F8_E4M3": torch.float8_e4m3fn, "F8_E8M0": torch.uint8}

    def tensor(part: Tensor) -> Any:
        values = part.load().copy()
        if part.dtype not in types:
            return torch.from_numpy(values)
        return torch.from_numpy(values.view(f"u{values.itemsize}")).view(types[part.dtype])

    return {name: tensor(part) for name, part in parts.items()}


def _by_bitsandbytes(weight: Coded, parts: Parts) -> Array:
    held = _in_torch(parts)
    from bitsandbytes import functional

    library: Any = functional
    if "SCB" in held:
        values = library.int8_vectorwise_dequant(held["weight"], held["SCB"])
    else:
        state = {name: part for name, part in held.items() if name.startswith("weight.")}
        values = library.dequantize_4bit(held["weight"], library.QuantState.from_dict(state, "cpu"))
    return np.asarray(values.float())


def _by_compressed_tensors(weight: Coded, parts: Parts) -> Array:
    held = _in_torch(parts)
    from compressed_tensors import compressors, quantization

    library: Any = quantization
    if weight.levels is not None:
        form = f"{weight.packing.lower()}-pack-quantized"
        scheme = library.preset_name_to_scheme(f"{weight.packing}A16", ["Linear"])
    else:
        form = "pack-quantized" if "weight_packed" in held else "int-quantized"
        grouped = {"strategy": "group", "group_size": weight.group}
        tiling = grouped if weight.group < weight.cols else {"strategy": "channel"}
        symmetric = "weight_zero_point" not in held
        arguments = library.QuantizationArgs(num_bits=weight.bits, symmetric=symmetric, **tiling)
        scheme = library.QuantizationScheme(targets=["Linear"], weights=arguments)
    compressor = compressors.BaseCompressor.get_value_from_registry(form)
    return np.asarray(compressor.decompress(held, scheme)["weight"].float())


def _by_mlx(weight: Coded, parts: Parts) -> Array:
    import mlx.core as mx

    def array(part: Tensor) -> Any:
        values = part.load()
        is_bf16 = part.dtype == "BF16"
        return mx.array(values.view(np.uint16)).view(mx.bfloat16) if is_bf16 else mx.array(values)

    codes, scales = array(parts["weight"]), array(parts["scales"])
    biases = array(parts["biases"]) if "biases" in parts else None
    mode = weight.packing.lower() if biases is None else "affine"
    values = mx.dequantize(codes, scales, biases, weight.group, weight.bits, mode)
    return np.array(values.astype(mx.float32))


WIDEN: Mapping[str, Widen] = {
    "bitsandbytes": _by_bitsandbytes,
    "compressed_tensors": _by_compressed_tensors,
    "mlx": _by_mlx,
}
