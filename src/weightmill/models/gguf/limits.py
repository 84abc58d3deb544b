"""What a model does and llama.cpp's graph for it cannot be told to do."""

from collections.abc import Iterator

from weightmill.models.gguf.fields import mixes_windows, needs_factors, period, told_rope
from weightmill.models.reading.config import Config

MOST_BLOCKS = 512
MOST_EXPERTS, MOST_EXPERTS_IF_NEWER = 512, 1024
# A sliding window at least this long becomes the context. A shorter one would leave too little.
SHORTEST_WINDOW = 1024


def differences(c: Config) -> Iterator[str]:
    """Each completes "its graph cannot have"."""
    graph, window, rope = c.graph, ignored_window(c), told_rope(c)
    if c.activation not in graph.activations:
        yield f"the activation {c.activation} (it always uses {graph.activations[0]})"
    if c.n_layer + c.mtp_layers > MOST_BLOCKS:
        yield f"over {MOST_BLOCKS} layers"
    if not graph.any_head_size and c.n_head * c.head_dim != c.d_model:
        yield f"head_dim {c.head_dim} (it takes the width divided by the number of heads)"
    if c.biases and not graph.biases:
        yield "biases in its linear layers, as with attention_bias (it has no place for them)"
    if graph.head == "never" and not c.tied:
        yield "a head that differs from the embedding"
    if graph.windows == "periodic" and period(c.sliding_windows) is None:
        yield "these layer_types (it has the window in all layers but every n-th)"
    elif window and window < min(c.longest, SHORTEST_WINDOW):
        yield f"a sliding window of {window} tokens (context_length={window} stays inside it)"
    if rope and not graph.rope_factors and (kind := needs_factors(rope)):
        yield kind
    if c.experts:
        yield from _routing_differences(c)
    yield from (words for words, differs in graph.limits(c).items() if differs)


def _routing_differences(c: Config) -> Iterator[str]:
    experts, graph = c.experts, c.graph
    if experts.count > (most := MOST_EXPERTS_IF_NEWER if graph.newer else MOST_EXPERTS):
        yield f"over {most} experts"
    if not (all(experts.mask) or graph.dense_layers):
        yield "dense layers among MoE layers (mlp_only_layers or decoder_sparse_step)"
    elif list(experts.mask) != sorted(experts.mask):
        yield "dense layers after MoE layers"
    if graph.renormalises not in (None, experts.renormalise) and experts.top_k < experts.count:
        habit = "always" if graph.renormalises else "never"
        yield (
            f"norm_topk_prob={str(experts.renormalise).lower()} (it {habit} scales the weights of "
            "the chosen experts to sum to 1)"
        )


def ignored_window(c: Config) -> int:
    """The model's sliding window, if the graph attends beyond it, or else 0."""
    if c.graph.windows == "any" or (c.graph.windows == "periodic" and mixes_windows(c)):
        return 0
    return int(min(filter(None, c.sliding_windows), default=0))
