"""Llama 4's text model: attention in chunks, or without positions in every fourth layer."""

from weightmill.models import llama
from weightmill.models.gguf.fields import experts, header, rotary
from weightmill.models.parts.attention import attention, attention_biases
from weightmill.models.parts.experts import read_experts, routed, router
from weightmill.models.parts.stack import feed_forward, norm
from weightmill.models.reading.config import Config, size
from weightmill.models.reading.family import Graph, Limits, Port, Rows, Values
from weightmill.models.reading.fields import MOST_LAYERS, MOST_POSITIONS

# llama.cpp builds in this chunk, and queries that grow by 0.1 * log(1 + chunks) without positions.
CHUNK, GROWTH = 8192, 0.1
KINDS = ("full_attention", "chunked_attention")


def rotating(c: Config) -> tuple[bool, ...]:
    """Despite its name, no_rope_layers has a 1 for each layer that rotates."""
    if c.fields.get("no_rope_layers"):
        return tuple(map(bool, c.fields.whole_numbers("no_rope_layers", most=1, count=c.n_layer)))
    return tuple((layer + 1) % c.no_rope_layer_interval > 0 for layer in range(c.n_layer))


def chunked(c: Config) -> tuple[bool, ...]:
    usual = [KINDS[bool(c.chunk) and each] for each in c.rotating]
    return tuple(kind == KINDS[1] for kind in c.fields.choices("layer_types", KINDS, usual))


def stepped(c: Config) -> tuple[int, ...]:
    return tuple(range(c.interleave_moe_layer_step - 1, c.n_layer, c.interleave_moe_layer_step))


def sparse(c: Config) -> tuple[int, ...]:
    is_listed = c.fields.given("moe_layers")
    return c.fields.whole_numbers("moe_layers", most=MOST_LAYERS) if is_listed else stepped(c)


def layer(c: Config, number: int) -> Rows:
    yield norm(c, "input_layernorm")
    yield from attention(c)
    yield norm(c, "post_attention_layernorm")
    if number in c.sparse:
        yield router(c, "feed_forward.router")
        yield from routed(c, "feed_forward")
        yield from feed_forward(c, "feed_forward.shared_expert", c.experts.d_expert, "_shexp")
    else:
        yield from feed_forward(c, "feed_forward")


def fields(c: Config) -> Values:
    step = {"interleave_moe_layer_step": c.interleave_moe_layer_step}
    return header(c) | rotary(c) | experts(c) | step


def irregular(c: Config) -> Limits:
    return {
        "other layers without positions than every fourth": (
            c.rotating != tuple(layer % 4 != 3 for layer in range(c.n_layer))
        ),
        "moe_layers that do not follow interleave_moe_layer_step": c.sparse != stepped(c),
    }


def limits(c: Config) -> Limits:
    """Chunks and growth do not show in a context that is shorter than they are."""
    is_whole = c.longest <= min(c.chunk or CHUNK, CHUNK)
    is_flat = c.longest < CHUNK and not (c.growth and c.floor_scale <= c.longest)
    return {
        **irregular(c),
        f"other chunks than {CHUNK} tokens in the layers that rotate": (
            (c.chunk, c.chunked) != (CHUNK, c.rotating) and not is_whole
        ),
        f"another floor_scale than {CHUNK}, or attn_scale than {GROWTH}": (
            (c.growth, c.floor_scale) != (GROWTH, CHUNK) and not is_flat
        ),
        "use_qk_norm with 128 experts, or none with any other number": (
            c.use_qk_norm == (c.experts.count == 128)
        ),
    }


def mlx_limits(c: Config) -> Limits:
    return {
        **irregular(c),
        "layers that rotate and have no chunks": c.chunked != c.rotating or not c.chunk,
        "under 4 layers": c.n_layer < 4,
        "more than one expert for a token": c.experts.top_k > 1,
    }


FAMILY = llama.BASE.but(
    "Llama 4",
    defaults={
        "vocab_size": 202048,
        "hidden_size": 5120,
        "intermediate_size": 8192,
        "intermediate_size_mlp": 16384,
        "num_hidden_layers": 48,
        "num_attention_heads": 40,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 500000.0,
        "num_local_experts": 16,
        "num_experts_per_tok": 1,
        "interleave_moe_layer_step": 1,
        "use_qk_norm": True,
        "no_rope_layer_interval": 4,
        "attention_chunk_size": CHUNK,
        "attn_temperature_tuning": True,
        "floor_scale": CHUNK,
        "attn_scale": GROWTH,
    },
    config={
        "d_ff": size("intermediate_size_mlp"),
        "biases": attention_biases,
        "rotating": rotating,
        "chunk": lambda c: c.fields.size("attention_chunk_size", 0, least=0, most=MOST_POSITIONS),
        "chunked": chunked,
        # The first releases have a 4 for true.
        "growth": lambda c: c.attn_scale if c.fields.get("attn_temperature_tuning") else 0,
        "sparse": sparse,
        "experts": lambda c: read_experts(c, c.intermediate_size),
    },
    harmless=("for_llm_compressor",),
    layer=layer,
    # Its rotary pairs are adjacent already, and the graph has its way of routing built in.
    gguf=Graph("llama4", fields, rope_factors=True, renormalises=None, limits=limits),
    mlx=Port(
        head="always",
        experts="experts",
        model_type="llama4",
        needs_nesting=True,
        limits=mlx_limits,
        needs={"attention_bias": False, "rope_scaling": None},
    ),
)
