"""T5 and Flan-T5: an encoder and a decoder, with a learned bias for each distance."""

from dataclasses import dataclass
from functools import partial

from weightmill.models.gguf.draft import Draft
from weightmill.models.reading.family import Family
from weightmill.models.reading.fields import MOST_LAYERS, MOST_POSITIONS, Fields, shown
from weightmill.models.reading.tying import is_tied
from weightmill.tensors.recipes.arithmetic import scale

DEFAULTS = {
    "vocab_size": 32128,
    "d_model": 512,
    "d_kv": 64,
    "d_ff": 2048,
    "num_layers": 6,
    "num_heads": 8,
    "n_positions": 512,
    "relative_attention_num_buckets": 32,
    "relative_attention_max_distance": 128,
    "layer_norm_epsilon": 1e-6,
    "feed_forward_proj": "relu",
    "tie_word_embeddings": True,
    "pad_token_id": 0,
}
MAX_DISTANCE = 128  # built into llama.cpp
# Whether it is gated, and the activation. llama.cpp has ReLU without a gate, and GELU with one.
FEED_FORWARDS = ((False, "relu"), (True, "gelu_new"), (True, "gelu_pytorch_tanh"), (True, "gelu"))


@dataclass(frozen=True)
class Config:
    vocab_size: int
    encoder_layers: int
    decoder_layers: int
    d_model: int
    n_head: int
    head_dim: int
    d_ff: int
    max_seq_len: int
    buckets: int
    max_distance: int
    norm_eps: float
    gated: bool
    activation: str
    scaled: bool  # the decoder's output is divided by the root of its width
    start_id: int


def read_config(fields: Fields) -> Config:
    layers = fields.size("num_layers", most=MOST_LAYERS)
    gate, _, activation = str(fields.get("feed_forward_proj")).rpartition("-")
    rows = fields.size("vocab_size")
    start = fields.spelled("decoder_start_token_id", "pad_token_id")
    return Config(
        vocab_size=rows,
        encoder_layers=layers,
        decoder_layers=fields.size("num_decoder_layers", layers, most=MOST_LAYERS),
        d_model=fields.size("d_model"),
        n_head=fields.size("num_heads"),
        head_dim=fields.size("d_kv"),
        d_ff=fields.size("d_ff"),
        max_seq_len=fields.size("n_positions", most=MOST_POSITIONS),
        buckets=fields.size("relative_attention_num_buckets", least=4),
        max_distance=fields.size("relative_attention_max_distance"),
        norm_eps=fields.number("layer_norm_epsilon", zero=True),
        gated=fields.flag("is_gated_act", gate == "gated"),
        activation=str(fields.get("dense_act_fn", activation)),
        # transformers 5 saves every T5 as tied, and the scaling under a key of its own.
        scaled=fields.flag("scale_decoder_outputs", fields.flag("tie_word_embeddings")),
        start_id=fields.size(start, least=0, most=rows - 1),
    )


def place(config: Config, file: Draft) -> None:
    if (config.gated, config.activation) not in FEED_FORWARDS:
        gate = "with" if config.gated else "without"
        file.refuse(f"the activation {shown(config.activation)} {gate} a gate")
    if config.max_distance != MAX_DISTANCE:
        file.refuse(f"a relative_attention_max_distance other than {MAX_DISTANCE}")
    if config.decoder_layers > config.encoder_layers:
        file.refuse("more layers in the decoder than in the encoder")
    writer, saved, d = file.writer, file.saved, config.d_model
    writer.add_block_count(config.encoder_layers)
    writer.add_decoder_block_count(config.decoder_layers)
    file.add_context(config.max_seq_len)
    writer.add_embedding_length(d)
    writer.add_feed_forward_length(config.d_ff)
    writer.add_head_count(config.n_head)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_layer_norm_rms_eps(config.norm_eps)
    writer.add_relative_attn_buckets_count(config.buckets)
    writer.add_decoder_start_token_id(config.start_id)

    for side in ("encoder", "decoder"):
        if not is_tied(saved, "shared.weight", f"{side}.embed_tokens.weight"):
            file.refuse(f"an embedding of the {side}'s own")
    tied = config.scaled or not saved.has("lm_head.weight")
    file.ends("shared", "lm_head", config.vocab_size, d, tied=tied)
    _place_stack(config, file.within("enc.", "encoder."), config.encoder_layers, crossing=False)
    file.copy("enc.output_norm", "encoder.final_layer_norm", d)
    _place_stack(config, file.within("dec.", "decoder."), config.decoder_layers, crossing=True)
    # llama.cpp lacks this scaling, and without it would sample as if nearly at temperature 0.
    scaling = partial(scale, factor=d**-0.5 if config.scaled else 1)
    file.copy("dec.output_norm", "decoder.final_layer_norm", d, step=scaling)


def _place_stack(config: Config, stack: Draft, layers: int, *, crossing: bool) -> None:
    d, d_ff, inner = config.d_model, config.d_ff, config.n_head * config.head_dim
    attentions = [("attn", "SelfAttention"), ("cross_attn", "EncDecAttention")][: 1 + crossing]
    biases = "block.0.layer.0.SelfAttention.relative_attention_bias"
    stack.copy("blk.0.attn_rel_b", biases, config.buckets, config.n_head, f32=True)
    for number in range(layers):
        layer = stack.within(f"blk.{number}.", f"block.{number}.layer.")
        for place, (name, module) in enumerate(attentions):
            layer.copy(f"{name}_norm", f"{place}.layer_norm", d)
            for role in "qkv":
                layer.copy(f"{name}_{role}", f"{place}.{module}.{role}", inner, d)
            layer.copy(f"{name}_o", f"{place}.{module}.o", d, inner)
        block = layer.within("ffn_", f"{len(attentions)}.")
        block.copy("norm", "layer_norm", d)
        if config.gated:
            block.copy("gate", "DenseReluDense.wi_0", d_ff, d)
        block.copy("up", "DenseReluDense.wi_1" if config.gated else "DenseReluDense.wi", d_ff, d)
        block.copy("down", "DenseReluDense.wo", d, d_ff)


FAMILY = Family(
    "T5",
    read_config,
    DEFAULTS,
    prefix="",
    # The first checkpoints hold a bias for cross-attention, which no implementation uses.
    ignored=("EncDecAttention.relative_attention_bias.weight",),
    architecture="t5",
    place=place,
    harmless=("is_encoder_decoder",),
)
