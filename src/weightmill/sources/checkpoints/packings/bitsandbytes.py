"""bitsandbytes: NF4 and FP4, with or without double quantisation, and LLM.int8."""

import math

from weightmill.dtypes import FLOATS, NUMPY
from weightmill.errors import WeightmillError
from weightmill.sources.checkpoints.mtp import text_config
from weightmill.sources.checkpoints.packings.parts import TORCH_FLOATS, Parts, misfit, retyped
from weightmill.sources.checkpoints.samples import sample_of
from weightmill.tensors.recipes.coded import Coded
from weightmill.tensors.recipes.stored_scales import Absmax, outline, parse_state
from weightmill.tensors.recipes.streams import unpacked, unsigned
from weightmill.tensors.recipes.views import reshape

HIGH_NIBBLE_FIRST = (1, 0)


def four_bits(parts: Parts, state_name: str) -> Coded:
    name, _, kind = state_name.rpartition(".quant_state.bitsandbytes__")
    packing = f"bitsandbytes {kind}"
    notes = parts.take(state_name, ["U8"], packing)
    weight = parts.take(name, NUMPY, packing)  # under FSDP, the bytes are stored as floats
    state = parse_state(sample_of(state_name, parts.tensors, parts.samples), state_name)
    shape, block = tuple(state["shape"]), state["blocksize"]
    size, cols = math.prod(shape), shape[-1]
    is_nested = "nested_blocksize" in state
    absmax = parts.take(f"{name}.absmax", ["U8"] if is_nested else FLOATS, packing)
    levels = parts.take(f"{name}.quant_map", FLOATS, packing)
    expected = [(absmax, -(-size // block)), (levels, 16)]
    nested = None
    if is_nested:
        nested = (
            parts.take(f"{name}.nested_quant_map", FLOATS, packing),
            parts.take(f"{name}.nested_absmax", FLOATS, packing),
        )
        expected += zip(nested, (256, -(-absmax.size // state["nested_blocksize"])), strict=True)
    spare = weight.nbytes - size // 2
    is_whole = cols % 2 == 0 and 0 <= spare < NUMPY[weight.dtype].itemsize
    if not is_whole or any(tensor.shape != (count,) for tensor, count in expected):
        raise misfit(f"{packing} {list(shape)}", weight, *(tensor for tensor, _ in expected))

    rows, group = size // cols, math.gcd(cols, block)
    codes = unpacked(retyped(weight, "U8", (rows, cols // 2)), 4, cols, HIGH_NIBBLE_FIRST)
    grid = (rows, cols // group)
    scales = Absmax(absmax.name, "F32", grid, absmax, block // group, notes, outline(state), nested)
    dtype = TORCH_FLOATS[state["dtype"]]
    return Coded(name, dtype, shape, packing, codes, 4, scales, group, levels=levels)


def eight_bits(parts: Parts, scales_name: str) -> Coded:
    packing, module = "bitsandbytes int8", scales_name.removesuffix("SCB")
    weight = parts.take(f"{module}weight", ["I8"], packing)
    largest = parts.take(scales_name, FLOATS, packing)
    order = parts.take_if_any(f"{module}weight_format", NUMPY, packing)
    if order is not None and any(sample_of(order.name, parts.tensors, parts.samples)):
        raise WeightmillError(
            f"{weight.name} is in the tiled order of one kind of GPU, which bitsandbytes itself no "
            "longer reads. Use the checkpoint that this one was quantised from."
        )
    if len(weight.shape) != 2 or largest.shape != (weight.rows,):
        raise misfit(packing, weight, largest)
    # Nothing among its tensors notes the type. transformers gives it the model's.
    holders = (parts.config, text_config(parts.config))
    declared = (str(holder.get(key)) for holder in holders for key in ("dtype", "torch_dtype"))
    dtype = next((TORCH_FLOATS[each] for each in declared if each in TORCH_FLOATS), "F32")
    codes, scales = unsigned(weight, 8), reshape(largest, (weight.rows, 1))
    return Coded(
        weight.name, dtype, weight.shape, packing, codes, 8, scales, weight.cols, factor=1 / 127
    )
