"""Which encoding llama-quantize of build 9222 gives each tensor, from GGUF's names and fields."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from gguf import Keys, LlamaFileType

from weightmill.formats.gguf.model import GgufModel, Placed
from weightmill.gguf_types import fitting, label

OUTPUT = "output.weight"
EMBEDDINGS = ("token_embd.weight", "per_layer_token_embd.weight")

# Matrices that are small, or that llama.cpp uses otherwise than in a product.
_NEVER_QUANTISED = re.compile(
    r"""
    ^(position_embd|token_types)\.weight$
    | (_norm | ffn_gate_inp | shortconv\.conv | attn_rel_b)\.weight
    | time_mix_(first | [wva][012] | g[12] | decay_w[12] | lerp_fused)\.weight
    | altup | laurel | per_layer_model_proj | ssm_conv1d
    | \.(position_embd | rel_pos | patch_embd | patch_merger) | sam\.(pos_embd | neck\. | net_)
    """,
    re.VERBOSE,
)
_LAYER = re.compile(r"blk\.([0-9]{1,9})")
_VALUES = ("attn_v.weight", "attn_qkv.weight", "attn_kv_b.weight")
# llama.cpp takes a model with this many layers for one of 70B.
_LAYERS_OF_70B = {"llama": 80, "llama-embed": 80, "deci": 80, "olmo": 80, "qwen2": 80, "jais2": 68}


@dataclass(frozen=True)
class _Traits:
    layers: int
    experts: int
    has_wide_groups: bool  # four query heads or more share a key, in the first layer
    is_70b: bool
    is_falcon: bool
    has_matrix: bool


def file_type(dtype: str) -> LlamaFileType:
    return LlamaFileType["ALL_F32" if dtype == "f32" else f"MOSTLY_{label(dtype)}"]


def trimmed(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The shape as ggml counts axes: without the leading ones of length 1."""
    return trimmed(shape[1:]) if len(shape) > 1 and shape[0] == 1 else shape


def is_quantisable(name: str, shape: tuple[int, ...]) -> bool:
    return len(trimmed(shape)) > 1 and name.endswith("weight") and not _NEVER_QUANTISED.search(name)


def in_order(tensors: Iterable[Placed]) -> list[Placed]:
    """As llama-quantize visits and writes them."""
    return sorted(tensors, key=lambda tensor: (_layer(tensor.name), tensor.name))


def mix(
    model: GgufModel, tensors: Sequence[Placed], dtype: str, *, has_matrix: bool
) -> Iterator[tuple[str, str]]:
    """The name and the encoding of each of `tensors`.

    They are the quantisable ones that no pattern claims. llama-quantize numbers layers by counting
    these alone, so a pattern for one layer moves the choices for later ones.
    """
    traits = _traits(model, has_matrix)
    names = [tensor.name for tensor in model.tensors]
    outputs = (OUTPUT,) if OUTPUT in names else EMBEDDINGS
    value_count = sum(map(_is_values, names))
    usual = re.sub(r"(?<=_k)_[sml]$", "", dtype)
    values_seen = downs_seen = 0
    for tensor in in_order(tensors):
        name, cols = tensor.name, tensor.shape[-1]
        if name in outputs:
            encoding = "q8_0" if traits.is_falcon or fitting(usual, cols) != usual else "q6_k"
        elif _is_values(name):
            encoding = _values(dtype, usual, traits, values_seen, value_count)
            values_seen += 1
        elif "attn_k.weight" in name:
            encoding = "q8_0" if traits.experts == 8 else usual
        elif "attn_output.weight" in name:
            encoding = _attention_output(dtype, traits) or usual
        elif "ffn_down" in name:
            layer = _layer(name) if traits.experts > 1 else downs_seen
            encoding = _down(dtype, traits, layer) or usual
            downs_seen += 1
        else:
            encoding = usual
        yield name, fitting(encoding, cols)


def _traits(model: GgufModel, has_matrix: bool) -> _Traits:
    def count(key: str, default: int = 0) -> int:
        field = model.fields.get(key.format(arch=model.architecture))
        first = np.ravel([] if field is None else field.value)[:1]
        return int(first[0]) if first.size and first.dtype.kind in "iu" else default

    layers, heads = count(Keys.LLM.BLOCK_COUNT), count(Keys.Attention.HEAD_COUNT)
    key_heads = count(Keys.Attention.HEAD_COUNT_KV, heads)
    is_65b = model.architecture in ("llama", "llama-embed") and heads == key_heads
    return _Traits(
        layers,
        experts=count(Keys.LLM.EXPERT_COUNT),
        has_wide_groups=0 < 4 * key_heads <= heads,
        is_70b=_LAYERS_OF_70B.get(model.architecture) == layers and not is_65b,
        is_falcon=model.architecture == "falcon",
        has_matrix=has_matrix,
    )


def _layer(name: str) -> int:
    found = _LAYER.match(name)
    return int(found[1]) if found else -1


def _is_values(name: str) -> bool:
    return any(part in name for part in _VALUES)


def _is_favoured(place: int, count: int) -> bool:
    """The first eighth, the last eighth, and every third between them."""
    return not count // 8 <= place < 7 * count // 8 or (place - count // 8) % 3 == 2


def _values(dtype: str, usual: str, traits: _Traits, place: int, count: int) -> str:
    if traits.experts == 8:
        return "q8_0"
    encoding = usual
    match dtype:
        case "q2_k" | "q2_k_s" if traits.has_wide_groups:
            encoding = "q4_k"
        case "q2_k":
            encoding = "q3_k"
        case "q3_k_m":
            encoding = "q5_k" if place < 2 else "q4_k"
        case "q3_k_l":
            encoding = "q5_k"
        case "q4_k_s" if place < 4:
            encoding = "q5_k"
        case "q4_k_m" | "q5_k_m" if _is_favoured(place, count):
            encoding = "q6_k"
        case "iq4_nl" | "iq4_xs" if traits.has_wide_groups:
            encoding = "q5_k"
    return "q5_k" if traits.is_70b and encoding in ("q3_k", "q4_k") else encoding


def _attention_output(dtype: str, traits: _Traits) -> str | None:
    if traits.is_falcon:
        return "q4_k" if dtype == "q3_k_l" else None
    if traits.experts == 8:
        raised = ("q2_k", "q3_k_s", "q3_k_m", "q4_k_s", "q4_k_m", "iq4_nl", "iq4_xs")
        return "q5_k" if dtype in raised else None
    return {"q2_k": "q3_k", "q3_k_m": "q4_k", "q3_k_l": "q5_k"}.get(dtype)


def _down(dtype: str, traits: _Traits, layer: int) -> str | None:
    is_early, is_earliest = layer < traits.layers // 8, layer < traits.layers // 16
    is_favoured, is_falcon = _is_favoured(layer, traits.layers), traits.is_falcon
    match dtype:
        case "q2_k":
            return "q3_k"
        case "q2_k_s" if is_early:
            return "q4_k"
        case "q3_k_m" if is_earliest:
            return "q5_k"
        case "q3_k_m" if is_favoured or not is_falcon:
            return "q4_k"
        case "q3_k_l":
            return "q4_k" if is_falcon else "q5_k"
        case "q4_k_s" if is_early and not is_falcon:
            return "q5_k"
        case "q4_k_m" if is_favoured:
            return "q5_k" if is_falcon and not is_earliest else "q6_k"
        case "q5_k_m" if is_favoured:
            return "q6_k"
        case "iq4_nl" | "iq4_xs" if is_early and not traits.has_matrix:
            return "q5_k"
        case "q5_0" if is_early and traits.has_matrix:
            return "q5_1"
    return None
