"""Falcon-H1: Mamba-2 beside attention in every layer, with multipliers that the runtimes lack."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from weightmill.models import llama
from weightmill.models.gguf.fields import header, rotary
from weightmill.models.parts import recurrent
from weightmill.models.parts.attention import attention
from weightmill.models.parts.stack import embedding, feed_forward, head, layers, norm
from weightmill.models.reading.config import Config
from weightmill.models.reading.family import Graph, Limits, Port, Rows, Values
from weightmill.models.reading.rows import Weight, within
from weightmill.tensors.recipes.arithmetic import scale
from weightmill.tensors.recipes.tensor import Tensor
from weightmill.tensors.recipes.views import concatenate, split

# mlx-lm's modules for the matrices that hold a multiplier.
FOLDED = {
    "token_embd": "",
    "output": "",
    **{f"attn_{letter}": f"self_attn.{letter}_proj" for letter in "qkv"},
    "attn_output": "self_attn.o_proj",
    "ssm_in": "mamba.in_proj",
    "ssm_out": "mamba.out_proj",
    "ffn_gate": "feed_forward.gate_proj",
    "ffn_down": "feed_forward.down_proj",
}


def multipliers(key: str, count: int) -> Callable[[Config], tuple[float, ...]]:
    def read(c: Config) -> tuple[float, ...]:
        found = c.fields.numbers(key) if c.fields.given(key) else (1.0,) * count
        c.fields.require(len(found) == count, f"{key} needs {count} numbers")
        return found

    return read


def mamba(c: Config) -> recurrent.Mamba:
    found = recurrent.Mamba(
        inner=c.mamba_d_ssm if c.fields.given("mamba_d_ssm") else c.mamba_expand * c.d_model,
        heads=c.mamba_n_heads,
        groups=c.mamba_n_groups,
        d_state=c.mamba_d_state,
        d_conv=c.fields.size("mamba_d_conv", least=2),
        conv_bias=c.mamba_conv_bias,
        normed=c.mamba_rms_norm,
    )
    return recurrent.checked(c, found, "time_step_limit")


def scaled(row: Weight, factor: float) -> Weight:
    return replace(row, step=partial(scale, factor=factor))


def layer(c: Config, number: int) -> Rows:
    def by_output(matrix: Tensor) -> Tensor:
        """The gate, the input, B, C and the time step each have a multiplier."""
        m, states = c.mamba, c.mamba.groups * c.mamba.d_state
        runs = zip(split(matrix, m.inner, m.inner, states, states, m.heads), c.ssm, strict=True)
        return concatenate([scale(run, c.ssm_in_multiplier * factor) for run, factor in runs])

    factors = {
        "attn_q": c.attention_in_multiplier,
        "attn_k": c.attention_in_multiplier * c.key_multiplier,
        "attn_v": c.attention_in_multiplier,
        "attn_output": c.attention_out_multiplier,
        "ssm_out": c.ssm_out_multiplier,
        "ffn_gate": c.mlp[0],
        "ffn_down": c.mlp[1],
    }
    yield norm(c, "input_layernorm", "attn_norm")
    yield Weight("pre_ff_layernorm.weight", (c.d_model,), "ffn_norm", ending="")
    mixer = within("", "mamba.", recurrent.mamba(c, c.mamba))
    for row in (*attention(c), *mixer, *feed_forward(c, "feed_forward")):
        own = replace(row, step=by_output) if row.name == "ssm_in" else row
        yield scaled(row, factors[row.name]) if row.name in factors else own


def tensors(c: Config) -> Rows:
    """A tied head has the embedding's multiplier, so the last norm makes up for that."""
    ratio = c.lm_head_multiplier / c.embedding_scale if c.tied and c.task == "generate" else 1
    yield scaled(embedding(c), c.embedding_scale)
    yield from layers(c)
    yield scaled(norm(c, "final_layernorm", "output_norm"), ratio)
    yield scaled(head(c), c.lm_head_multiplier)


def limits(c: Config) -> Limits:
    return {"mamba_norm_before_gate": c.mamba.normed and c.mamba_norm_before_gate}


def mlx_config(c: Config) -> Values:
    inner = c.mamba.inner
    return {"head_dim": c.head_dim, "mamba_d_ssm": inner, "mamba_d_head": inner // c.mamba.heads}


FAMILY = llama.BASE.but(
    "Falcon-H1",
    defaults={
        "vocab_size": 128000,
        "intermediate_size": 14336,
        "num_key_value_heads": 8,
        "max_position_embeddings": 8192,
        "rms_norm_eps": 1e-5,
        "mamba_d_ssm": 1024,
        "mamba_n_heads": 128,
        "mamba_n_groups": 1,
        "mamba_d_state": 256,
        "mamba_d_conv": 4,
        "mamba_expand": 2,
        "mamba_conv_bias": True,
        "mamba_norm_before_gate": True,
        "mamba_rms_norm": False,
        "lm_head_multiplier": 1.0,
        "embedding_multiplier": 1.0,
        "key_multiplier": 1.0,
        "attention_in_multiplier": 1.0,
        "attention_out_multiplier": 1.0,
        "ssm_in_multiplier": 1.0,
        "ssm_out_multiplier": 1.0,
    },
    config={
        "embedding_scale": lambda c: c.fields.number("embedding_multiplier"),
        "mamba": mamba,
        "mlp": multipliers("mlp_multipliers", 2),
        "ssm": multipliers("ssm_multipliers", 5),
    },
    fixed={
        **dict.fromkeys(
            ("attention_bias", "mlp_bias", "mamba_proj_bias", "projectors_bias"), False
        ),
        "mamba_use_mlp": True,
    },
    harmless=("mamba_d_head|mamba_chunk_size|mlp_expansion_factor|time_step_(min|max)",),
    tensors=tensors,
    layer=layer,
    gguf=Graph(
        "falcon-h1",
        lambda c: {**header(c), **rotary(c), **recurrent.mamba_fields(c.mamba)},
        limits=limits,
    ),
    mlx=Port(
        like_gguf=FOLDED,
        is_reversible=False,
        limits=lambda c: {"a norm by mamba_n_groups": c.mamba.normed and c.mamba.groups > 1},
        config=mlx_config,
    ),
)
