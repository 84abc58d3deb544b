"""What version 2 of .pap says about the model beyond its header."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, Literal

from weightmill.models.decoder.anatomy import ATTENTION, FEED_FORWARD
from weightmill.models.decoder.model import DecoderConfig, Rope
from weightmill.models.reading.fields import MOST_POSITIONS, Fields

# The file's words are spelled out here, so that no change to the model's classes can alter them.
NORMS: Mapping[str, Literal["rms", "layer"]] = {"rms": "rms", "layer": "layer"}
ACTIVATIONS: Mapping[str, Literal["silu", "gelu_tanh", "gelu", "relu"]] = {
    "silu": "silu",
    "gelu_tanh": "gelu_tanh",
    "gelu": "gelu",
    "relu": "relu",
}
SCALINGS: Mapping[str, tuple[str, ...]] = {
    "none": (),
    "linear": ("factor",),
    "llama3": ("factor", "original_max_seq_len", "low_freq_factor", "high_freq_factor"),
    "yarn": (
        "factor",
        "original_max_seq_len",
        "beta_fast",
        "beta_slow",
        "truncate",
        "attention_factor",
    ),
}


def model_metadata(config: DecoderConfig) -> dict[str, Any]:
    rope, experts = config.rope, config.experts
    return {
        "norm": config.norm,
        "activation": config.activation,
        "gated": config.gated,
        "n_kv_head": config.n_kv_head,
        "head_dim": config.head_dim,
        "qk_norm": config.qk_norm,
        "biases": list(config.biases),
        "rope": rope
        and {key: getattr(rope, key) for key in ("theta", "scaling", *SCALINGS[rope.scaling])},
        "sliding_windows": list(config.sliding_windows),
        "routing": experts and {"renormalise": experts.renormalise, "d_shared": experts.d_shared},
        "attention_scale": config.attention_scale,
        "embedding_multiplier": config.embedding_multiplier,
        "residual_multiplier": config.residual_multiplier,
        "logits_divisor": config.logits_divisor,
    }


def with_metadata(native: DecoderConfig, model: Fields, family: str) -> DecoderConfig:
    """`native` is what the header says by itself."""
    experts, routing = native.experts, model.section("routing")
    biases = model.get("biases")
    if not isinstance(biases, list) or any(r not in (*ATTENTION, *FEED_FORWARD) for r in biases):
        model.refuse("biases", f"a list of some of {', '.join((*ATTENTION, *FEED_FORWARD))}")
        biases = []
    windows = native.n_layer if model.get("sliding_windows") else 0
    scaled = model.given("attention_scale")
    return replace(
        native,
        family=family,
        norm=model.choice("norm", NORMS),
        activation=model.choice("activation", ACTIVATIONS),
        gated=model.flag("gated"),
        n_kv_head=model.size("n_kv_head"),
        head_dim=model.size("head_dim"),
        qk_norm=model.flag("qk_norm"),
        biases=tuple(biases),
        rope=_read_rope(model.section("rope")) if model.given("rope") else None,
        sliding_windows=model.whole_numbers("sliding_windows", most=MOST_POSITIONS, count=windows),
        experts=experts
        and replace(
            experts,
            renormalise=routing.flag("renormalise"),
            d_shared=routing.size("d_shared", least=0),
        ),
        attention_scale=model.number("attention_scale") if scaled else None,
        embedding_multiplier=model.number("embedding_multiplier"),
        residual_multiplier=model.number("residual_multiplier"),
        logits_divisor=model.number("logits_divisor"),
    )


def _read_rope(rope: Fields) -> Rope:
    def parameter(key: str) -> Any:
        if key == "original_max_seq_len":
            return rope.size(key, most=MOST_POSITIONS)
        return rope.flag(key) if key == "truncate" else rope.number(key)

    scaling: Any = rope.choice("scaling", {name: name for name in SCALINGS})
    return Rope(rope.number("theta"), scaling, **{k: parameter(k) for k in SCALINGS[scaling]})


def strange_keys(found: Mapping[str, Any], known: Mapping[str, Any]) -> Iterator[str]:
    """Complaints about keys, at any depth, that only one of the two objects has."""
    for key in sorted(found.keys() | known.keys()):
        if key not in known:
            yield f"uses {key!r:.60}, which this weightmill does not know. Upgrade weightmill."
        elif key not in found:
            yield f"lacks {key!r}. The file is damaged: build it again."
        elif isinstance(found[key], dict) and isinstance(known[key], dict):
            yield from strange_keys(found[key], known[key])
