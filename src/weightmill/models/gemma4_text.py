"""Gemma 4: two kinds of attention, shared keys and values, embeddings by layer, and experts."""

from dataclasses import dataclass, replace

import numpy as np

from weightmill.models import gemma2, llama
from weightmill.models.decoder.model import DecoderConfig
from weightmill.models.gguf.config import add_sizes
from weightmill.models.gguf.draft import Draft
from weightmill.models.gguf.names import ROPE_FACTORS
from weightmill.models.reading.family import ACTIVATIONS, Family
from weightmill.models.reading.fields import MOST_EXPERTS, Fields
from weightmill.tensors.recipes.tensor import constant
from weightmill.tensors.recipes.views import concatenate

DEFAULTS = {
    **gemma2.DEFAULTS,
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
}
# llama.cpp divides each frequency by a factor. This one stops a pair from turning.
STILL = 1e30


@dataclass(frozen=True, kw_only=True)
class Config(DecoderConfig):
    """`n_kv_head`, `head_dim` and `rope` are those of the layers with a window."""

    slides: tuple[bool, ...]
    window: int
    full_heads: tuple[int, int]  # n_kv_head and head_dim of the other layers
    full_rope: tuple[float, float, float]  # their theta, the part that rotates, and its slowing
    keys_are_values: bool  # in those layers
    first_shared: int  # the layers from here on use earlier layers' keys and values
    shared_d_ff: int  # and have this width
    d_per_layer: int
    mixture: tuple[int, int, int] | None  # experts, how many a token uses, and their width


def read_full_heads(fields: Fields, base: DecoderConfig, slides: list[bool]) -> tuple[int, int]:
    if not fields.given("per_layer_config"):
        is_own = fields.flag("attention_k_eq_v") and fields.given("num_global_key_value_heads")
        heads = fields.size("num_global_key_value_heads") if is_own else base.n_kv_head
        return heads, fields.size("global_head_dim")
    listed, usual = fields.section("per_layer_config"), (base.n_kv_head, base.head_dim)
    own = {key.lstrip("0") or "0": listed.section(key) for key in listed.values}
    found = [
        (layer.size("num_key_value_heads", usual[0]), layer.size("head_dim", usual[1]))
        if (layer := own.get(str(number)))
        else usual
        for number in range(base.n_layer)
    ]
    if found != [usual if each else found[-1] for each in slides]:
        fields.unsupported("per_layer_config differs among layers of one type.")
    return found[-1]


def read_config(fields: Fields) -> Config:
    base = llama.read_base(fields, layer_type="sliding_attention")
    # transformers gives the last layer full attention, whatever the config says.
    slides = [*llama.sliding_layers(fields, [n % 6 != 5 for n in range(base.n_layer)])[:-1], False]
    rope = fields.section("rope_parameters").section("full_attention")
    is_partial = rope.choice("rope_type", {"default": False, "proportional": True}, "default")
    scaling = [
        rope.number(key, 1) if is_partial else 1 for key in ("partial_rotary_factor", "factor")
    ]
    sizes, is_sparse = ("num_experts", "top_k_experts"), fields.flag("enable_moe_block")
    width = fields.spelled("expert_intermediate_size", "moe_intermediate_size")
    fields.known(*sizes)
    count, top_k = (fields.size(key, most=MOST_EXPERTS) if is_sparse else 0 for key in sizes)
    fields.require(top_k <= count, f"a token cannot use {top_k} of {count} experts")
    d_per_layer = fields.size("hidden_size_per_layer_input", 0, least=0)
    if d_per_layer and fields.size("vocab_size_per_layer_input") != base.vocab_size:
        fields.unsupported("vocab_size_per_layer_input must equal vocab_size.")
    base = replace(
        base,
        activation=fields.choice("hidden_activation", ACTIVATIONS),
        biases=llama.attention_biases(fields),
        logits_cap=gemma2.cap(fields, "final_logit_softcapping"),
        causal=fields.get("use_bidirectional_attention") != "all",
    )
    shared = fields.size("num_kv_shared_layers", least=0, most=base.n_layer)
    return Config(
        **vars(base),
        slides=tuple(slides),
        window=fields.size("sliding_window"),
        full_heads=read_full_heads(fields, base, slides),
        full_rope=(rope.number("rope_theta"), scaling[0], scaling[1]),
        keys_are_values=fields.flag("attention_k_eq_v"),
        first_shared=base.n_layer - shared,
        shared_d_ff=base.d_ff * (1 + fields.flag("use_double_wide_mlp")),
        d_per_layer=d_per_layer,
        mixture=(count, top_k, fields.size(width)) if is_sparse else None,
    )


def place(c: Config, file: Draft) -> None:
    assert c.rope
    before = c.slides[: c.first_shared][-2:]
    differences = {
        f"the activation {c.activation}": c.activation != "gelu_tanh",
        "a model with no window": not any(c.slides),
        "attention biases": c.biases,
        "attention in both directions": not c.causal,
        "rotary scaling in the layers with a window": c.rope.scaling != "none",
        "shared keys and values, unless the last two layers with their own are one with a window "
        "and then one without": c.first_shared < c.n_layer and before != (True, False),
    }
    if found := [words for words, differs in differences.items() if differs]:
        file.refuse(*found)
    heads = [(c.n_kv_head, c.head_dim) if slides else c.full_heads for slides in c.slides]
    widths = [c.d_ff if n < c.first_shared else c.shared_d_ff for n in range(c.n_layer)]
    writer, d, full_dim = file.writer, c.d_model, c.full_heads[1]
    writer.add_block_count(c.n_layer)
    file.add_context(c.max_seq_len)
    add_sizes(file, replace(c, head_dim=full_dim), widths, [count for count, _ in heads])
    writer.add_key_length_swa(c.head_dim)
    writer.add_value_length_swa(c.head_dim)
    writer.add_sliding_window(c.window)
    writer.add_sliding_window_pattern(list(c.slides))
    writer.add_shared_kv_layers(c.n_layer - c.first_shared)
    writer.add_embedding_length_per_layer_input(c.d_per_layer)
    writer.add_final_logit_softcapping(c.logits_cap)
    theta, part, slowing = c.full_rope
    writer.add_rope_freq_base(theta)
    writer.add_rope_freq_base_swa(c.rope.theta)
    writer.add_rope_dimension_count(full_dim)
    writer.add_rope_dimension_count_swa(c.head_dim)
    if c.mixture:
        writer.add_expert_count(c.mixture[0])
        writer.add_expert_used_count(c.mixture[1])
        writer.add_expert_feed_forward_length(c.mixture[2])

    factors = np.where(np.arange(full_dim // 2) < part * full_dim // 2, slowing, STILL)
    file.put(ROPE_FACTORS, constant(ROPE_FACTORS, factors.astype(np.float32)), ending="")
    file.ends("embed_tokens", "lm_head", c.vocab_size, d, tied=c.tied)
    if c.d_per_layer:
        in_all = c.n_layer * c.d_per_layer
        file.copy("per_layer_token_embd", "embed_tokens_per_layer", c.vocab_size, in_all)
        file.copy("per_layer_model_proj", "per_layer_model_projection", in_all, d)
        file.copy("per_layer_proj_norm", "per_layer_projection_norm", c.d_per_layer)
    for number in range(c.n_layer):
        layer = file.within(f"blk.{number}.", f"layers.{number}.")
        place_attention(c, layer, number, *heads[number])
        place_feed_forward(c, layer, widths[number])
    file.copy("output_norm", "norm", d)


def place_attention(c: Config, layer: Draft, number: int, kv_heads: int, head_dim: int) -> None:
    d = c.d_model
    layer.copy("attn_norm", "input_layernorm", d)
    layer.copy("attn_q", "self_attn.q_proj", c.n_head * head_dim, d)
    layer.copy("attn_q_norm", "self_attn.q_norm", head_dim)
    if number < c.first_shared:
        layer.copy("attn_k", "self_attn.k_proj", kv_heads * head_dim, d)
        layer.copy("attn_k_norm", "self_attn.k_norm", head_dim)
        if c.slides[number] or not c.keys_are_values:
            layer.copy("attn_v", "self_attn.v_proj", kv_heads * head_dim, d)
    else:  # The published checkpoints hold these, and transformers ignores them too.
        layer.saved.ignore(*(f"{layer.saved_prefix}self_attn.{each}_" for each in "kv"))
    layer.copy("attn_output", "self_attn.o_proj", d, c.n_head * head_dim)
    layer.copy("post_attention_norm", "post_attention_layernorm", d)


def place_feed_forward(c: Config, layer: Draft, width: int) -> None:
    d = c.d_model
    layer.copy("ffn_norm", "pre_feedforward_layernorm", d)
    layer.copy("ffn_gate", "mlp.gate_proj", width, d)
    layer.copy("ffn_up", "mlp.up_proj", width, d)
    layer.copy("ffn_down", "mlp.down_proj", d, width)
    layer.copy("post_ffw_norm", "post_feedforward_layernorm", d)
    if c.mixture:
        count, _, d_expert = c.mixture
        gate, up, down = layer.saved.experts(layer.saved_prefix[:-1], count, d_expert, d)
        layer.copy("ffn_gate_inp", "router.proj", count, d, f32=True)
        layer.put("ffn_gate_inp", layer.take("router.scale", d), ending=".scale")
        layer.stack("ffn_gate_up_exps", [concatenate(pair) for pair in zip(gate, up, strict=True)])
        layer.stack("ffn_down_exps", down)
        layer.put("ffn_down_exps", layer.take("router.per_expert_scale", count), ending=".scale")
        layer.copy("pre_ffw_norm_2", "pre_feedforward_layernorm_2", d)
        layer.copy("post_ffw_norm_1", "post_feedforward_layernorm_1", d)
        layer.copy("post_ffw_norm_2", "post_feedforward_layernorm_2", d)
    if c.d_per_layer:
        layer.copy("inp_gate", "per_layer_input_gate", c.d_per_layer, d)
        layer.copy("proj", "per_layer_projection", d, c.d_per_layer)
        layer.copy("post_norm", "post_per_layer_input_norm", d)
    layer.put("layer_output_scale", layer.take("layer_scalar", 1))


FAMILY = Family("Gemma 4", read_config, DEFAULTS, architecture="gemma4", place=place)
