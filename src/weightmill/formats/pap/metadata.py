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
    "longrope": ("original_max_seq_len", "short_factors", "long_factors", "attention_factor"),
}
# Keys that are written only for a model that needs them, with what their absence means.
OPTIONAL: Mapping[str, Any] = {
    "pre_norms": True,
    "post_norms": False,
    "qk_norm_across_heads": False,
    "attention_cap": 0.0,
    "logits_cap": 0.0,
    "window_rope": None,
    "unrotated_layers": [],
}
_ROPE_KEYS = ("theta", "scaling", "fraction", *(key for keys in SCALINGS.values() for key in keys))
CARRIED = (*OPTIONAL, *(f"{rope}.{key}" for rope in ("rope", "window_rope") for key in _ROPE_KEYS))


def model_metadata(config: DecoderConfig) -> dict[str, Any]:
    experts = config.experts
    optional = {key: getattr(config, key) for key in OPTIONAL}
    optional["window_rope"] = _rope_metadata(config.window_rope)
    optional["unrotated_layers"] = list(config.unrotated_layers)
    return {
        "norm": config.norm,
        "activation": config.activation,
        "gated": config.gated,
        "n_kv_head": config.n_kv_head,
        "head_dim": config.head_dim,
        "qk_norm": config.qk_norm,
        "biases": list(config.biases),
        "rope": _rope_metadata(config.rope),
        "sliding_windows": list(config.sliding_windows),
        "routing": experts and {"renormalise": experts.renormalise, "d_shared": experts.d_shared},
        "attention_scale": config.attention_scale,
        "embedding_multiplier": config.embedding_multiplier,
        "residual_multiplier": config.residual_multiplier,
        "logits_divisor": config.logits_divisor,
        **{key: value for key, value in optional.items() if value != OPTIONAL[key]},
    }


def _rope_metadata(rope: Rope | None) -> dict[str, Any] | None:
    if rope is None:
        return None
    keys = ("theta", "scaling", *SCALINGS[rope.scaling], *["fraction"] * (rope.fraction != 1))
    values = {key: getattr(rope, key) for key in keys}
    return {key: list(v) if isinstance(v, tuple) else v for key, v in values.items()}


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
        rope=_read_rope(model, "rope"),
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
        pre_norms=model.flag("pre_norms", True),
        post_norms=model.flag("post_norms"),
        qk_norm_across_heads=model.flag("qk_norm_across_heads"),
        attention_cap=model.number("attention_cap", 0, zero=True),
        logits_cap=model.number("logits_cap", 0, zero=True),
        window_rope=_read_rope(model, "window_rope"),
        unrotated_layers=model.whole_numbers("unrotated_layers", most=native.n_layer - 1),
    )


def _read_rope(model: Fields, name: str) -> Rope | None:
    if not model.given(name):
        return None
    rope = model.section(name)

    def parameter(key: str) -> Any:
        if key == "original_max_seq_len":
            return rope.size(key, most=MOST_POSITIONS)
        if key.endswith("_factors"):
            return rope.numbers(key)
        return rope.flag(key) if key == "truncate" else rope.number(key)

    scaling: Any = rope.choice("scaling", {name: name for name in SCALINGS})
    parameters = {key: parameter(key) for key in SCALINGS[scaling]}
    return Rope(rope.number("theta"), scaling, fraction=rope.number("fraction", 1), **parameters)


def strange_keys(found: Mapping[str, Any], known: Mapping[str, Any]) -> Iterator[str]:
    """Complaints about keys, at any depth, that only one of the two objects has."""
    for key in sorted(found.keys() | known.keys()):
        if key not in known:
            yield f"uses {key!r:.60}, which this weightmill does not know. Upgrade weightmill."
        elif key not in found:
            yield f"lacks {key!r}. The file is damaged: build it again."
        elif isinstance(found[key], dict) and isinstance(known[key], dict):
            yield from strange_keys(found[key], known[key])
