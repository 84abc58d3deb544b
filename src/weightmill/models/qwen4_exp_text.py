"""Qwen4-Exp's text model: Qwen3.5-MoE with residual streams, an indexer and n-gram embeddings."""

from dataclasses import replace
from functools import partial

from weightmill.models import qwen2_moe, qwen3_5_moe_text, qwen3_5_text
from weightmill.models.parts import ngrams
from weightmill.models.parts.attention import head_norms, output, projections
from weightmill.models.parts.experts import read_experts
from weightmill.models.parts.recurrent import both_kinds, indexed_layers
from weightmill.models.parts.stack import embedding, head, layers
from weightmill.models.reading.config import Config, size
from weightmill.models.reading.family import Graph, Limits, Rows, Values
from weightmill.models.reading.rows import Weight, within
from weightmill.models.reading.weights import Weights
from weightmill.tensors.recipes.tensor import Tensor
from weightmill.tensors.recipes.views import concatenate, reshape, slice_rows, transpose


def mixer(c: Config, module: str, name: str, *, injects: bool = True) -> Rows:
    """It norms the streams and weighs them into a block's input, and weighs its output for each."""
    down = (c.hc_lowrank, c.d_streams)
    yield Weight(f"{module}.hc_norm", (c.d_streams,), f"{name}_norm", plus_one=True)
    yield Weight(f"{module}.input_mix_weight_down", down, f"{name}_down")
    yield Weight(f"{module}.input_mix_weight_up", down[::-1], f"{name}_up")
    if injects:
        yield Weight(f"{module}.block_inject_weight", (c.streams, c.d_streams), f"{name}_inject")


def indexer(c: Config) -> Rows:
    queries = c.index_heads * c.d_index
    both = partial(Weight, "index_qk_proj", (queries + c.d_index, c.d_model))
    yield both("indexer.q_proj", step=lambda t: slice_rows(t, 0, queries))
    yield both("indexer.k_proj", step=lambda t: slice_rows(t, queries, t.rows))
    for letter in "qk":
        yield Weight(f"{letter}_layernorm", (c.d_index,), f"indexer.{letter}_norm", plus_one=True)


def layer(c: Config, number: int) -> Rows:
    if c.ngrams and number in c.ngrams.layers:
        yield from within("", "ple.", ngrams.injection(c, c.ngrams))
    yield from mixer(c, "attn_hyper_connection", "hc_attn")
    if number >= c.n_layer or c.attends[number]:
        yield from (*projections(c, gated=True), output(c), *head_norms(c))
        yield from within("", "self_attn.indexer.", indexer(c))
    else:
        yield from within("", "linear_attn.", qwen3_5_text.linear(c))
    yield from mixer(c, "mlp_hyper_connection", "hc_ffn")
    yield from qwen2_moe.mlp(c, number, partial(reshape, shape=(c.d_model,)))


def mtp_layers(c: Config) -> int:
    """llama.cpp drafts with one MTP layer, which attends as the others do and follows the last."""
    stated = c.fields.section("mtp")
    stated.known("hybrid", "num_hidden_layers", "layer_types")
    is_alike = stated.number("rope_theta", c.rope.theta) == c.rope.theta
    is_last = not stated.given("mtp_use_hidden_state_from_layer")
    attends = [c.saved.has(f"mtp.layers.{n}.self_attn.q_proj.weight") for n in (0, 1)]
    return int(is_alike and is_last and attends == [True, False])


def side_by_side(saved: Weights, row: Weight) -> list[Tensor]:
    """The sum of two products as one."""
    halves = [saved.take(f"{module}.weight", *[row.shape[0]] * 2) for module in row.modules]
    return [transpose(concatenate([transpose(half) for half in halves]))]


def mtp(c: Config) -> Rows:
    d = c.d_model
    yield from within("", "layers.0.", layer(c, c.n_layer))
    yield Weight(("fc_embedding", "fc_hidden"), (d, 2 * d), "nextn.eh_proj", read=side_by_side)
    yield Weight("pre_fc_norm_embedding", (d,), "nextn.enorm", plus_one=True)
    yield Weight("pre_fc_norm_hidden", (c.d_streams,), "nextn.hnorm", plus_one=True)
    yield from mixer(c, "hyper_connection_mixer", "nextn.hc_head", injects=False)


def tensors(c: Config) -> Rows:
    yield from (embedding(c), head(c))
    if c.ngrams:
        yield from ngrams.table(c.ngrams)
    yield from layers(c)
    yield from within(f"blk.{c.n_layer}.", "mtp.", mtp(c) if c.mtp_layers else ())
    yield from mixer(c, "hyper_connection_mixer", "output_hc", injects=False)


def fields(c: Config) -> Values:
    attends = (*c.attends, *[True] * c.mtp_layers)
    return {
        **qwen3_5_text.fields(c),
        "feed_forward_length": None,
        "attention.recurrent_layers": None if c.interval else [not each for each in attends],
        "hyper_connection.count": c.streams,
        "hyper_connection.low_rank": c.hc_lowrank,
        "attention.indexer.head_count": c.index_heads,
        "attention.indexer.key_length": c.d_index,
        "attention.indexer.top_k": c.index_budget,
        "attention.compress_ratios": [c.index_pool * each for each in attends],
        **(ngrams.fields(c, c.ngrams) if c.ngrams else {}),
    }


def limits(c: Config) -> Limits:
    is_sized = c.index_heads and c.index_budget and c.d_index >= c.rope.width(c.head_dim)
    return {
        "an output_gate_type other than sigmoid": c.output_gate != "sigmoid",
        "an indexer without heads, a budget or room for the rotary values": not is_sized,
        "an indexer_compress_ratio below 2, or that does not divide indexer_budget": (
            c.index_pool < 2 or c.index_budget % c.index_pool
        ),
        **both_kinds(c),
        **(ngrams.limits(c, c.ngrams) if c.ngrams else {}),
    }


FAMILY = qwen3_5_moe_text.FAMILY.but(
    "Qwen4-Exp",
    defaults={
        "num_experts": 512,
        "num_experts_per_tok": 10,
        "norm_topk_prob": True,
        "partial_rotary_factor": 1.0,
        "hc_count": 4,
        "hc_lowrank": 320,
        "ngram_size": 3,
        "heads_per_ngram": 8,
        "ngram_vocab_size_base": 20_000_000,
        "make_ngram_vocab_size_divisible_by": 128,
        "ple_conv_kernel_size": 4,
    },
    config={
        "attends": lambda c: indexed_layers(c, c.full_attention_interval),
        "experts": lambda c: replace(
            read_experts(c, c.d_ff, d_shared=c.shared_expert_intermediate_size),
            renormalise=c.norm_topk_prob,
        ),
        "output_gate": lambda c: c.fields.get("output_gate_type", c.activation),
        "streams": size("hc_count", least=2),
        "d_streams": lambda c: c.streams * c.d_model,
        "index_heads": lambda c: c.fields.size("indexer_n_heads", 0, least=0),
        "d_index": lambda c: c.fields.size("indexer_head_dim", 0, least=0),
        "index_budget": lambda c: c.fields.size("indexer_budget", 0, least=0),
        "index_pool": lambda c: c.fields.size("indexer_compress_ratio", 0, least=0),
        "ngrams": ngrams.read_ngrams,
        "mtp_layers": mtp_layers,
    },
    fixed={"indexer_kv_heads": 1},
    # The hash's constants and the table's shards are taken as they were saved.
    harmless=("seed", "split_ngram_parts", "number_of_conv_states"),
    tensors=tensors,
    layer=layer,
    tasks=("generate",),
    gguf=Graph("qwen4exp", fields, newer=True, limits=limits),
)
