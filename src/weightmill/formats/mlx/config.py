"""config.json for mlx-lm, which reads most families in transformers 4's spelling and has its own
defaults. What it would miss or mistake is added, and what it cannot compute is refused."""

import copy
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from weightmill.errors import WrongTarget, warn
from weightmill.formats.mlx.families import Port
from weightmill.models.decoder.model import Rope
from weightmill.sources.checkpoints.checkpoint import Checkpoint
from weightmill.sources.checkpoints.files import read_json
from weightmill.sources.checkpoints.fp8 import CONFIG_KEYS
from weightmill.sources.checkpoints.names import WEIGHTS_KEY

Config = dict[str, Any]

GENERATION = "generation_config.json"
# auto_map and model_file name code, which the folder never holds.
DROPPED = (*CONFIG_KEYS, WEIGHTS_KEY, "quantization", "auto_map", "model_file")
TIE = "tie_word_embeddings"
# Among our families' defaults: those that mlx-lm never reads, and those that are resolved here.
UNSTATED = (
    *("hidden_act", "hidden_activation", "activation_function", "scale_attn_weights", "qkv_bias"),
    *("swiglu_alpha", "swiglu_limit", "rope_interleave", "deepstack_visual_indexes"),
    *("max_window_layers", "mamba_expand", "rope_parameters", "rope_theta", TIE),
)
EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")
ORIGINAL = "original_max_position_embeddings"
# mlx-lm puts the outer model's vocab_size in place of the text model's.
OUTER_VOCABULARY = {"gemma3": 262208, "gemma4": 262144}


def mlx_config(
    checkpoint: Checkpoint,
    port: Port,
    model: Any,
    defaults: Mapping[str, Any],
    inner: Mapping[str, Any],
    outer: Mapping[str, Any] | None,
    is_tied: bool,
) -> Config:
    """`model` is `inner`, the text model's config, as its family reads it, with `defaults`."""
    if differences := list(_beyond(port, model)):
        raise WrongTarget(
            "mlx-lm would compute something else than this model does. Its "
            f"{model.family} cannot have {'; nor '.join(differences)}."
        )
    for limit in _limits(port, model):
        warn(f"mlx-lm's {model.family} {limit}.")
    text = _without_dropped((outer.get("text_config") or {}) if outer else inner)
    implied = {key: value for key, value in defaults.items() if key != "rope_theta"}
    unread = (*UNSTATED, *port.unread)
    facts = {key: value for key, value in defaults.items() if key not in (*unread, *text)}
    facts |= dict(_resolved(port, model, {**implied, **text}, defaults))
    if port.head == "config":
        facts[TIE] = is_tied
    facts["model_type"] = inner["model_type"] if outer else port.model_type or inner["model_type"]
    text |= {k: v for k, v in facts.items() if text.get(k, port.assumes.get(k)) != v}
    text |= {key: value for key, value in port.needs.items() if key not in text}
    if "mlp_only_layers" in port.needs:
        text["mlp_only_layers"] = text["mlp_only_layers"] or []

    document = {**_without_dropped(outer), "text_config": text} if outer else text
    usual = OUTER_VOCABULARY.get(document["model_type"])
    if usual and document.get("vocab_size", usual) != model.vocab_size:
        document["vocab_size"] = model.vocab_size
    generation = checkpoint.companions.get(GENERATION)
    if generation and (ends := read_json(generation).get("eos_token_id")):
        document["eos_token_id"] = ends
    return {k: v for k, v in document.items() if k not in ("_name_or_path", "vision_config")}


def _without_dropped(config: Mapping[str, Any]) -> Config:
    return copy.deepcopy({key: value for key, value in config.items() if key not in DROPPED})


def _beyond(port: Port, model: Any) -> Iterator[str]:
    family, rope, experts = model.family, model.rope, model.experts
    window_rope, is_biased = model.window_rope, "attn.wq" in model.biases
    is_scaled = rope and getattr(model, "rotates", True) and rope.scaling != "none"
    differences = {
        f"the activation {model.activation}": model.activation not in port.activations,
        "attention in both directions": not model.causal,
        f"attention with{'' if is_biased else 'out'} biases": is_biased not in port.biases,
        f"{rope and rope.scaling} rotary scaling": is_scaled and rope.scaling not in port.scalings,
        "rotary scaling in the layers with a window": window_rope and window_rope.scaling != "none",
        "rotary pairs that lie apart": not getattr(model, "interleaved", True),
    }
    match family:
        case "gpt2":
            differences["unscaled attention"] = model.attention_scale is not None
            differences["an n_inner of its own"] = model.d_ff != 4 * model.d_model
        case "gpt_neox":
            differences["an intermediate_size other than 4 times hidden_size"] = (
                model.d_ff != 4 * model.d_model
            )
        case "gemma2":
            differences["uncapped scores or logits"] = not model.attention_cap * model.logits_cap
        case "gemma3_text":
            differences["capped logits"] = model.logits_cap
            differences["these layer_types"] = not _period(model.sliding_windows or [0])
        case "granitemoehybrid":
            differences["mamba_n_groups above 1"] = model.mamba and model.mamba.groups > 1
        case "gpt_oss":
            differences["a window in every layer"] = all(model.sliding_windows or [0])
        case "olmo3":
            differences["layers of one type only"] = len(set(model.sliding_windows)) < 2
            differences["two values of rope_theta"] = (
                window_rope and window_rope.theta != rope.theta
            )
        case "qwen2_moe":
            differences["dense layers"] = not experts or not all(experts.mask)
            differences["norm_topk_prob"] = experts and experts.renormalise
        case "qwen3_next" | "qwen3_5_text" | "qwen3_5_moe_text":
            differences["these layer_types"] = not _period(model.linear)
    if family in ("qwen2", "qwen2_moe", "mixtral", "phi3") or family.startswith("granite"):
        differences["a head_dim of its own"] = model.head_dim * model.n_head != model.d_model
    return (words for words, differs in differences.items() if differs)


def _limits(port: Port, model: Any) -> Iterator[str]:
    """What published models have and mlx-lm leaves out, whoever converts them."""
    rope = model.rope
    if any(model.sliding_windows) and not _slides(port, model):
        window = max(model.sliding_windows)
        yield f"ignores this model's sliding window, so it computes it only up to {window} tokens"
    if rope and rope.scaling == "yarn" and not rope.truncate:
        yield "ignores YaRN's truncate=false, so its logits drift from transformers' on long texts"
    if rope and rope.short_factors != rope.long_factors:
        yield (
            "always uses LongRoPE's long factors, so its logits differ from transformers' on texts "
            f"of up to {rope.original_max_seq_len} tokens"
        )


def reach(port: Port, model: Any) -> int:
    """Up to how many tokens those limits do not show."""
    if model.rope and model.rope.short_factors != model.rope.long_factors:
        return 0
    windows = () if _slides(port, model) else filter(None, model.sliding_windows)
    return int(min((model.max_seq_len, *windows)))


def _slides(port: Port, model: Any) -> bool:
    """mlx-lm does not load a model that has no layer of full attention."""
    return port.has_windows and not all(model.sliding_windows)


def _period(others: Sequence[int]) -> int | None:
    """n, if every n-th layer has full attention and the rest are the others."""
    period = next((number for number, other in enumerate(others, 1) if not other), None)
    regular = period and all(bool(n % period) == bool(each) for n, each in enumerate(others, 1))
    return period if regular else None


def _resolved(
    port: Port, model: Any, given: Mapping[str, Any], defaults: Mapping[str, Any]
) -> Iterator[tuple[str, Any]]:
    """Under mlx-lm's keys, the values that a config may spell in several ways."""
    family, rope = model.family, model.rope
    if family == "gpt2":
        sizes = {"n_embd": model.d_model, "n_head": model.n_head, "n_layer": model.n_layer}
        yield from {**sizes, "n_positions": model.max_seq_len}.items()
        yield "n_ctx", given.get("n_ctx", model.max_seq_len)
        return
    if family == "gpt_neox":
        yield from {"rotary_emb_base": rope.theta, "rotary_pct": rope.fraction}.items()
        return
    if not hasattr(model, "kv_rank"):
        yield "num_key_value_heads", model.n_kv_head
    if model.experts:
        yield next(key for key in EXPERT_COUNTS if key in defaults), model.experts.count
    if family in ("mistral", "ministral3") and any(model.sliding_windows):
        if _slides(port, model):
            yield "layer_types", _layer_types(model.sliding_windows)
        elif given.get("layer_types"):
            yield "layer_types", _layer_types([0] * model.n_layer)
    if family != "gemma4_text":
        yield from _rotary(port, model, given)

    match family:
        case "gemma3_text":
            yield "sliding_window_pattern", _period(model.sliding_windows or [0])
            if model.window_rope:
                yield "rope_local_base_freq", model.window_rope.theta
        case "gemma4_text":
            yield "layer_types", _layer_types(model.slides)
            yield "rope_parameters", given["rope_parameters"]
            yield "global_head_dim", model.full_heads[1]
            if model.keys_are_values:
                yield "num_global_key_value_heads", model.full_heads[0]
            if model.mixture:
                yield "moe_intermediate_size", model.mixture[2]
        case "phi3":
            yield "partial_rotary_factor", rope.fraction
            if rope.original_max_seq_len:
                yield ORIGINAL, rope.original_max_seq_len
        case "granitemoehybrid":
            yield "layer_types", ["attention" if each else "mamba" for each in model.attends]
            yield "position_embedding_type", "rope" if model.rotates else "nope"
            if model.mamba:
                yield "mamba_d_head", 2 * model.d_model // model.mamba.heads
            if not model.experts:
                yield "intermediate_size", model.d_ff
        case "qwen3_moe":
            yield "head_dim", model.head_dim
        case "glm4_moe":
            yield from {"head_dim": model.head_dim, "partial_rotary_factor": rope.fraction}.items()
        case "glm4_moe_lite":
            yield "first_k_dense_replace", model.routing.mask.count(False)
        case "qwen3_next" | "qwen3_5_text" | "qwen3_5_moe_text":
            yield "full_attention_interval", _period(model.linear)
            if family == "qwen3_next":
                yield "partial_rotary_factor", rope.fraction
        case "lfm2" | "lfm2_moe":
            if given.get("full_attn_idxs") is None:
                yield "layer_types", ["full_attention" if a else "conv" for a in model.attends]
            if family == "lfm2":
                yield "block_dim", model.d_model
                if given.get("block_ff_dim") is None:
                    yield "intermediate_size", given["intermediate_size"]
    if getattr(model, "q_rank", None) == 0:
        yield "q_lora_rank", None


def _layer_types(slides: Sequence[int]) -> list[str]:
    return ["sliding_attention" if each else "full_attention" for each in slides]


def _rotary(port: Port, model: Any, given: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    rope, older = model.rope, given.get("rope_scaling")
    newer = given.get("rope_parameters") or {}
    section = _completed(older or newer.get("full_attention", newer), rope)
    if model.family == "ministral3":
        growth, span = model.query_growth or (0.0, section.get(ORIGINAL, model.max_seq_len))
        whole = {"rope_theta": rope.theta, "llama_4_scaling_beta": growth, ORIGINAL: span}
        yield "rope_parameters", section | whole
    elif model.family.startswith("qwen3_5"):
        section.setdefault("type", section.pop("rope_type", "default"))  # as mlx-lm rewrites it
        whole = {"rope_theta": rope.theta, "partial_rotary_factor": rope.fraction}
        yield "rope_parameters", section | whole
    elif port.reads_rope_parameters and newer and not older:
        yield "rope_parameters", section | {"rope_theta": rope.theta}
        if "rope_theta" in given:
            yield "rope_theta", rope.theta
    else:
        yield "rope_theta", rope.theta
        if rope.scaling != "none":
            named = {"type": rope.scaling} if model.family == "phi3" else {}
            yield "rope_scaling", section | named
        elif model.family == "deepseek_v2":  # which has only YaRN
            yield "rope_scaling", {"type": "yarn", "factor": 1.0}


def _completed(section: Mapping[str, Any], rope: Rope) -> Config:
    """The scaling, with the values that transformers infers and mlx-lm does not."""
    if rope.scaling in ("none", "linear"):
        return dict(section)
    whole = {key: value for key, value in section.items() if value is not None}
    if rope.scaling == "longrope":
        return whole if "type" in whole else whole | {ORIGINAL: rope.original_max_seq_len}
    whole |= {"factor": rope.factor, ORIGINAL: rope.original_max_seq_len}
    if rope.scaling == "yarn" and rope.factor > 1:
        # mlx-lm has no attention_factor. It takes the ratio of two magnitudes.
        unit = 0.1 * math.log(rope.factor)
        needed = (rope.attention_factor * (1 + unit * whole.get("mscale_all_dim", 0)) - 1) / unit
        if not math.isclose(needed, whole.get("mscale", 1), abs_tol=1e-6):
            whole["mscale"] = round(needed, 7)
    return whole
