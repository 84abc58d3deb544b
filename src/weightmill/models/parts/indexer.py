"""Sparse attention: an indexer scores the earlier tokens, and a query attends to the best few."""

from collections.abc import Sequence

from weightmill.models.reading.config import Config
from weightmill.models.reading.family import Limits, Rows, Values
from weightmill.models.reading.rows import Weight, unused, within

DEFAULTS = {"index_n_heads": 64, "index_head_dim": 128, "index_topk": 2048}
KINDS = ("shared", "full")  # A shared layer attends to the tokens that the last indexer chose.
SMALLEST_HEAD = 64


def schedule(c: Config) -> tuple[bool, ...]:
    """The entry for whether each layer has an indexer, from the first spelling that is given."""
    fields = c.fields
    every = max(fields.size("index_topk_freq", 1, least=0), 1)
    offset = fields.size("index_skip_topk_offset", 2, least=0)
    kinds: Sequence[str] = [KINDS[max(n - offset + 1, 0) % every == 0] for n in range(c.n_layer)]
    pattern = fields.get("index_topk_pattern")
    if fields.given("indexer_types"):
        kinds = fields.choices("indexer_types", KINDS, kinds)
    elif not isinstance(pattern, str):
        kinds = fields.choices("index_topk_pattern", KINDS, kinds)
    elif len(pattern) == c.n_layer and set(pattern) <= set("FS"):
        kinds = [KINDS[letter == "F"] for letter in pattern]
    else:
        fields.refuse("index_topk_pattern", f"F or S for each of {c.n_layer} layers")
    first = c.attends.index(True) if any(c.attends) else 0
    fields.require(kinds[first] == "full", "the first layer has no earlier indexer to share")
    return tuple(kind == "full" for kind in kinds)


def indexer(c: Config, *, when: object = True) -> Rows:
    """Its queries come from latent attention's compressed ones. Its heads share one key."""
    heads, size = c.index_n_heads, c.index_head_dim
    rows = [
        Weight("wq_b", (heads * size, c.q_rank), "attn_q_b"),
        Weight("wk", (size, c.d_model), "attn_k"),
        Weight("k_norm", (size,), "k_norm", bias=True),
        Weight("weights_proj", (heads, c.d_model), "proj"),
    ]
    if not when:  # A model that was told to share after its training still has them.
        return [unused("self_attn.indexer.")]
    return within("indexer.", "self_attn.indexer.", rows)


def fields(c: Config) -> Values:
    return {
        "attention.indexer.head_count": c.index_n_heads,
        "attention.indexer.key_length": c.index_head_dim,
        "attention.indexer.top_k": c.index_topk,
    }


def limits(c: Config) -> Limits:
    """llama.cpp turns each head by a Hadamard matrix, which it has in these sizes only."""
    size = c.index_head_dim
    words = f"an index_head_dim of {size} (it must be a power of two, from {SMALLEST_HEAD})"
    return {words: size < SMALLEST_HEAD or size.bit_count() > 1}
