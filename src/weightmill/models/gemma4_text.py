"""Gemma 4: two kinds of attention, shared keys and values, embeddings by layer, and experts.

`n_kv_head`, `head_dim` and `rope` are those of the layers with a window.
"""

from dataclasses import replace

import numpy as np

from weightmill.dtypes import Array
from weightmill.models import gemma2, llama
from weightmill.models.decoder.model import Experts
from weightmill.models.gguf import fields as gguf
from weightmill.models.parts.attention import attention_biases, layer_types, rope, slides
from weightmill.models.parts.experts import routed, router
from weightmill.models.parts.stack import embedding, feed_forward, head, layers, norm
from weightmill.models.reading.config import Config, activation, flag, size
from weightmill.models.reading.family import GELU, Graph, Limits, Port, Rows, Values
from weightmill.models.reading.fields import MOST_EXPERTS
from weightmill.models.reading.rows import Weight, computed, unused

# llama.cpp divides each frequency by a factor. This one stops a pair from turning.
STILL = 1e30


def full_heads(c: Config) -> tuple[int, int]:
    """n_kv_head and head_dim of the layers without a window."""
    fields, usual = c.fields, (c.n_kv_head, c.head_dim)
    if not fields.given("per_layer_config"):
        is_own = c.keys_are_values and fields.given("num_global_key_value_heads")
        return fields.size("num_global_key_value_heads") if is_own else usual[0], c.global_head_dim
    listed = fields.section("per_layer_config")
    own = {key.lstrip("0") or "0": listed.section(key) for key in listed.values}
    found = [
        (given.size("num_key_value_heads", usual[0]), given.size("head_dim", usual[1]))
        if (given := own.get(str(number)))
        else usual
        for number in range(c.n_layer)
    ]
    if found != [usual if each else found[-1] for each in c.slides]:
        fields.unsupported("per_layer_config differs among layers of one type.")
    return found[-1]


def full_rope(c: Config) -> tuple[float, float, float]:
    """Those layers' theta, the part of a head that rotates, and its slowing."""
    given = c.fields.section("rope_parameters").section("full_attention")
    theta = given.number("rope_theta")
    if given.choice("rope_type", {"default": True, "proportional": False}, "default"):
        return theta, 1, 1
    return theta, given.number("partial_rotary_factor", 1), given.number("factor", 1)


def experts(c: Config) -> Experts | None:
    width = c.fields.spelled("expert_intermediate_size", "moe_intermediate_size")
    c.fields.known("num_experts", "top_k_experts")
    if not c.fields.flag("enable_moe_block"):
        return None
    count, top_k = (c.fields.size(k, most=MOST_EXPERTS) for k in ("num_experts", "top_k_experts"))
    return Experts(count, top_k, c.fields.size(width), (True,) * c.n_layer, renormalise=True)


def d_per_layer(c: Config) -> int:
    width = c.fields.size("hidden_size_per_layer_input", 0, least=0)
    if width and c.vocab_size_per_layer_input != c.vocab_size:
        c.fields.unsupported("vocab_size_per_layer_input must equal vocab_size.")
    return width


def first_shared(c: Config) -> int:
    """The layers from here on use earlier layers' keys and values."""
    return int(c.n_layer - c.fields.size("num_kv_shared_layers", least=0, most=c.n_layer))


def widths(c: Config) -> list[int]:
    shared = c.d_ff * (1 + c.fields.flag("use_double_wide_mlp"))
    return [c.d_ff if number < c.first_shared else shared for number in range(c.n_layer)]


def layer(c: Config, number: int) -> Rows:
    d, is_own = c.d_model, number < c.first_shared
    kv_heads, size = (c.n_kv_head, c.head_dim) if c.slides[number] else c.full_heads
    has_values = is_own and (c.slides[number] or not c.keys_are_values)
    yield norm(c, "input_layernorm")
    yield Weight("self_attn.q_proj", (c.n_head * size, d))
    yield Weight("self_attn.q_norm", (size,))
    yield Weight("self_attn.k_proj", (kv_heads * size, d), when=is_own)
    yield Weight("self_attn.k_norm", (size,), when=is_own)
    yield Weight("self_attn.v_proj", (kv_heads * size, d), when=has_values)
    yield unused("self_attn.k_", "self_attn.v_", when=not is_own)  # which published ones hold
    yield Weight("self_attn.o_proj", (d, c.n_head * size))
    yield norm(c, "post_attention_layernorm")
    yield norm(c, "pre_feedforward_layernorm", "ffn_norm")
    yield from feed_forward(c, width=c.widths[number])
    yield norm(c, "post_feedforward_layernorm")
    if c.experts:
        gate, up, down = routed(c, "")
        yield router(c, "router.proj")
        yield Weight("router.scale", (d,), "ffn_gate_inp", ending=".scale")
        yield from (replace(each, name="ffn_gate_up_exps") for each in (gate, up))
        yield down
        yield Weight("router.per_expert_scale", down.shape[:1], down.name, ending=".scale")
        yield norm(c, "pre_feedforward_layernorm_2")
        yield norm(c, "post_feedforward_layernorm_1")
        yield norm(c, "post_feedforward_layernorm_2")
    if c.d_per_layer:
        yield Weight("per_layer_input_gate", (c.d_per_layer, d))
        yield Weight("per_layer_projection", (d, c.d_per_layer))
        yield norm(c, "post_per_layer_input_norm")
    yield Weight("layer_scalar", (1,), bare=True)


def tensors(c: Config) -> Rows:
    def divisors() -> Array:
        (_, part, slowing), size = c.full_rope, c.full_heads[1]
        return np.where(np.arange(size // 2) < part * size // 2, slowing, STILL)

    yield computed("rope_freqs", divisors, ".weight")
    yield from (embedding(c), head(c))
    if in_all := c.n_layer * c.d_per_layer:
        yield Weight("embed_tokens_per_layer", (c.vocab_size, in_all))
        yield Weight("per_layer_model_projection", (in_all, c.d_model))
        yield Weight("per_layer_projection_norm", (c.d_per_layer,))
    yield from layers(c)
    yield norm(c, "norm")


def fields(c: Config) -> Values:
    kv_heads, size = c.full_heads
    return {
        **gguf.header(c),
        "vocab_size": None,
        "feed_forward_length": c.widths,
        "attention.head_count_kv": [c.n_kv_head if each else kv_heads for each in c.slides],
        "attention.key_length": size,
        "attention.value_length": size,
        "attention.key_length_swa": c.head_dim,
        "attention.value_length_swa": c.head_dim,
        "attention.sliding_window": c.window,
        "attention.sliding_window_pattern": list(c.slides),
        "attention.shared_kv_layers": c.n_layer - c.first_shared,
        "embedding_length_per_layer_input": c.d_per_layer,
        "final_logit_softcapping": c.logits_cap,
        "rope.freq_base": c.full_rope[0],
        "rope.freq_base_swa": c.rope.theta,
        "rope.dimension_count": size,
        "rope.dimension_count_swa": c.head_dim,
        **gguf.experts(c),
    }


def limits(c: Config) -> Limits:
    before = c.slides[: c.first_shared][-2:]
    return {
        "a model with no window": not any(c.slides),
        "rotary scaling in the layers with a window": c.rope.scaling != "none",
        "shared keys and values, unless the last two layers with their own are one with a window "
        "and then one without": c.first_shared < c.n_layer and before != (True, False),
    }


def mlx_config(c: Config) -> Values:
    return {
        "layer_types": layer_types(c.slides),
        "rope_parameters": c.rope_parameters,
        "global_head_dim": c.full_heads[1],
        **({"num_global_key_value_heads": c.full_heads[0]} if c.keys_are_values else {}),
        **({"moe_intermediate_size": c.experts.d_expert} if c.experts else {}),
    }


def causal(c: Config) -> bool:
    looks_ahead = c.fields.get("use_bidirectional_attention") == "all"
    return c.fields.flag("is_causal", True) and not looks_ahead


GRAPH = Graph("gemma4", fields, activations=("gelu_tanh",), limits=limits)
PORT = Port(
    experts="experts.switch_glu",
    eight_bits=r"router\.proj$",
    activations=GELU,
    biases=(False,),
    has_windows=True,
    limits=limits,
    rope_keys="own",
    config=mlx_config,
    assumes={"final_logit_softcapping": 30.0, "global_head_dim": 512},
    needs={"use_double_wide_mlp": False},
    unread=("query_pre_attn_scalar", "attn_logit_softcapping"),
)
FAMILY = llama.BASE.but(
    "Gemma 4",
    defaults={
        **gemma2.FAMILY.defaults,
        "vocab_size": 262144,
        "num_hidden_layers": 30,
        "max_position_embeddings": 131072,
        "sliding_window": 512,
        "final_logit_softcapping": None,
        "global_head_dim": 512,
        "num_global_key_value_heads": None,
        "vocab_size_per_layer_input": 262144,
        "hidden_size_per_layer_input": 256,
        "num_kv_shared_layers": 0,
        "rope_parameters": {
            "sliding_attention": {"rope_theta": 1e4},
            "full_attention": {
                "rope_type": "proportional",
                "partial_rotary_factor": 0.25,
                "rope_theta": 1e6,
            },
        },
    },
    config={
        "activation": activation("hidden_activation"),
        "biases": attention_biases,
        "logits_cap": gemma2.cap("final_logit_softcapping"),
        "causal": causal,
        "rope": rope(layer_type="sliding_attention"),
        # transformers gives the last layer full attention, whatever the config says.
        "slides": lambda c: (*slides(c, lambda layer: layer % 6 != 5)[:-1], False),
        "window": size("sliding_window"),
        "keys_are_values": flag("attention_k_eq_v"),  # in the layers without a window
        "full_heads": full_heads,
        "full_rope": full_rope,
        "first_shared": first_shared,
        "widths": widths,
        "d_per_layer": d_per_layer,
        "experts": experts,
    },
    tensors=tensors,
    layer=layer,
    gguf=GRAPH,
    mlx=PORT,
)
