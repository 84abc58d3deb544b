"""config.json for mlx-lm, which reads most families in transformers 4's spelling and has its own
defaults. What it would miss or mistake is added, and what it cannot compute is refused."""

import copy
import math
from collections.abc import Iterator, Mapping
from typing import Any

from weightmill.errors import WrongTarget, warn
from weightmill.losses import refuse
from weightmill.models.parts.attention import ORIGINAL, mlx_scaling
from weightmill.models.parts.experts import COUNTS
from weightmill.models.reading.config import Config
from weightmill.models.reading.context import choose_context, longrope_context
from weightmill.models.reading.family import Port
from weightmill.models.reading.wrapper import TIE, Nested
from weightmill.sources.checkpoints.files import read_json
from weightmill.sources.checkpoints.fp8 import CONFIG_KEYS
from weightmill.sources.checkpoints.names import WEIGHTS_KEY

GENERATION = "generation_config.json"
# auto_map and model_file name code, which the folder never holds.
DROPPED = (*CONFIG_KEYS, WEIGHTS_KEY, "quantization", "auto_map", "model_file")
# Among the families' defaults: those that mlx-lm never reads, and those that are resolved here.
UNSTATED = ("hidden_act", "hidden_activation", "qkv_bias", "max_window_layers")
RESOLVED = ("rope_parameters", "rope_theta", TIE)
CONTEXT = "max_position_embeddings"
SCALE_ERROR = 2e-4  # of attention's scores, a twentieth of one step of BF16


def require_computable(c: Config, port: Port) -> None:
    is_biased, scaling = "attn.wq" in c.biases, c.rope.scaling if c.rope and c.rotates else "none"
    differences = {
        f"the activation {c.activation}": c.activation not in port.activations,
        "attention in both directions": not c.causal,
        f"attention with{'' if is_biased else 'out'} biases": is_biased not in port.biases,
        f"{scaling} rotary scaling": scaling not in ("none", *port.scalings),
        "rotary scaling in the layers with a window": (
            c.window_rope and c.window_rope.scaling != "none"
        ),
        "a LongRoPE attention_factor below 1": scaling == "longrope"
        and c.rope.attention_factor < 1,
        "a head_dim of its own": not port.any_head_size and c.head_dim * c.n_head != c.d_model,
        "a head of its own (it always uses the embedding)": port.head == "never" and not c.tied,
        **port.limits(c),
    }
    if found := [words for words, differs in differences.items() if differs]:
        raise WrongTarget(
            "mlx-lm would compute something else than this model does. Its "
            f"{c.family} cannot have {'; nor '.join(found)}."
        )


def mlx_config(
    c: Config, port: Port, inner: Mapping[str, Any], nested: Nested | None, asked: int | None
) -> tuple[dict[str, Any], int]:
    """The config, and the tokens of a text for which mlx-lm computes what transformers does.

    `inner` is the text model's config, and `asked` the context_length setting.
    """
    checkpoint = c.saved.checkpoint
    text = _without_dropped((checkpoint.config.get("text_config") or inner) if nested else inner)
    stated = {k: v for k, v in c.table.defaults.items() if k not in (*UNSTATED, *RESOLVED, *text)}
    facts = stated | dict(_resolved(c, port, text))
    facts = {key: value for key, value in facts.items() if key not in port.unread}
    facts["model_type"] = c.family if nested else port.model_type or port.known_as or c.family
    facts |= port.config(c)
    text |= {k: v for k, v in facts.items() if text.get(k, port.assumes.get(k)) != v}
    text |= {key: value for key, value in port.needs.items() if text.get(key) is None}
    reach = _fit_context(c, port, text, asked)

    document = {**_without_dropped(checkpoint.config), "text_config": text} if nested else text
    if port.needs_nesting and not nested:
        inside = {**text, "model_type": c.family}
        document = {"model_type": text["model_type"], TIE: c.tied, "text_config": inside}
    usual = nested and nested.mlx_vocab_size
    if usual and document.get("vocab_size", usual) != c.vocab_size:
        document["vocab_size"] = c.vocab_size
    generation = checkpoint.companions.get(GENERATION)
    if generation and (ends := read_json(generation).get("eos_token_id")):
        document["eos_token_id"] = ends
    return {k: v for k, v in document.items() if k not in ("_name_or_path", "vision_config")}, reach


def _without_dropped(config: Mapping[str, Any]) -> dict[str, Any]:
    return copy.deepcopy({key: value for key, value in config.items() if key not in DROPPED})


def _resolved(c: Config, port: Port, text: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Under mlx-lm's keys, the values that a config may spell in several ways, or have wrong."""
    yield from {"vocab_size": c.vocab_size, "num_key_value_heads": c.n_kv_head}.items()
    if port.head == "config":
        yield TIE, c.tied
    if c.experts:
        yield from ((key, c.experts.count) for key in COUNTS if key in c.table.defaults)
    is_newer = c.fields.get("rope_parameters") and not c.fields.get("rope_scaling")
    if port.rope_keys == "either" and is_newer:
        yield "rope_parameters", mlx_scaling(c) | {"rope_theta": c.rope.theta}
        if "rope_theta" in text:
            yield "rope_theta", c.rope.theta
    elif port.rope_keys != "own":
        yield "rope_theta", c.rope.theta
        if c.rope.scaling != "none":
            yield "rope_scaling", mlx_scaling(c)


def _fit_context(c: Config, port: Port, text: dict[str, Any], asked: int | None) -> int:
    """Declare no more than mlx-lm computes rightly, and return how far that is."""
    rope, context = c.rope, c.max_seq_len
    if rope is None:  # Its table of positions stays whole.
        return int(context)
    if asked is not None:
        context = choose_context(context, asked, rope)
    context = longrope_context(context, asked, rope, "mlx-lm")
    # mlx-lm does not load a model that has no layer of full attention.
    slides = port.has_windows and not all(c.sliding_windows)
    if not slides and 0 < (window := max(c.sliding_windows, default=0)) < context:
        context = window
        warn(
            f"mlx-lm's {c.family} has no sliding window, so it computes this model only up to "
            f"{window} tokens. The output declares that context."
        )
    if rope.scaling == "yarn" and not rope.truncate:
        drift = (
            f"mlx-lm's {c.family} ignores YaRN's truncate=false, so its logits drift from "
            "transformers' on long texts."
        )
        if port.is_published_untruncated:
            warn(drift)
        else:
            refuse("runtime_limits", drift)
    if context != c.max_seq_len:
        text[CONTEXT] = context
    if rope.scaling != "longrope":
        return int(context)
    is_short = context <= rope.original_max_seq_len
    _fit_longrope(c, text, context, rope.short_factors if is_short else rope.long_factors)
    return int(text[CONTEXT]) if is_short or rope.short_factors == rope.long_factors else 0


def _fit_longrope(
    c: Config, text: dict[str, Any], context: int, factors: tuple[float, ...]
) -> None:
    """mlx-lm takes long_factor for every text, and scales scores by ln context / ln original."""
    squared = c.rope.attention_factor**2
    original = max(round(context ** (1 / squared)), 2)
    if abs(math.log(context, original) / squared - 1) > SCALE_ERROR:
        original = max(math.floor(context ** (1 / squared)), 2)
        context = round(original**squared)
    text[CONTEXT] = context
    for holder in (text, text.get("rope_scaling"), text.get("rope_parameters")):
        if holder and ORIGINAL in holder:
            holder[ORIGINAL] = original
        if holder and "long_factor" in holder:
            holder |= {"long_factor": list(factors), "short_factor": list(factors)}
