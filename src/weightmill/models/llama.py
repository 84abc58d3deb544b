"""Llama, whose table the other decoders' start from."""

from weightmill.models.decoder.anatomy import FEED_FORWARD
from weightmill.models.parts import stack
from weightmill.models.parts.attention import attention, attention_biases, rope
from weightmill.models.parts.stack import feed_forward, norm
from weightmill.models.reading.config import Config, activation, flag, number, size, vocabulary_rows
from weightmill.models.reading.family import Family, Graph, Port, Rows
from weightmill.models.reading.fields import MOST_LAYERS, MOST_POSITIONS

SIZES = {
    "vocab_size": vocabulary_rows,
    "n_layer": size("num_hidden_layers", most=MOST_LAYERS),
    "d_model": size("hidden_size"),
    "n_head": size("num_attention_heads"),
    "d_ff": size("intermediate_size"),
    "max_seq_len": size("max_position_embeddings", most=MOST_POSITIONS),
    "activation": activation("hidden_act"),
}
# Every head has its own keys, and the heads share the width.
PLAIN_HEADS = {"n_kv_head": lambda c: c.n_head, "head_dim": lambda c: c.d_model // c.n_head}


def head_dim(c: Config) -> int:
    return c.fields.size("head_dim") if c.fields.given("head_dim") else int(c.d_model // c.n_head)


def biases(c: Config) -> tuple[str, ...]:
    return attention_biases(c) + (FEED_FORWARD if c.fields.flag("mlp_bias") else ())


def layer(c: Config, number: int) -> Rows:
    yield norm(c, "input_layernorm")
    yield from attention(c)
    yield norm(c, "post_attention_layernorm")
    yield from feed_forward(c)


GRAPH = Graph("llama", adjacent_pairs=True, biases=True, rope_factors=True)
PORT = Port(has_windows=True, assumes={"rope_theta": 1e4})
# Without biases, which a relative has only if it says so.
BASE = Family(
    "Llama",
    defaults={
        "vocab_size": 32000,
        "hidden_size": 4096,
        "intermediate_size": 11008,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "hidden_act": "silu",
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-6,
        "rope_theta": 10000.0,
    },
    config={
        **SIZES,
        "n_kv_head": lambda c: c.fields.size("num_key_value_heads", c.n_head),
        "head_dim": head_dim,
        "norm_eps": number("rms_norm_eps", zero=True),
        "gated": True,
        "tied": flag("tie_word_embeddings"),
        "rope": rope(),
        "causal": lambda c: c.fields.flag("is_causal", True),
    },
    tensors=stack.decoder,
    layer=layer,
)
FAMILY = BASE.but("Llama", config={"biases": biases}, gguf=GRAPH, mlx=PORT, view=True)
