"""Packed copies of a checkpoint, each with the values that its library gives the weights."""

import numpy as np
import torch
from checkpoint_forms import edit_json, weights_of, with_weights


def repacked(clean, folder, pack, scheme):
    """`pack(weight)` gives the tensors that replace a projection, by ending, and their values."""
    saved, values = {}, {}
    for name, weight in weights_of(clean).items():
        if name.endswith("_proj.weight"):
            parts, values[name] = pack(weight)
            stem = name.removesuffix("weight")
            saved |= {stem + end: each.contiguous().clone() for end, each in parts.items()}
        else:
            saved[name] = values[name] = weight
    with_weights(clean, folder, saved)
    edit_json(folder / "config.json", lambda config: config.update(quantization_config=scheme))
    return values


def bnb4(kind, nested, dtype=torch.bfloat16, block=64, storage=torch.uint8):
    def pack(weight):
        from bitsandbytes import functional

        codes, state = functional.quantize_4bit(
            weight.to(dtype),
            blocksize=block,
            compress_statistics=nested,
            quant_type=kind,
            quant_storage=storage,
        )
        parts = {f"weight.{end}": each for end, each in state.as_dict(packed=True).items()}
        return {"weight": codes, **parts}, functional.dequantize_4bit(codes, state)

    return pack, {"quant_method": "bitsandbytes", "load_in_4bit": True}


def bnb8():
    def pack(weight):
        from bitsandbytes import functional

        codes, largest, _ = functional.int8_vectorwise_quant(weight.half())
        parts = {"weight": codes, "SCB": largest, "weight_format": torch.tensor(0).byte()}
        return parts, functional.int8_vectorwise_dequant(codes, largest)

    return pack, {"quant_method": "bitsandbytes", "load_in_8bit": True}


def words(codes, bits):
    """Each row as one little-endian integer, cut into words."""
    stream = (codes.numpy()[..., None] >> np.arange(bits) & 1).reshape(len(codes), -1)
    return torch.from_numpy(np.packbits(stream, axis=1, bitorder="little").view(np.int32))


def rounded(weight, bits, index, symmetric):
    """Codes, scales and zeros by (out, group), and the values in float16."""
    top, groups = 2**bits - 1, range(int(index.max()) + 1)
    largest = torch.stack([weight[:, index == each].abs().amax(1) for each in groups], 1)
    scales = (2 * largest / top).half()
    zeros = torch.randint(0, top + 1, scales.shape, generator=torch.Generator().manual_seed(0))
    zeros = torch.full_like(zeros, 2 ** (bits - 1)) if symmetric else zeros
    codes = ((weight / scales[:, index]).round().long() + zeros[:, index]).clamp(0, top)
    return codes, scales, zeros, scales[:, index] * (codes - zeros[:, index]).half()


def gptq(bits, group=32, *, sym=False, act_order=False, layout="gptq"):
    def pack(weight):
        index = torch.arange(weight.shape[1]) // group
        if act_order:
            index = index[torch.randperm(len(index), generator=torch.Generator().manual_seed(0))]
        codes, scales, zeros, values = rounded(weight, bits, index, sym)
        stored = words(zeros.T, bits)
        if layout == "gptq":
            ones = words(torch.ones_like(zeros.T), bits)
            stored = words((zeros.T - 1) % 8, 3) if bits == 3 else stored - ones
        parts = {"qweight": words(codes, bits).T, "qzeros": stored, "scales": scales.T}
        return parts | {"g_idx": index.int()}, values

    scheme = {"quant_method": "gptq", "bits": bits, "group_size": group, "sym": sym}
    return pack, scheme | {"desc_act": act_order, "checkpoint_format": layout}


def auto_round(packing, layout):
    return gptq(4, layout=layout)[0], {"quant_method": "auto-round", "packing_format": packing}


def awq(version="gemm", group=32):
    def pack(weight):
        index = torch.arange(weight.shape[1]) // group
        codes, scales, zeros, values = rounded(weight, 4, index, symmetric=False)
        if version == "gemv":
            scales, zeros = (
                torch.nn.functional.pad(t, (0, -t.shape[1] % 8)) for t in (scales, zeros)
            )
            return {"qweight": words(codes, 4), "qzeros": words(zeros, 4), "scales": scales}, values
        order = torch.arange(len(weight)).reshape(-1, 4, 2).mT.flatten()
        parts = {"qweight": words(codes[order].T, 4), "qzeros": words(zeros[order].T, 4)}
        return parts | {"scales": scales.T}, values

    return pack, {"quant_method": "awq", "bits": 4, "group_size": group, "version": version}


def compressed(preset, form, dtype=torch.bfloat16, **changes):
    def pack(weight):
        from compressed_tensors.compressors import BaseCompressor
        from compressed_tensors.quantization import QuantizationArgs, preset_name_to_scheme
        from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

        scheme = preset_name_to_scheme(preset, ["Linear"])
        fields = scheme.weights.model_dump(exclude={"zp_dtype"}) | changes
        scheme.weights = args = QuantizationArgs(**fields)
        state = {"weight": weight.to(dtype)}
        groups = state["weight"].unflatten(1, (-1, args.group_size or weight.shape[1]))
        if args.strategy == "tensor_group":
            state["weight_global_scale"] = generate_gparam(groups.min(), groups.max())
        state["weight_scale"], state["weight_zero_point"] = calculate_qparams(
            groups.amin(2), groups.amax(2), args, state.get("weight_global_scale")
        )
        compressor = BaseCompressor.get_value_from_registry(form)
        parts = compressor.compress(state, scheme)
        return parts, compressor.decompress(parts, scheme)["weight"]

    return pack, {"quant_method": "compressed-tensors", "format": form}


def mlx(bits=4, group=64, mode="affine", dtype="bfloat16"):
    def pack(weight):
        import mlx.core as mx

        def to_torch(array):
            kind = getattr(torch, str(array.dtype).rpartition(".")[2])
            return torch.from_numpy(np.array(array.view(mx.uint8))).view(kind)

        options = {"group_size": group, "bits": bits, "mode": mode}
        parts = mx.quantize(mx.array(weight.numpy()).astype(getattr(mx, dtype)), **options)
        named = dict(zip(("weight", "scales", "biases"), map(to_torch, parts), strict=False))
        return named, to_torch(mx.dequantize(*parts, **options))

    return pack, {"group_size": group, "bits": bits, "mode": mode}


PACKINGS = {
    "nf4": bnb4("nf4", nested=False),
    "nf4-double": bnb4("nf4", nested=True),
    "fp4-double-f16": bnb4("fp4", nested=True, dtype=torch.float16),
    # Its blocks run on from row to row, and FSDP has it stored as floats.
    "nf4-long-blocks": bnb4("nf4", True, torch.float32, block=256, storage=torch.bfloat16),
    "int8": bnb8(),
    **{f"gptq{bits}": gptq(bits) for bits in (2, 3, 4, 8)},
    "gptq4-v2": gptq(4, layout="gptq_v2"),
    "gptq4-sym": gptq(4, 128, sym=True),
    "gptq8-sym": gptq(8, sym=True),
    "gptq3-act-order": gptq(3, act_order=True, layout="gptq_v2"),
    "gptq4-short-group": gptq(4, 96),
    "auto-round": auto_round("auto_round", "gptq_v2"),
    "auto-round-gptq": auto_round("auto_round:auto_gptq", "gptq"),
    "awq": awq(),
    "awq-gemv": awq("gemv"),
    "w4a16": compressed("W4A16", "pack-quantized"),
    "w4a16-asym": compressed("W4A16_ASYM", "pack-quantized", torch.float16, group_size=32),
    "w3a16-asym": compressed("W4A16_ASYM", "pack-quantized", num_bits=3),
    "w8a16": compressed("W8A16", "pack-quantized"),
    "w8a8": compressed("W8A8", "int-quantized"),
    "w8a8-asym": compressed("W8A8", "int-quantized", symmetric=False),
    "nvfp4": compressed("NVFP4A16", "nvfp4-pack-quantized"),
    "mxfp4": compressed("MXFP4A16", "mxfp4-pack-quantized"),
    **{f"mlx{bits}": mlx(bits) for bits in (2, 3, 4, 5, 6, 8)},
    "mlx4-f16": mlx(4, 32, dtype="float16"),
    "mlx-mxfp4": mlx(4, 32, "mxfp4"),
    "mlx-nvfp4": mlx(4, 16, "nvfp4"),
    "mlx-mxfp8": mlx(8, 32, "mxfp8"),
}
