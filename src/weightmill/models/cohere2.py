"""Command R7B and A: parallel blocks after one norm. Only the layers with a window rotate."""

from weightmill.models import llama
from weightmill.models.gguf.fields import header, period, rotary
from weightmill.models.parts.attention import attention, attention_biases, slides, window
from weightmill.models.parts.stack import embedding, feed_forward, head, layers
from weightmill.models.reading.config import Config, number
from weightmill.models.reading.family import Graph, Limits, Port, Rows, Values
from weightmill.models.reading.rows import Weight


def layer(c: Config, number: int) -> Rows:
    yield Weight("input_layernorm", (c.d_model,))  # a layer norm without a bias
    yield from (*attention(c), *feed_forward(c))


def tensors(c: Config) -> Rows:
    yield from (embedding(c), *layers(c), Weight("norm", (c.d_model,), "output_norm"), head(c))


def fields(c: Config) -> Values:
    windows = {"attention.sliding_window": c.window, "attention.sliding_window_pattern": c.period}
    return header(c) | rotary(c) | windows | {"logit_scale": c.logit_scale}


def limits(c: Config) -> Limits:
    is_regular = c.window and c.period and len(set(c.slides)) == 2
    return {"these layer_types (it has a window in all layers but every n-th)": not is_regular}


def mlx_config(c: Config) -> Values:
    return {"head_dim": c.head_dim, "sliding_window_pattern": c.period}


FAMILY = llama.BASE.but(
    "Cohere 2",
    defaults={
        "vocab_size": 256000,
        "hidden_size": 8192,
        "intermediate_size": 22528,
        "num_hidden_layers": 40,
        "num_attention_heads": 64,
        "max_position_embeddings": 8192,
        "layer_norm_eps": 1e-5,
        "logit_scale": 0.0625,
        "sliding_window": 4096,
        "sliding_window_pattern": 4,
        "tie_word_embeddings": True,
    },
    config={
        "head_dim": llama.PLAIN_HEADS["head_dim"],
        "norm": "layer",
        "norm_eps": number("layer_norm_eps", zero=True),
        "biases": attention_biases,
        "window": window,
        "slides": lambda c: slides(c, lambda layer: (layer + 1) % c.sliding_window_pattern),
        "period": lambda c: period(c.slides),
    },
    fixed={"use_qk_norm": False, "rotary_pct": 1.0, "position_embedding_type": "rope_gptj"},
    harmless=(
        "head_dim|layer_switch|order_of_interleaved_layers",
        "use_(embedding_sharing|gated_activation|parallel_block|parallel_embedding)",
    ),
    tensors=tensors,
    layer=layer,
    gguf=Graph("cohere2", fields, head="never", limits=limits),
    mlx=Port(head="never", scalings=(), limits=limits, config=mlx_config, unread=("rms_norm_eps",)),
)
