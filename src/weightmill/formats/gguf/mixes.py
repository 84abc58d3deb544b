"""Which encoding llama-quantize of build 9222 gives each tensor, from GGUF's names and fields."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from gguf import Keys, LlamaFileType

from weightmill.formats.gguf.architectures import Rules, rules_of
from weightmill.formats.gguf.model import GgufModel, Placed
from weightmill.gguf_types import fitting, label

OUTPUT = "output.weight"
EMBEDDINGS = ("token_embd.weight", "per_layer_token_embd.weight")

_LAYER = re.compile(r"blk\.([0-9]{1,9})")
_VALUES = ("attn_v.weight", "attn_qkv.weight", "attn_qkv_gate.weight", "attn_kv_b.weight")
_ROLES = ("attn_k.weight", "attn_q.weight", "attn_output.weight", "ffn_up", "ffn_gate", "ffn_down")
# Where the name of a mix is not that of its usual encoding, with or without a size.
_USUAL = {"iq2_s": "iq2_xs", "iq2_m": "iq2_s", "iq3_xs": "iq3_s", "iq3_m": "iq3_s"}
# The mixes under three bits, with the encoding of the tensors that each spares.
_SPARED = {
    **dict.fromkeys(("iq1_s", "iq1_m", "iq2_xxs", "iq2_xs"), "q2_k"),
    **dict.fromkeys(("iq2_s", "iq2_m"), "iq3_s"),
}
_OF_EMBEDDINGS = _SPARED | {"iq3_xxs": "iq3_s", "tq1_0": "q4_k", "tq2_0": "q4_k"}
_OF_QUERIES_AND_KEYS = {"iq3_xs": "iq3_xxs", "iq3_xxs": "iq2_s"}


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


def in_order(tensors: Iterable[Placed]) -> list[Placed]:
    """As llama-quantize visits and writes them."""
    return sorted(tensors, key=lambda tensor: (layer_of(tensor.name), tensor.name))


def mix(
    model: GgufModel, tensors: Sequence[Placed], dtype: str, *, has_matrix: bool
) -> Iterator[tuple[str, str]]:
    """The name and the encoding of each of `tensors`.

    They are the quantisable ones that no pattern claims. llama-quantize numbers layers by counting
    these alone, so a pattern for one layer moves the choices for later ones.
    """
    traits, rules = _traits(model, has_matrix), rules_of(model.architecture)
    names = [tensor.name for tensor in model.tensors]
    outputs = (OUTPUT,) if OUTPUT in names else EMBEDDINGS
    value_count = sum(map(_is_values, names))
    usual = _USUAL.get(dtype) or re.sub(r"(?<=_k)_[sml]$", "", dtype)
    seen: Counter[str] = Counter()
    for tensor in in_order(tensors):
        name, cols, role = tensor.name, tensor.shape[-1], _role(tensor.name)
        place = seen[role]
        layer = layer_of(name) if traits.experts > 1 else place
        seen[role] += 1
        encoding: str | None = None
        if re.search(rules.eight_bits, name):
            encoding = "q8_0"
        elif dtype == "mxfp4_moe":
            encoding = "mxfp4" if _is_experts(tensor, rules) else "q8_0"
        elif name in outputs:
            encoding = _output(dtype, traits, fitting(usual, cols) == usual)
        elif name in EMBEDDINGS:
            encoding = _OF_EMBEDDINGS.get(dtype)
        elif dtype in _SPARED:
            encoding = _under_three_bits(dtype, traits, role, place)
        elif role == "values":
            encoding = _values(dtype, usual, traits, place, value_count)
        elif role == "attn_k.weight" and traits.experts == 8:
            encoding = "q8_0"
        elif role in ("attn_k.weight", "attn_q.weight"):
            encoding = _OF_QUERIES_AND_KEYS.get(dtype)
        elif role == "attn_output.weight":
            encoding = _attention_output(dtype, traits)
        elif role == "ffn_down":
            encoding = _down(dtype, traits, layer)
        elif role and dtype == "iq3_xs" and traits.layers // 8 <= layer < 7 * traits.layers // 8:
            encoding = "iq3_xxs"
        yield name, fitting(encoding or usual, cols)


def stated_count(model: GgufModel, key: str, default: int = 0) -> int:
    """A field's whole number, or the first layer's."""
    field = model.fields.get(key.format(arch=model.architecture))
    first = np.ravel([] if field is None else field.value)[:1]
    return int(first[0]) if first.size and first.dtype.kind in "iu" else default


def layer_of(name: str) -> int:
    """-1 for a tensor outside the layers."""
    found = _LAYER.match(name)
    return int(found[1]) if found else -1


def _traits(model: GgufModel, has_matrix: bool) -> _Traits:
    rules, layers = rules_of(model.architecture), stated_count(model, Keys.LLM.BLOCK_COUNT)
    heads = stated_count(model, Keys.Attention.HEAD_COUNT)
    key_heads = stated_count(model, Keys.Attention.HEAD_COUNT_KV, heads)
    return _Traits(
        layers,
        experts=stated_count(model, Keys.LLM.EXPERT_COUNT),
        has_wide_groups=0 < 4 * key_heads <= heads,
        is_70b=rules.layers_of_70b == layers and not (rules.has_65b and heads == key_heads),
        is_falcon=rules.is_falcon,
        has_matrix=has_matrix,
    )


def _role(name: str) -> str:
    return "values" if _is_values(name) else next((role for role in _ROLES if role in name), "")


def _is_experts(tensor: Placed, rules: Rules) -> bool:
    if rules.is_later:
        return "_exps." in tensor.name or "_chexps." in tensor.name
    return len(tensor.shape) > 2 and tensor.shape[-3] > 1


def _is_values(name: str) -> bool:
    return any(part in name for part in _VALUES)


def _is_favoured(place: int, count: int) -> bool:
    """The first eighth, the last eighth, and every third between them."""
    return not count // 8 <= place < 7 * count // 8 or (place - count // 8) % 3 == 2


def _output(dtype: str, traits: _Traits, has_whole_blocks: bool) -> str:
    if traits.is_falcon or not has_whole_blocks:
        return "q8_0"
    return "q5_k" if dtype in (*_SPARED, "iq3_xxs") else "q6_k"


def _under_three_bits(dtype: str, traits: _Traits, role: str, place: int) -> str | None:
    match role:
        case "values":
            return "q4_k" if traits.has_wide_groups or traits.experts >= 4 else _SPARED[dtype]
        case "attn_k.weight" if traits.experts == 8:
            return "q4_k"
        case "attn_output.weight" if traits.experts == 8:
            return "q5_k"
        case "attn_output.weight":
            return "iq3_s" if dtype in ("iq2_s", "iq2_m") else "iq2_xxs" if "iq1" in dtype else None
        case "ffn_down" if place < traits.layers // 8:
            return _SPARED[dtype]
    return None


def _values(dtype: str, usual: str, traits: _Traits, place: int, count: int) -> str:
    if traits.experts == 8:
        return "q8_0"
    encoding = usual
    match dtype:
        case "q2_k" | "q2_k_s" | "iq3_xxs" | "iq3_xs" | "iq3_s" if traits.has_wide_groups:
            encoding = "q4_k"
        case "iq3_xxs" if not traits.has_matrix:
            encoding = "iq3_s"
        case "iq3_m":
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
        return "q5_k" if dtype in raised or dtype.startswith("iq3") else None
    usual = {
        "q2_k": "q3_k",
        "q3_k_m": "q4_k",
        "q3_k_l": "q5_k",
        "iq3_xxs": "iq3_s",
        "iq3_m": "q4_k",
    }
    return usual.get(dtype)


def _down(dtype: str, traits: _Traits, layer: int) -> str | None:
    is_early, is_earliest = layer < traits.layers // 8, layer < traits.layers // 16
    is_favoured, is_falcon = _is_favoured(layer, traits.layers), traits.is_falcon
    match dtype:
        case "q2_k":
            return "q3_k"
        case "q2_k_s" if is_early:
            return "q4_k"
        case "iq3_xxs" if not traits.has_matrix:
            return "q4_k" if is_early else "q3_k"
        case "iq3_m" if is_early or (traits.experts == 8 and is_favoured):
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
