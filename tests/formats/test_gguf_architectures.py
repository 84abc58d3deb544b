"""An architecture that only the current llama.cpp knows gets that program's types."""

import ctypes
from ctypes import byref, c_bool, c_char_p, c_int, c_int64, c_size_t, c_uint32, c_void_p

import numpy as np
from gguf import GGUFValue, GGUFValueType
from support import current_llama_cpp

from weightmill.formats.gguf.architectures import ARCHITECTURES
from weightmill.formats.gguf.encodings import encodings
from weightmill.formats.gguf.mixes import file_type, in_order
from weightmill.formats.gguf.model import GgufModel, Placed
from weightmill.gguf_types import ENCODINGS
from weightmill.tensors.recipes.tensor import constant

IN_LAYER = """
    attn_q_a attn_q_b attn_k_b attn_v_b attn_kv_a_mqa attn_qkv_gate attn_gate attn_ve_gate attn_k
    ffn_up ffn_down ffn_latent_up nextn.eh_proj hc_attn_fn indexer.attn_q_b indexer.attn_k
    indexer.proj indexer.k_proj indexer_compressor_ape ssm_f_a ssm_g_b ssm_beta engram_gate conv_dw
    mudd_w attn_conv attn_res_query loop_gate ffn_router_up cca_conv_grp attn_pass_lora_a
    ffn_exp_embd ffn_gate_tid2eid ffn_down_exps
"""
OUTSIDE = "token_embd output decision.fc depth_mem_k cont_gate stream_embd a.conv1d.0"
NAMES = [f"blk.{layer}.{name}" for layer in range(2) for name in IN_LAYER.split()] + OUTSIDE.split()


class Model(ctypes.Structure):
    """The width, the inner width, the layers, heads, key heads and experts, and heads' lengths."""

    _fields_ = (("architecture", c_char_p), ("numbers", c_uint32 * 8))


class Parameters(ctypes.Structure):
    _fields_ = (("opaque", c_int64 * 64),)


class Context(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("buffer", c_void_p), ("no_alloc", c_bool))


def their_types(architecture, tensors, dtype):
    """Through the library's entry points for tests, which need none of a model's other fields."""
    library = ctypes.CDLL(str(current_llama_cpp() / "libllama.so"))

    def call(name, *arguments, result=c_void_p):
        function = getattr(library, name)
        function.restype = result
        returned = function(*arguments)
        return c_void_p(returned) if result is c_void_p else returned

    context = call("ggml_init", Context(1 << 20, None, True))
    made = (c_void_p * len(tensors))()
    for at, tensor in enumerate(tensors):
        axes = (c_int64 * len(tensor.shape))(*reversed(tensor.shape))
        made[at] = handle = call("ggml_new_tensor", context, 0, len(axes), axes)
        call("ggml_set_name", handle, tensor.name.encode())
    numbers = Model(architecture.encode(), (256, 256, 2, 4, 1, 3, 64, 64))
    model = call("_Z31llama_quant_model_from_metadataPK22llama_quant_model_desc", byref(numbers))
    parameters = call("llama_model_quantize_default_params", result=Parameters)
    start = "_Z16llama_quant_initPK11llama_modelPK27llama_model_quantize_params"
    state, types = call(start, model, byref(parameters)), (c_int * len(tensors))()
    compute = "_Z25llama_quant_compute_typesP19quantize_state_impl11llama_ftypePP11ggml_tensorP9ggml_typem"  # noqa: E501
    call(compute, state, int(file_type(dtype)), made, types, c_size_t(len(tensors)))
    call("llama_model_free", model)
    call("ggml_free", context)
    names = {kind.number: name for name, kind in ENCODINGS.items()}
    return {tensor.name: names[number] for tensor, number in zip(tensors, types, strict=True)}


def test_later_architectures_get_the_types_of_the_current_llama_cpp():
    part = constant("values", np.zeros((1, 256), np.float32))
    shapes = {name: (3, 2, 256) if "_exps" in name or "_b" in name else (2, 256) for name in NAMES}
    tensors = in_order(Placed(f"{name}.weight", shape, (part,)) for name, shape in shapes.items())
    counts = {"block_count": 2, "attention.head_count": 4, "attention.head_count_kv": 1}
    later = [name for name, rules in ARCHITECTURES.items() if rules.is_later]
    assert len(later) > 50
    for name in later:
        fields = {
            f"{name}.{key}": GGUFValue(count, GGUFValueType.UINT32)
            for key, count in (counts | {"expert_count": 3}).items()
        }
        for dtype in ("q8", "q4_k_m", "iq2_m", "mxfp4_moe"):
            ours = encodings(GgufModel(name, fields, {}, tensors), dtype)
            assert ours == their_types(name, tensors, dtype), (name, dtype)
