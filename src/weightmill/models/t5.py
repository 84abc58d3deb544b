"""T5 and Flan-T5: an encoder and a decoder, with a learned bias for each distance."""

from functools import partial

from weightmill.models.gguf.fields import header
from weightmill.models.parts.stack import embedding, head, norm
from weightmill.models.reading.config import Config, number, size, vocabulary_rows
from weightmill.models.reading.family import Family, Graph, Limits, Rows, Values
from weightmill.models.reading.fields import MOST_LAYERS, MOST_POSITIONS, shown
from weightmill.models.reading.rows import Weight, within
from weightmill.tensors.recipes.arithmetic import scale

ATTENTIONS = (("attn", "SelfAttention"), ("cross_attn", "EncDecAttention"))
# Whether it is gated, and the activation. llama.cpp has ReLU without a gate, and GELU with one.
FEED_FORWARDS = ((False, "relu"), (True, "gelu_new"), (True, "gelu_pytorch_tanh"), (True, "gelu"))


def feed_forward(c: Config) -> tuple[bool, str]:
    gate, _, name = str(c.feed_forward_proj).rpartition("-")
    return c.fields.flag("is_gated_act", gate == "gated"), str(c.fields.get("dense_act_fn", name))


def scaled(c: Config) -> bool:
    """Whether the decoder's output is divided by the root of its width.

    transformers 5 saves every T5 as tied, and the scaling under a key of its own.
    """
    return c.fields.flag("scale_decoder_outputs", c.tie_word_embeddings)


def block(c: Config, attentions: int) -> Rows:
    d, inner, is_gated = c.d_model, c.n_head * c.head_dim, c.feed_forward[0]
    for place, (name, module) in enumerate(ATTENTIONS[:attentions]):
        yield norm(c, f"{place}.layer_norm", f"{name}_norm")
        yield from (Weight(f"{place}.{module}.{r}", (inner, d), f"{name}_{r}") for r in "qkv")
        yield Weight(f"{place}.{module}.o", (d, inner), f"{name}_o")
    dense = f"{attentions}.DenseReluDense"
    yield norm(c, f"{attentions}.layer_norm", "ffn_norm")
    yield Weight(f"{dense}.wi_0", (c.d_ff, d), "ffn_gate", when=is_gated)
    yield Weight(f"{dense}.wi_1" if is_gated else f"{dense}.wi", (c.d_ff, d), "ffn_up")
    yield Weight(f"{dense}.wo", (d, c.d_ff), "ffn_down")


def stack(c: Config, layers: int, attentions: int, factor: float = 1) -> Rows:
    biases = "block.0.layer.0.SelfAttention.relative_attention_bias"
    yield Weight(biases, (c.buckets, c.n_head), "blk.0.attn_rel_b", f32=True)
    for layer in range(layers):
        yield from within(f"blk.{layer}.", f"block.{layer}.layer.", block(c, attentions))
    scaling = partial(scale, factor=factor)
    yield Weight("final_layer_norm", (c.d_model,), "output_norm", step=scaling)


def tensors(c: Config) -> Rows:
    yield from (embedding(c), head(c))
    yield from within("enc.", "encoder.", stack(c, c.n_layer, 1))
    # llama.cpp lacks this scaling, and without it would sample as if nearly at temperature 0.
    factor = c.d_model**-0.5 if c.scaled else 1
    yield from within("dec.", "decoder.", stack(c, c.decoder_layers, 2, factor))


def fields(c: Config) -> Values:
    return {
        "block_count": c.n_layer,
        "decoder_block_count": c.decoder_layers,
        **header(c),
        "vocab_size": None,
        "attention.head_count_kv": None,
        "attention.relative_buckets_count": c.buckets,
        "decoder_start_token_id": c.start_id,
    }


def limits(c: Config) -> Limits:
    is_gated, name = c.feed_forward
    return {
        f"the activation {shown(name)} with{'' if is_gated else 'out'} a gate": (
            c.feed_forward not in FEED_FORWARDS
        ),
        "more layers in the decoder than in the encoder": c.decoder_layers > c.n_layer,
    }


def start_id(c: Config) -> int:
    return size("decoder_start_token_id", "pad_token_id", least=0, most=c.vocab_size - 1)(c)


FAMILY = Family(
    "T5",
    defaults={
        "vocab_size": 32128,
        "d_model": 512,
        "d_kv": 64,
        "d_ff": 2048,
        "num_layers": 6,
        "num_heads": 8,
        "n_positions": 512,
        "relative_attention_num_buckets": 32,
        "layer_norm_epsilon": 1e-6,
        "feed_forward_proj": "relu",
        "tie_word_embeddings": True,
        "pad_token_id": 0,
    },
    config={
        "vocab_size": vocabulary_rows,
        "n_layer": size("num_layers", most=MOST_LAYERS),
        "decoder_layers": lambda c: c.fields.size(
            "num_decoder_layers", c.n_layer, most=MOST_LAYERS
        ),
        "d_model": size("d_model"),
        "n_head": size("num_heads"),
        "n_kv_head": size("num_heads"),
        "head_dim": size("d_kv"),
        "d_ff": size("d_ff"),
        "max_seq_len": size("n_positions", most=MOST_POSITIONS),
        "buckets": size("relative_attention_num_buckets", least=4),
        "norm_eps": number("layer_norm_epsilon", zero=True),
        "feed_forward": feed_forward,
        "scaled": scaled,
        "tied": lambda c: c.scaled or not c.saved.has("lm_head.weight"),
        "start_id": start_id,
    },
    fixed={"relative_attention_max_distance": 128, "is_causal": True},  # built into llama.cpp
    harmless=("is_encoder_decoder",),
    tensors=tensors,
    prefix="",
    embedding="shared",
    copies=("encoder.embed_tokens", "decoder.embed_tokens"),
    # The first checkpoints hold a bias for cross-attention, which no implementation uses.
    ignored=("EncDecAttention.relative_attention_bias.weight",),
    tasks=("generate",),
    gguf=Graph("t5", fields, limits=limits),
)
