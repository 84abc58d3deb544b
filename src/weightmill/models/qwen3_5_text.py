"""Qwen3.5's text model: Qwen3-Next's layers with separate projections, and an MTP layer."""

from functools import partial

from weightmill.models import qwen2_moe
from weightmill.models.parts import delta_net
from weightmill.models.parts.attention import mlx_scaling, sections
from weightmill.models.parts.stack import embedding, head, layers, norm
from weightmill.models.reading.config import Config
from weightmill.models.reading.family import Graph, Port, Rows, Values
from weightmill.models.reading.rows import Weight, within
from weightmill.tensors.recipes.views import permutation, take


def linear(c: Config) -> Rows:
    # transformers keeps a key head's value heads together. llama.cpp repeats all key heads in turn.
    heads = permutation((c.key_heads, c.value_heads // c.key_heads), (1, 0))
    for module, name, order in (
        ("in_proj_qkv", "attn_qkv", delta_net.mixed_order(c, heads)),
        ("in_proj_z", "attn_gate", delta_net.channels(c, heads)),
        ("in_proj_b", "ssm_beta", heads),
        ("in_proj_a", "ssm_alpha", heads),
    ):
        yield Weight(module, (len(order), c.d_model), name, step=partial(take, order=order))
    yield from delta_net.recurrence(c, heads)


def mtp_layers(c: Config) -> int:
    """llama.cpp drafts with one MTP layer only."""
    has = c.saved.has
    return int(has("mtp.fc.weight") and not has("mtp.layers.1.input_layernorm.weight"))


def mtp(c: Config) -> Rows:
    yield from within("", "layers.0.", c.table.layer(c, c.n_layer))
    yield Weight("fc", (c.d_model, 2 * c.d_model), "nextn.eh_proj")
    yield norm(c, "pre_fc_norm_embedding", "nextn.enorm")
    yield norm(c, "pre_fc_norm_hidden", "nextn.hnorm")
    yield norm(c, "norm", "nextn.shared_head_norm")


def tensors(c: Config) -> Rows:
    yield from (embedding(c), head(c))
    yield from layers(c)
    yield from within(f"blk.{c.n_layer}.", "mtp.", mtp(c) if c.mtp_layers else ())
    yield norm(c, "norm")


def fields(c: Config) -> Values:
    """In text, all three positions are the same, so any sections do that reach every pair.

    llama.cpp deals the pairs out in turn, and does not rotate one whose section is used up.
    """
    total = sum(c.sections)
    fit = 0 < total <= c.head_dim and all(i < 3 * c.sections[i % 3] for i in range(total))
    told = c.sections if fit else (1, 1, 1)
    return {**delta_net.fields(c), "rope.dimension_sections": [*told, 0]}


def mlx_config(c: Config) -> Values:
    section = mlx_scaling(c)
    section.setdefault("type", section.pop("rope_type", "default"))  # as mlx-lm rewrites it
    section |= {"rope_theta": c.rope.theta, "partial_rotary_factor": c.rope.fraction}
    return {"rope_parameters": section, "full_attention_interval": c.interval}


GRAPH = Graph("qwen35", fields, limits=delta_net.limits)
PORT = Port(
    model_type="qwen3_5",
    plus_one=True,
    eight_bits=qwen2_moe.ROUTERS,
    uncast="A_log$",
    limits=delta_net.limits,
    rope_keys="own",
    config=mlx_config,
    assumes={"full_attention_interval": 4},
    unread=("partial_rotary_factor",),
)
FAMILY = delta_net.BASE.but(
    "Qwen3.5",
    defaults={"vocab_size": 248320, "intermediate_size": 12288, "num_key_value_heads": 4},
    config={"sections": sections(11, 11, 10), "mtp_layers": mtp_layers},
    # Published configs spell out what transformers builds in.
    fixed={"attn_output_gate": True, "mlp_only_layers": [], "mtp_use_dedicated_embeddings": False},
    harmless=("mamba_ssm_dtype", "output_gate_type"),
    tensors=tensors,
    layer=partial(delta_net.layer, linear),
    gguf=GRAPH,
    mlx=PORT,
)
