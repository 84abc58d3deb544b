"""LFM2: gated short convolutions, with attention in some layers."""

from weightmill.models import llama
from weightmill.models.gguf.fields import header, rotary
from weightmill.models.parts.attention import head_norms, output, projections
from weightmill.models.parts.recurrent import both_kinds, convolution
from weightmill.models.parts.stack import feed_forward, head_first, norm
from weightmill.models.reading.config import Config, flag, number, size
from weightmill.models.reading.family import Graph, Port, Rows, Values
from weightmill.models.reading.fields import MOST_LAYERS
from weightmill.models.reading.rows import Weight

KINDS = ("conv", "full_attention")


def attends(c: Config) -> tuple[bool, ...]:
    listed = c.fields.whole_numbers("full_attn_idxs", most=MOST_LAYERS)
    usual = [KINDS[n in listed or not c.fields.given("full_attn_idxs")] for n in range(c.n_layer)]
    return tuple(kind == KINDS[1] for kind in c.fields.choices("layer_types", KINDS, usual))


def d_ff(c: Config) -> int:
    width = size("block_ff_dim", "intermediate_size")(c)
    if not c.block_auto_adjust_ff_dim:
        return width
    if not c.fields.given("block_ffn_dim_multiplier"):
        return 2 * width // 3
    width, multiple = int(c.block_ffn_dim_multiplier * (2 * width // 3)), int(c.block_multiple_of)
    return -(-width // multiple) * multiple


def operator(c: Config, number: int) -> Rows:
    yield norm(c, "operator_norm")
    if c.attends[number]:
        yield from (*projections(c), output(c, "self_attn.out_proj"))
        yield from head_norms(c, "self_attn.{}_layernorm")
    else:
        yield Weight("conv.in_proj", (3 * c.d_model, c.d_model))
        yield convolution("conv.conv", c.d_model, c.d_conv, "shortconv.conv")
        yield Weight("conv.out_proj", (c.d_model, c.d_model))
    yield norm(c, "ffn_norm", "ffn_norm")


def dense(c: Config) -> Rows:
    return feed_forward(c, "feed_forward", names=("w1", "w3", "w2"))


def fields(c: Config) -> Values:
    return header(c) | rotary(c) | {"shortconv.l_cache": c.d_conv}


def layer_types(c: Config) -> Values:
    listed = {"layer_types": [KINDS[each] for each in c.attends]}
    return {} if c.fields.given("full_attn_idxs") else listed


def mlx_config(c: Config) -> Values:
    width = {} if c.fields.given("block_ff_dim") else {"intermediate_size": c.intermediate_size}
    return {**layer_types(c), "block_dim": c.d_model, **width}


GRAPH = Graph("lfm2", fields, any_head_size=False, limits=both_kinds)
PORT = Port(
    head="never",
    scalings=(),
    any_head_size=False,
    limits=both_kinds,
    rope_keys="either",
    config=mlx_config,
    needs={"conv_bias": False},
    unread=("rms_norm_eps", "intermediate_size"),
)
FAMILY = llama.BASE.but(
    "LFM2",
    defaults={
        "vocab_size": 65536,
        "hidden_size": 2560,
        "intermediate_size": 12288,
        "num_key_value_heads": 8,
        "max_position_embeddings": 128000,
        "rope_theta": 1e6,
        "norm_eps": 1e-5,
        "tie_word_embeddings": True,
        "conv_L_cache": 3,
        "block_auto_adjust_ff_dim": True,
        "block_ffn_dim_multiplier": 1.0,
        "block_multiple_of": 256,
    },
    config={
        "d_ff": d_ff,
        "norm_eps": number("norm_eps", zero=True),
        "tied": flag("tie_embedding", "tie_word_embeddings"),
        "qk_norm": True,
        "attends": attends,
        "d_conv": size("conv_L_cache", least=2),
    },
    fixed={"conv_bias": False},
    # Published configs repeat sizes under their trainer's names, and describe the initial weights.
    harmless=(
        r"block_(dim|norm_eps|use_swiglu|(mlp|out)_init_scale|use_xavier_init)",
        r"conv_(dim|dim_out|use_xavier_init)",
        "num_heads",
        "use_pos_enc",
    ),
    # Both names are for the final norm.
    tensors=lambda c: head_first(c, "embedding_norm", "token_embd_norm"),
    layer=lambda c, number: (*operator(c, number), *dense(c)),
    gguf=GRAPH,
    mlx=PORT,
)
