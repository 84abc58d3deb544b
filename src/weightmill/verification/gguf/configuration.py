"""Holds every field of a GGUF file but its tokenizer's to the source.

Fields are compared as llama.cpp takes them, so a file may leave out one that has its default.
"""

import math
import re
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

import numpy as np
from gguf import Keys

from weightmill.verification.checks import Finding
from weightmill.verification.declared import Declared
from weightmill.verification.fields import ABSENT, departure, flattened, is_list, same

Fields = Mapping[str, Any]

# These describe the file, and llama.cpp computes nothing from them. The tensors' own types say
# how they are stored. Reading the file has held its alignment and its pieces' numbers, and one
# word of its name has a check of its own.
HARMLESS = re.compile(r"general\.(?!architecture$|type$|sampling\.).*|quantize\..*|split\..*")
SAMPLING = "general.sampling."
# What llama.cpp assumes for a field of the architecture that is absent. A scale of 0 is none.
DEFAULTS: Fields = {
    **dict.fromkeys(("embedding_scale", "residual_scale", "logit_scale"), 1.0),
    **dict.fromkeys(("rope.scaling.factor", "rope.scaling.attn_factor"), 1.0),
    **dict.fromkeys(("expert_count", "expert_used_count", "expert_shared_count"), 0),
    **dict.fromkeys(("expert_group_count", "expert_group_used_count"), 1),
    **dict.fromkeys(("leading_dense_block_count", "nextn_predict_layers", "pooling_type"), 0),
    "attention.causal": True,
    "attention.sliding_window": 0,
    "expert_weights_norm": False,
    "expert_weights_scale": 1.0,
    "rope.freq_base": 10_000.0,
    "rope.scaling.finetuned": False,
    "rope.scaling.type": "linear",
}
# The same where it depends on the architecture. Those that read a period take no list for it.
_WINDOW_PERIODS = {"gemma2": 2, "gemma3": 6, "olmo2": 4, "gpt-oss": 2, "modern-bert": 3}
_OWN_DEFAULTS: Fields = {
    **{f"{name}.attention.sliding_window_pattern": n for name, n in _WINDOW_PERIODS.items()},
    # Granite's graphs take this one as the switch of their rotary positions.
    **{f"granite{kind}.rope.scaling.finetuned": True for kind in ("", "moe", "hybrid")},
    **{"deepseek2.expert_gating_func": 1, "glm4moe.expert_gating_func": 2},
    "glm5-next.expert_gating_func": 2,
    **{"deepseek2.attention.q_lora_rank": 0, "gemma3.rope.freq_base_swa": 10_000.0},
}
_SAME_AS = {
    "expert_feed_forward_length": "feed_forward_length",
    "rope.freq_base_swa": "rope.freq_base",
    "attention.head_count_kv": "attention.head_count",
    "rope.dimension_count": "attention.key_length",
    "rope.scaling.original_context_length": "context_length",
}
# Other converters copy these from config.json for every architecture, whether it reads them or not.
COPIED = {
    "feed_forward_length": ("intermediate_size", "n_inner"),
    "expert_feed_forward_length": ("moe_intermediate_size", "intermediate_size"),
    "expert_shared_feed_forward_length": ("shared_expert_intermediate_size",),
    "expert_shared_count": ("n_shared_experts",),
    "expert_count": ("num_local_experts", "num_experts", "n_routed_experts"),
    "expert_used_count": ("num_experts_per_tok",),
    "expert_group_count": ("n_group",),
    "expert_group_used_count": ("topk_group",),
    "attention.key_length": ("head_dim",),
    "attention.value_length": ("head_dim",),
    "attention.layer_norm_epsilon": ("layer_norm_eps", "layer_norm_epsilon"),
    "attention.layer_norm_rms_epsilon": ("rms_norm_eps", "norm_eps"),
    "attention.sliding_window": ("sliding_window",),
    "rope.freq_base": ("rope_theta", "rope.rope_theta"),
    "rope.freq_base_swa": ("rope_local_base_freq", "rope.sliding_attention.rope_theta"),
    "rope.scaling.original_context_length": ("rope.original_max_position_embeddings",),
    "rope.scaling.finetuned": ("rope.finetuned",),
    "rope.scaling.yarn_beta_fast": ("rope.beta_fast",),
    "rope.scaling.yarn_beta_slow": ("rope.beta_slow",),
}
GENERATION_KEYS = {"temp": "temperature", "penalty_repeat": "repetition_penalty"}
_ROTARY_TABLE = re.compile(r"rope_(freqs|factors_long)\.weight")


def check_configuration(
    expected: Fields,
    found: Fields,
    declared: Declared,
    tensors: Mapping[str, Any],
    *,
    lowered: bool,
) -> Finding:
    """`lowered` is whether the context was asked to be shorter than the source's."""
    expected, found = _in_one_spelling(expected), _in_one_spelling(found)
    true, given = (fields.get(Keys.General.ARCHITECTURE, ABSENT) for fields in (expected, found))
    if not same(true, given):
        return Finding([departure(Keys.General.ARCHITECTURE, true, given)])
    prefix = f"{true}."
    config = _spelled_alike(declared.config)
    faults, held, unknown = [], 0, []
    for key in {**expected, **found}:
        if key.startswith("tokenizer.") or HARMLESS.fullmatch(key):
            continue
        if key not in expected and not is_known(key, prefix):
            unknown.append(key)
            continue
        held += 1
        true, given = (_as_taken(fields, key, prefix) for fields in (expected, found))
        name = key.removeprefix(prefix)
        stated = [config[each] for each in COPIED.get(name, ()) if each in config]
        if key.startswith(SAMPLING):
            stated = [_sampling(declared, key)]
        elif name == "context_length" and not lowered:  # less than a scaling would allow
            stated = [n for n in [config.get("max_position_embeddings")] if n and n < true]
        if same(true, given) or (key in found and any(same(each, given) for each in stated)):
            continue
        fault = departure(key, true, given if key in found else ABSENT)
        if name == "context_length" and type(given) is int and given < true:
            fault += " (if it was lowered on purpose, say so with context_length)"
        faults.append(fault)
    faults += _name_faults(expected, found)
    faults += _sampling_faults(found, declared)
    if "full_attention" in (declared.config.get("layer_types") or ["full_attention"]):
        faults += _scaling_faults(found, prefix, config, tensors)
    return Finding(list(dict.fromkeys(faults)), {"fields": held}, unknown_fields(unknown))


def is_known(key: str, prefix: str = "") -> bool:
    """Whether the gguf package, which comes from llama.cpp, has such a field."""
    return key in _known_keys() or "{arch}." + key.removeprefix(prefix) in _known_keys()


def unknown_fields(keys: list[str]) -> list[str]:
    named = ", ".join(f"{key:.80}" for key in keys[:10])
    return [f"the gguf package does not know {named}, so nothing holds it"] * bool(keys)


@cache
def _known_keys() -> frozenset[str]:
    def walk(group: type) -> Iterator[str]:
        for name, value in vars(group).items():
            if isinstance(value, type):
                yield from walk(value)
            elif isinstance(value, str) and name.isupper():
                yield value

    return frozenset(walk(Keys))


def _in_one_spelling(fields: Fields) -> Fields:
    """Of the ways that llama.cpp has to say one thing."""
    spelled, architecture = dict(fields), str(fields.get(Keys.General.ARCHITECTURE))
    pattern = f"{architecture}.attention.sliding_window_pattern"
    slides, period = fields.get(pattern, ABSENT), _WINDOW_PERIODS.get(architecture)
    if period and is_list(slides) and same(np.arange(1, len(slides) + 1) % period > 0, slides):
        del spelled[pattern]
    # Below this context, a file without the list has an indexer in every layer.
    indexers, context = "glm-dsa.attention.indexer.types", fields.get("glm-dsa.context_length")
    is_usual = is_list(fields.get(indexers)) and all(fields[indexers])
    if is_usual and type(context) is int and context < 1 << 20:
        del spelled[indexers]
    if architecture == "mistral3":  # Llama's graph, with a few more options
        match [fields.get(f"mistral3.rope.scaling.{n}") for n in ("yarn_log_multiplier", "factor")]:
            case [float(multiplier), float(factor)] if multiplier >= 0 and factor > 1:
                del spelled["mistral3.rope.scaling.yarn_log_multiplier"]
                key = "mistral3.rope.scaling.attn_factor"
                spelled[key] = fields.get(key, 1.0) / (1 + 0.1 * multiplier * math.log(factor))
        if not any("temperature" in key for key in fields):
            spelled = {re.sub(r"^mistral3\.", "llama.", key): v for key, v in spelled.items()}
            spelled[Keys.General.ARCHITECTURE] = "llama"
    return spelled


def _as_taken(fields: Fields, key: str, prefix: str) -> Any:
    value, name = fields.get(key, ABSENT), key.removeprefix(prefix)

    def other(name: str) -> Any:
        return _as_taken(fields, prefix + name, prefix)

    if is_list(value):  # a value for each layer may be given once
        by_layer = len(value) == fields.get(f"{prefix}block_count") and len(set(value)) == 1
        return np.asarray(value).tolist()[0] if by_layer else value
    if value is not ABSENT:
        unset = (name, value) == ("rope.scaling.type", "none") and other("rope.scaling.factor") == 1
        return "linear" if unset else value
    if key == Keys.General.TYPE:
        return "model"
    if key in _OWN_DEFAULTS:
        return _OWN_DEFAULTS[key]
    if name in _SAME_AS:
        return other(_SAME_AS[name])
    if name == "vocab_size" and is_list(fields.get(Keys.Tokenizer.LIST)):
        return len(fields[Keys.Tokenizer.LIST])
    if name in ("attention.key_length", "attention.value_length"):
        width, heads = other("embedding_length"), other("attention.head_count")
        return width // heads if type(width) is type(heads) is int and heads else ABSENT
    if name == "attention.scale":
        size = other("attention.key_length")
        return size**-0.5 if type(size) is int and size > 0 else ABSENT
    return DEFAULTS.get(name, ABSENT)


def _spelled_alike(config: Fields) -> Fields:
    """transformers 4's rope_scaling and 5's rope_parameters are both `rope`."""
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    flat = flattened({**config, "rope": rope})
    return {key: value for key, value in flat.items() if isinstance(value, int | float | str)}


def _name_faults(expected: Fields, found: Fields) -> Iterator[str]:
    """llama.cpp drops the spaces after special tokens if the name says that the model is Phi-3."""
    names = [str(fields.get(Keys.General.NAME, "")) for fields in (expected, found)]
    true, given = (re.search("phi-?3", name, re.IGNORECASE) is not None for name in names)
    if true != given:
        claim = "says" if given else "does not say"
        yield f"{Keys.General.NAME} {claim} Phi-3, by which llama.cpp chooses how to tokenise"


def _sampling(declared: Declared, key: str) -> Any:
    name = key.removeprefix(SAMPLING)
    return declared.generation.get(GENERATION_KEYS.get(name, name), ABSENT)


def _sampling_faults(found: Fields, declared: Declared) -> Iterator[str]:
    """Straight from generation_config.json."""
    if declared.generation.get("do_sample") is True:
        for key in (f"{SAMPLING}{name}" for name in ("temp", "top_k", "top_p")):
            stated = _sampling(declared, key)
            if type(stated) in (int, float) and not same(stated, found.get(key)):
                yield departure(key, stated, found.get(key, ABSENT))


def _scaling_faults(
    found: Fields, prefix: str, config: Fields, tensors: Mapping[str, Any]
) -> Iterator[str]:
    """Straight from config.json. Rotary scaling acts on long texts, so no prompt shows it."""
    for rope in ("rope.", "rope.full_attention."):
        kind = config.get(f"{rope}rope_type", config.get(f"{rope}type"))
        factor = config.get(f"{rope}factor", 1)
        if kind not in ("linear", "yarn", "llama3") or factor == 1:
            continue
        written = [
            _as_taken(found, f"{prefix}rope.scaling.{n}", prefix) for n in ("type", "factor")
        ]
        if not same([kind, float(factor)], written) and not any(map(_ROTARY_TABLE.match, tensors)):
            yield f"the file does not hold the source's rotary scaling, {kind} by {factor}"
