"""Llama, and what the families that descend from it have in common."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from weightmill.models.decoder.anatomy import ATTENTION, FEED_FORWARD
from weightmill.models.decoder.model import DecoderConfig, Rope
from weightmill.models.decoder.rope import read_rope
from weightmill.models.gguf.names import ALL_BIASES, Architecture
from weightmill.models.reading.family import ACTIVATIONS, Family, Names
from weightmill.models.reading.fields import MOST_LAYERS, MOST_POSITIONS, Fields

DEFAULTS = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "hidden_act": "silu",
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
}

NAMES: Names = {
    "wte": "embed_tokens",
    "norm1": "layers.{layer}.input_layernorm",
    "attn.wq": "layers.{layer}.self_attn.q_proj",
    "attn.wk": "layers.{layer}.self_attn.k_proj",
    "attn.wv": "layers.{layer}.self_attn.v_proj",
    "attn.wo": "layers.{layer}.self_attn.o_proj",
    "norm2": "layers.{layer}.post_attention_layernorm",
    "ffn.wg": "layers.{layer}.mlp.gate_proj",
    "ffn.w1": "layers.{layer}.mlp.up_proj",
    "ffn.w2": "layers.{layer}.mlp.down_proj",
    "norm_final": "norm",
    "lm_head": "lm_head",
}

WINDOW_ROPE = ("window_rope", "window_rope.theta")  # for the `carries` of an architecture
ARCHITECTURE = Architecture("llama", ALL_BIASES, adjacent_pairs=True, rope_factors=True)


def read_base(fields: Fields, **rope: Any) -> DecoderConfig:
    """The model without biases, windows or experts. `rope` has the options of `read_rope`."""
    d_model, n_head = fields.size("hidden_size"), fields.size("num_attention_heads")
    max_seq_len = fields.size("max_position_embeddings", most=MOST_POSITIONS)
    return DecoderConfig(
        family=fields.get("model_type"),
        vocab_size=fields.size("vocab_size"),
        n_layer=fields.size("num_hidden_layers", most=MOST_LAYERS),
        d_model=d_model,
        n_head=n_head,
        n_kv_head=fields.size("num_key_value_heads", n_head),
        head_dim=fields.size("head_dim") if fields.given("head_dim") else d_model // n_head,
        d_ff=fields.size("intermediate_size"),
        max_seq_len=max_seq_len,
        norm="rms",
        norm_eps=fields.number("rms_norm_eps", zero=True),
        activation=fields.choice("hidden_act", ACTIVATIONS),
        gated=True,
        tied=fields.flag("tie_word_embeddings"),
        rope=read_rope(fields, max_seq_len, **rope),
    )


def attention_biases(fields: Fields) -> tuple[str, ...]:
    return ATTENTION if fields.flag("attention_bias") else ()


def sliding_window(fields: Fields) -> int:
    return fields.size("sliding_window", 0, least=0, most=MOST_POSITIONS)


def sliding_layers(fields: Fields, otherwise: Sequence[bool]) -> Sequence[bool]:
    """For each layer, whether it has the window: by layer_types, where the config lists them."""
    kinds = ("full_attention", "sliding_attention")
    types = fields.choices("layer_types", kinds, [kinds[slides] for slides in otherwise])
    return [kind == "sliding_attention" for kind in types]


def periodic_windows(fields: Fields, n_layer: int, period: int) -> tuple[int, ...]:
    """The window in all layers but every `period`-th, unless the config lists them."""
    window, usual = sliding_window(fields), [(n + 1) % period > 0 for n in range(n_layer)]
    return tuple(window * slides for slides in sliding_layers(fields, usual))


def window_rope(fields: Fields, config: DecoderConfig, theta: str | float) -> Rope | None:
    """The rotary positions of the layers with a window, if there are any."""
    rope = read_rope(fields, config.max_seq_len, layer_type="sliding_attention", theta=theta)
    return rope if any(config.sliding_windows) else None


def read_config(fields: Fields) -> DecoderConfig:
    biases = attention_biases(fields) + (FEED_FORWARD if fields.flag("mlp_bias") else ())
    return replace(read_base(fields), biases=biases)


FAMILY = Family("Llama", read_config, DEFAULTS, NAMES, architecture=ARCHITECTURE)
