"""ModernBERT: an encoder with rotary positions, and a window in all layers but every n-th."""

from dataclasses import dataclass

from weightmill.models.decoder.model import Rope
from weightmill.models.decoder.rope import read_rope
from weightmill.models.gguf.draft import Draft
from weightmill.models.heads.pooling import add_pooling
from weightmill.models.heads.ranking import add_classifier
from weightmill.models.llama import sliding_layers
from weightmill.models.reading.family import ACTIVATIONS, Family
from weightmill.models.reading.fields import MOST_LAYERS, MOST_POSITIONS, Fields

DEFAULTS = {
    "vocab_size": 50368,
    "hidden_size": 768,
    "intermediate_size": 1152,
    "num_hidden_layers": 22,
    "num_attention_heads": 12,
    "hidden_activation": "gelu",
    "max_position_embeddings": 8192,
    "norm_eps": 1e-5,
    "local_attention": 128,
    "global_attn_every_n_layers": 3,
    "global_rope_theta": 160000.0,
    "local_rope_theta": 10000.0,
    "classifier_pooling": "cls",
    "classifier_activation": "gelu",
}
GELU = ("gelu", "gelu_tanh")  # llama.cpp has only the second, which is within 0.0005 of the first


@dataclass(frozen=True)
class Config:
    vocab_size: int
    d_model: int
    n_head: int
    d_ff: int
    max_seq_len: int
    norm_eps: float
    window: int  # half of it on either side of a token
    sliding: tuple[bool, ...]  # by layer
    rope: Rope
    window_rope: Rope
    unusual: tuple[str, ...]  # what llama.cpp's graph cannot have
    unusual_head: tuple[str, ...]


def read_config(fields: Fields) -> Config:
    layers = range(fields.size("num_hidden_layers", most=MOST_LAYERS))
    every = fields.size("global_attn_every_n_layers")
    context = fields.size("max_position_embeddings", most=MOST_POSITIONS)
    local_theta = fields.spelled("local_rope_theta", "global_rope_theta")  # null means the same

    def unusual(activation: str, *biases: str) -> list[str]:
        name = fields.choice(activation, ACTIVATIONS)
        return [*filter(fields.flag, biases), *[f"the {activation} {name}"] * (name not in GELU)]

    head = unusual("classifier_activation", "classifier_bias")
    if fields.choice("classifier_pooling", {"cls": True, "mean": False}):
        head.append("the classifier_pooling cls (it always takes the mean)")
    config = Config(
        vocab_size=fields.size("vocab_size"),
        d_model=fields.size("hidden_size"),
        n_head=fields.size("num_attention_heads"),
        d_ff=fields.size("intermediate_size"),
        max_seq_len=context,
        norm_eps=fields.number("norm_eps", zero=True),
        window=fields.size("local_attention", most=MOST_POSITIONS),
        sliding=tuple(sliding_layers(fields, [layer % every != 0 for layer in layers])),
        rope=read_rope(fields, context, layer_type="full_attention", theta="global_rope_theta"),
        window_rope=read_rope(fields, context, layer_type="sliding_attention", theta=local_theta),
        unusual=tuple(unusual("hidden_activation", "norm_bias", "attention_bias", "mlp_bias")),
        unusual_head=tuple(head),
    )
    is_even = config.d_model % (2 * config.n_head) == 0
    fields.require(is_even, "hidden_size must divide into heads of an even size")
    return config


def place(config: Config, file: Draft) -> None:
    layers = len(config.sliding)
    every = [*config.sliding[1:], False].index(False) + 1
    unusual = [*config.unusual, *config.unusual_head * (file.task == "rerank")]
    if config.sliding != tuple(layer % every != 0 for layer in range(layers)):
        unusual.append("these layer_types (it has full attention in the first and every n-th)")
    if {config.rope.scaling, config.window_rope.scaling} != {"none"}:
        unusual.append("rotary scaling")
    if unusual:
        file.refuse(*unusual)

    writer, d, d_ff = file.writer, config.d_model, config.d_ff
    writer.add_block_count(layers)
    file.add_context(config.max_seq_len)
    writer.add_embedding_length(d)
    writer.add_feed_forward_length(d_ff)
    writer.add_head_count(config.n_head)
    writer.add_layer_norm_eps(config.norm_eps)
    writer.add_causal_attention(False)
    writer.add_rope_freq_base(config.rope.theta)
    writer.add_rope_freq_base_swa(config.window_rope.theta)
    writer.add_sliding_window(config.window)
    writer.add_sliding_window_pattern(every)

    file.copy("token_embd", "embeddings.tok_embeddings", config.vocab_size, d)
    file.copy("token_embd_norm", "embeddings.norm", d)
    for number in range(layers):
        layer = file.within(f"blk.{number}.", f"layers.{number}.")
        if number:  # The embedding's norm serves the first.
            layer.copy("attn_norm", "attn_norm", d)
        layer.copy("attn_qkv", "attn.Wqkv", 3 * d, d)
        layer.copy("attn_output", "attn.Wo", d, d)
        layer.copy("ffn_norm", "mlp_norm", d)
        layer.copy("ffn_up", "mlp.Wi", 2 * d_ff, d)
        layer.copy("ffn_down", "mlp.Wo", d, d_ff)
    file.copy("output_norm", "final_norm", d)

    if file.task == "embed":
        file.saved.ignore("head.", "decoder.", "classifier.")
        add_pooling(file, "mean")
    else:
        file.copy("cls", "head.dense", d, d)
        file.copy("cls.norm", "head.norm", d)
        add_classifier(file, "classifier", d)


FAMILY = Family(
    "ModernBERT",
    read_config,
    DEFAULTS,
    architecture="modern-bert",
    place=place,
    harmless=(
        *("tie_word_embeddings", "decoder_bias", "sparse_prediction", "sparse_pred_ignore_index"),
        *("deterministic_flash_attn", "reference_compile", "repad_logits_with_grad"),
        *("initializer_cutoff_factor", "sentence_transformers"),
        # The published configs have these two, which transformers never reads.
        *("layer_norm_eps", "position_embedding_type"),
    ),
    tasks=("embed", "rerank"),
)
