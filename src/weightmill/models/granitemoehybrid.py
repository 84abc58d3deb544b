"""Granite 4: Mamba-2 or attention in each layer, then a shared expert and any routed ones."""

from weightmill.models import granite, granitemoe
from weightmill.models.decoder.model import Experts
from weightmill.models.gguf import fields as gguf
from weightmill.models.parts.attention import attention
from weightmill.models.parts.experts import read_experts
from weightmill.models.parts.recurrent import Mamba, both_kinds, checked, mamba, mamba_fields
from weightmill.models.parts.stack import head_first, norm
from weightmill.models.reading.config import Config, size
from weightmill.models.reading.family import Graph, Limits, Port, Rows, Values
from weightmill.models.reading.rows import Weight, unused, within
from weightmill.tensors.recipes.views import slice_rows

ATTENTION, MAMBA = ("attention", "full_attention"), ("mamba", "linear_attention")
ROTATES = {"rope": True, "nope": False}


def experts(c: Config) -> Experts | None:
    if not c.fields.size("num_local_experts", 0, least=0):
        return None
    return read_experts(c, c.intermediate_size, d_shared=c.d_shared)


def attends(c: Config) -> tuple[bool, ...]:
    key = c.fields.spelled("layers_block_type", "layer_types")
    kinds = c.fields.choices(key, ATTENTION + MAMBA, MAMBA[:1] * c.n_layer)
    return tuple(kind in ATTENTION for kind in kinds)


def read_mamba(c: Config) -> Mamba | None:
    if all(c.attends):
        return None
    if c.mamba_expand != 2 or c.mamba_proj_bias:
        c.fields.unsupported("mamba_expand must be 2, and mamba_proj_bias false.")
    sizes = (c.mamba_n_heads, c.mamba_n_groups, c.mamba_d_state, size("mamba_d_conv", least=2)(c))
    return checked(c, Mamba(2 * c.d_model, *sizes, c.mamba_conv_bias), "time_step_limit")


def layer(c: Config, number: int) -> Rows:
    yield norm(c, "input_layernorm")
    yield from attention(c) if c.attends[number] else within("", "mamba.", mamba(c, c.mamba))
    yield norm(c, "post_attention_layernorm", "ffn_norm")
    if c.experts:
        yield from granitemoe.mixture(c)
    width, ending = c.d_shared, "_shexp" if c.experts else ""
    yield unused("shared_mlp.", when=not width)  # transformers saves it, empty
    if width:
        both = "shared_mlp.input_linear", (2 * width, c.d_model)
        yield Weight(*both, f"ffn_gate{ending}", step=lambda t: slice_rows(t, 0, width))
        yield Weight(*both, f"ffn_up{ending}", step=lambda t: slice_rows(t, width, 2 * width))
        yield Weight("shared_mlp.output_linear", (c.d_model, width), f"ffn_down{ending}")


def fields(c: Config) -> Values:
    # Later builds rotate in the granitemoe graph whatever the switch says, so nothing may turn.
    is_stilled = c.graph.name == "granitemoe" and not c.rotates
    return {
        **gguf.header(c),
        **gguf.rotary(c),
        **({"rope.scaling.type": "linear", "rope.scaling.factor": 1e30} if is_stilled else {}),
        "rope.scaling.finetuned": c.rotates,  # Granite's switch for rotary positions
        **gguf.multipliers(c),
        **gguf.experts(c),
        "expert_shared_feed_forward_length": c.experts and c.d_shared,
        **(mamba_fields(c.mamba) if c.mamba else {}),
    }


def limits(c: Config) -> Limits:
    return both_kinds(c) if c.mamba else {}


def graph(c: Config) -> Graph:
    return Graph(
        "granitehybrid" if c.mamba else "granitemoe" if c.experts else "granite",
        fields,
        # Without rotation either order does, and GGUF adapters for a hybrid have the saved one.
        adjacent_pairs=c.rotates or not c.mamba,
        biases=True,
        rope_factors=c.rope.scaling != "longrope",
        limits=limits,
    )


def mlx_config(c: Config) -> Values:
    return {
        "layer_types": ["attention" if each else "mamba" for each in c.attends],
        "position_embedding_type": "rope" if c.rotates else "nope",
        **({"mamba_d_head": c.mamba.inner // c.mamba.heads} if c.mamba else {}),
        **({} if c.experts else {"intermediate_size": c.d_ff}),
    }


FAMILY = granitemoe.FAMILY.but(
    "Granite 4",
    defaults={
        "shared_intermediate_size": 1024,
        "mamba_n_heads": 128,
        "mamba_n_groups": 1,
        "mamba_d_state": 256,
        "mamba_d_conv": 4,
        "mamba_expand": 2,
        "mamba_conv_bias": True,
        "mamba_proj_bias": False,
        "mamba_d_head": "auto",
        "time_step_limit": None,
    },
    config={
        "d_shared": size("shared_intermediate_size", least=0),
        "d_ff": lambda c: c.intermediate_size if c.experts else c.d_shared,
        "experts": experts,
        "attends": attends,
        "rotates": lambda c: c.fields.choice("position_embedding_type", ROTATES, "nope"),
        "mamba": read_mamba,
    },
    harmless=(
        "mamba_chunk_size",
        "time_step_min",
        "time_step_max",
        "init_method",
        "normalization_function",
    ),
    tensors=head_first,
    layer=layer,
    gguf=graph,
    mlx=Port(
        like_gguf={f"ffn_{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")},
        eight_bits=r"router\.layer$",
        scalings=(),
        any_head_size=False,
        limits=lambda c: {**limits(c), "mamba_n_groups above 1": c.mamba and c.mamba.groups > 1},
        rope_keys="either",
        config=mlx_config,
        assumes={"position_embedding_type": "rope"},
        needs=granite.NEEDS,
        unread=("mamba_expand",),
    ),
)
