"""DeepSeek-V4: residual streams, and one shared key over a window and a compressed past."""

from dataclasses import replace
from functools import partial

from weightmill.models import llama
from weightmill.models.decoder.anatomy import rope_contradictions
from weightmill.models.decoder.model import Rope
from weightmill.models.decoder.rope import read_rope
from weightmill.models.gguf import fields as gguf
from weightmill.models.parts import indexer, streams
from weightmill.models.parts.experts import (
    Routing,
    choice_bias,
    keeping_mxfp4,
    read_experts,
    routed,
    router,
)
from weightmill.models.parts.stack import feed_forward, head_first, norm
from weightmill.models.reading.config import Config, number, scaling, size
from weightmill.models.reading.family import Graph, Limits, Rows, Values
from weightmill.models.reading.fields import MOST_LAYERS, MOST_POSITIONS
from weightmill.models.reading.rows import Weight, unused, within
from weightmill.models.reading.weights import Weights
from weightmill.tensors.recipes.indices import indices
from weightmill.tensors.recipes.tensor import Tensor

# How many tokens make one compressed key, by the kind of layer. An indexer chooses among the 4s.
RATIOS = {
    "sliding_attention": 0,
    "compressed_sparse_attention": 4,
    "heavily_compressed_attention": 128,
}
INDEXED, HEAVY = 4, 128
SQRT_SOFTPLUS = 4  # as expert_gating_func
RENAMES = {
    **streams.RENAMES,
    **{f"hc_head_{part}": f"hc_head.hc_{part}" for part in ("fn", "base", "scale")},
    "embed": "embed_tokens",
    "head": "lm_head",
    "attn_norm": "input_layernorm",
    "attn": "self_attn",
    "attn_sink": "sinks",
    "wq_a": "q_a_proj",
    "q_norm": "q_a_norm",
    "wq_b": "q_b_proj",
    "wkv": "kv_proj",
    "attn.norm": "self_attn.kv_norm",  # as transformers saves it
    "wo_a": "o_a_proj",
    "wo_b": "o_b_proj",
    "wgate": "gate_proj",
    "ape": "position_bias",
    "compressor.norm": "compressor.kv_norm",
    "indexer.compressor": "compressor.indexer",
    "indexer.compressor.norm": "compressor.indexer.kv_norm",
    "indexer.wq_b": "compressor.indexer.q_b_proj",
    "indexer.weights_proj": "compressor.indexer.scorer.weights_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn": "mlp",
    "gate.bias": "gate.e_score_correction_bias",
    "shared_experts.w1": "shared_experts.gate_proj",
    "shared_experts.w2": "shared_experts.down_proj",
    "shared_experts.w3": "shared_experts.up_proj",
}


def ratios(c: Config) -> tuple[int, ...]:
    """Its makers' list goes on for the MTP layers."""
    usual = [INDEXED if layer > 1 and layer % 2 else HEAVY for layer in range(c.n_layer)]
    if c.fields.given("compress_ratios") and not c.fields.given("layer_types"):
        listed = c.fields.whole_numbers("compress_ratios", most=HEAVY)[: c.n_layer]
        if len(listed) == c.n_layer and set(listed) <= set(RATIOS.values()):
            return listed
        c.fields.refuse("compress_ratios", f"0, 4 or 128 for each of {c.n_layer} layers")
    kinds = {ratio: kind for kind, ratio in RATIOS.items()}
    found = c.fields.choices("layer_types", list(RATIOS), [kinds[ratio] for ratio in usual])
    return tuple(RATIOS[kind] for kind in found)


def hashed(c: Config) -> tuple[bool, ...]:
    """By layer, whether a table says which experts each token uses."""
    first = c.fields.size("num_hash_layers", 3, least=0, most=MOST_LAYERS)
    usual = ["hash_moe" if layer < first else "moe" for layer in range(c.n_layer)]
    found = c.fields.choices("mlp_layer_types", ("hash_moe", "moe"), usual)
    return tuple(kind == "hash_moe" for kind in found)


def rope(kind: str, theta: str, c: Config) -> Rope:
    """Its makers give one scaling. That is for the layers that compress, and scales no cos."""
    width = c.fields.size("qk_rope_head_dim", 0, least=0)
    fraction = c.fields.number("partial_rotary_factor", width / c.head_dim or 1 / 8)
    read = partial(read_rope, c.fields, c.max_seq_len, partial="partial_rotary_factor", theta=theta)
    if scaling(c).given(kind):
        return read(layer_type=kind)
    found = read() if kind == "compress" else Rope(0)
    told = found.attention_factor if scaling(c).given("attention_factor") else 1.0
    return replace(found, theta=c.fields.number(theta), fraction=fraction, attention_factor=told)


def window_layers_rope(c: Config) -> Rope:
    found = rope("main", "rope_theta", c)
    for contradiction in rope_contradictions(found, c.head_dim):
        c.fields.require(False, contradiction)
    return found


def groups(c: Config) -> int:
    found = c.fields.size("o_groups")
    c.fields.require(c.n_head % found == 0, f"{c.n_head} heads cannot form {found} o_groups")
    return found


def experts(c: Config) -> Routing:
    found = read_experts(c, c.d_ff, d_shared=c.d_ff)
    return Routing(**vars(found), sigmoid=False, scale=c.routed_scaling_factor)


def compressor(c: Config, name: str, ratio: int, width: int) -> Rows:
    """Groups of 4 overlap, so each token has a value and a gate for two of them."""
    both = width * (2 if ratio == INDEXED else 1)
    yield Weight("kv_proj", (both, c.d_model), f"{name}_kv")
    yield Weight("gate_proj", (both, c.d_model), f"{name}_gate")
    yield Weight("position_bias", (ratio, both), f"{name}_ape", bare=True, f32=True)
    yield Weight("kv_norm", (width,), f"{name}_norm")


def chooser(c: Config) -> Rows:
    """An indexer whose keys are compressed too."""
    heads, width = c.index_n_heads, c.index_head_dim
    yield from compressor(c, "indexer_compressor", INDEXED, width)
    yield Weight("q_b_proj", (heads * width, c.q_lora_rank), "indexer.attn_q_b")
    yield Weight("scorer.weights_proj", (heads, c.d_model), "indexer.proj")


def attention(c: Config, ratio: int) -> Rows:
    d, d_heads, d_groups = c.d_model, c.n_head * c.head_dim, c.groups * c.o_lora_rank
    yield Weight("q_a_proj", (c.q_lora_rank, d), "attn_q_a")
    yield Weight("q_a_norm", (c.q_lora_rank,), "attn_q_a_norm")
    yield Weight("q_b_proj", (d_heads, c.q_lora_rank), "attn_q_b")
    yield Weight("kv_proj", (c.head_dim, d), "attn_kv")
    yield Weight("kv_norm", (c.head_dim,), "attn_kv_a_norm")
    yield Weight("sinks", (c.n_head,), "attn_sinks", bare=True)
    yield Weight("o_a_proj", (d_groups, d_heads // c.groups), "attn_output_a")
    yield Weight("o_b_proj", (d, d_groups), "attn_output_b")
    if ratio:
        yield from within("", "compressor.", compressor(c, "attn_compressor", ratio, c.head_dim))
    if ratio == INDEXED:
        yield from within("", "compressor.indexer.", chooser(c))


def chosen_experts(count: int, saved: Weights, row: Weight) -> list[Tensor]:
    found = saved.peek(row.modules[0])
    dtype = "I32" if found and found.dtype == "I32" else "I64"
    return [indices(saved.take(row.modules, *row.shape, dtype=dtype), count)]


def layer(c: Config, number: int) -> Rows:
    yield from streams.connection(c, "attn")
    yield norm(c, "input_layernorm", "attn_norm")
    yield from within("", "self_attn.", attention(c, c.ratios[number]))
    yield from streams.connection(c, "ffn")
    yield norm(c, "post_attention_layernorm", "ffn_norm")
    yield router(c, "mlp.gate")
    if c.hashed[number]:
        shape, read = (c.vocab_size, c.experts.top_k), partial(chosen_experts, c.experts.count)
        yield Weight("mlp.gate.tid2eid", shape, "ffn_gate_tid2eid", bare=True, read=read)
        yield unused("mlp.gate.e_score_correction_bias")
    else:
        yield choice_bias(c, "mlp.gate.e_score_correction_bias")
    yield from map(keeping_mxfp4, routed(c, "mlp"))
    yield from feed_forward(c, "mlp.shared_experts", c.d_ff, "_shexp")


def tensors(c: Config) -> Rows:
    """The MTP layer has a mixer of its own before the head, and a file has a place for only one."""
    yield from head_first(c)
    yield from streams.mixer(c, "hc_head.hc_", "output_hc", c.streams, 1)


def fields(c: Config) -> Values:
    return {
        **gguf.header(c),
        "feed_forward_length": None,
        "embedding_length_out": c.streams * c.d_model,
        **gguf.rotary(c),
        "rope.freq_base": c.plain_rope.theta,
        "rope.scaling.attn_factor": None,  # The graph undoes YaRN's by itself.
        "attention.compress_rope_freq_base": c.rope.theta,
        "attention.compress_ratios": list(c.ratios),
        "attention.sliding_window": c.window,
        "attention.q_lora_rank": c.q_lora_rank,
        "attention.output_group_count": c.groups,
        "attention.output_lora_rank": c.o_lora_rank,
        **indexer.fields(c),
        **streams.fields(c),
        **gguf.routing(c),
        "expert_gating_func": SQRT_SOFTPLUS,
        "hash_layer_count": sum(c.hashed),
        **{f"swiglu_clamp_{kind}": [c.clamp] * c.n_layer for kind in ("exp", "shexp")},
    }


def limits(c: Config) -> Limits:
    width, plain = c.rope.width(c.head_dim), c.plain_rope
    # It turns the indexer's keys by a Hadamard matrix, of which the smallest has 64 rows.
    is_indexer_unfit = c.index_head_dim % 64 or c.index_head_dim < width
    return {
        **streams.limits(c),
        "hash_moe layers after others": list(c.hashed) != sorted(c.hashed, reverse=True),
        "an index_head_dim that is no multiple of 64, or below the rotary width": is_indexer_unfit,
        # With either, it divides by zero as it makes its caches.
        "an index_head_dim equal to head_dim": c.index_head_dim == c.head_dim,
        "layers of which none has an indexer": INDEXED not in c.ratios,
        "rotary scaling in layers that do not compress": plain.scaling != "none",
        "two rotary widths": plain.width(c.head_dim) != width,
        "an attention_factor other than 1": c.rope.attention_factor != 1,
    }


FAMILY = llama.BASE.but(
    "DeepSeek-V4",
    defaults={
        **streams.DEFAULTS,
        **indexer.DEFAULTS,
        "vocab_size": 129280,
        "num_hidden_layers": 43,
        "num_attention_heads": 64,
        "head_dim": 512,
        "max_position_embeddings": 1048576,
        "compress_rope_theta": 160000.0,
        "sliding_window": 128,
        "q_lora_rank": 1024,
        "o_groups": 8,
        "o_lora_rank": 1024,
        "index_topk": 512,
        "n_routed_experts": 256,
        "num_experts_per_tok": 6,
        "moe_intermediate_size": 2048,
        "routed_scaling_factor": 1.5,
        "swiglu_limit": 10.0,
    },
    config={
        **streams.CONFIG,
        "n_kv_head": 1,
        "d_ff": size("moe_intermediate_size"),
        "window": size("sliding_window", most=MOST_POSITIONS),
        "ratios": ratios,
        "rope": partial(rope, "compress", "compress_rope_theta"),
        "plain_rope": window_layers_rope,
        "groups": groups,
        "experts": experts,
        "hashed": hashed,
        "clamp": number("swiglu_limit"),
    },
    fixed={
        "num_key_value_heads": 1,
        "n_shared_experts": 1,
        "scoring_func": "sqrtsoftplus",
        "topk_method": "noaux_tc",
        "attention_bias": False,
        "mlp_bias": False,
        "compress_rates": {kind: ratio for kind, ratio in RATIOS.items() if ratio},
        "compress_rate_csa": INDEXED,
        "compress_rate_hca": HEAVY,
    },
    # Its makers' code and transformers always normalise. DSpark is a drafter, saved as MTP layers.
    harmless=("norm_topk_prob", "expert_dtype", "dspark_.*"),
    tensors=tensors,
    layer=layer,
    renames=RENAMES,
    tasks=("generate",),
    gguf=Graph("deepseek4", fields, newer=True, head="always", limits=limits),
)
