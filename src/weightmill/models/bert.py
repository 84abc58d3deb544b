"""BERT: an encoder with learned positions and a norm after each block, to embed or to rerank."""

from dataclasses import dataclass

from weightmill.errors import warn
from weightmill.models.gguf.draft import Draft
from weightmill.models.heads.pooling import add_pooling
from weightmill.models.heads.ranking import add_classifier
from weightmill.models.reading.family import ACTIVATIONS, Family
from weightmill.models.reading.fields import MOST_LAYERS, Fields, shown
from weightmill.tensors.recipes.views import slice_rows

DEFAULTS = {
    "vocab_size": 30522,
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "hidden_act": "gelu",
    "max_position_embeddings": 512,
    "type_vocab_size": 2,
    "layer_norm_eps": 1e-12,
    "position_embedding_type": "absolute",
}
# The heads of pretraining, which neither an embedding nor a score passes through.
PRETRAINING = ("cls.", "lm_head.")


@dataclass(frozen=True)
class Config:
    vocab_size: int
    n_layer: int
    d_model: int
    n_head: int
    d_ff: int
    positions: int  # the rows of their table
    token_types: int
    norm_eps: float
    activation: str
    first_position: int = 0  # the row of a text's first token
    head: tuple[str, str] = ("pooler.dense", "classifier")  # before and after its tanh


def read_config(fields: Fields) -> Config:
    config = Config(
        vocab_size=fields.size("vocab_size"),
        n_layer=fields.size("num_hidden_layers", most=MOST_LAYERS),
        d_model=fields.size("hidden_size"),
        n_head=fields.size("num_attention_heads"),
        d_ff=fields.size("intermediate_size"),
        positions=fields.size("max_position_embeddings"),
        token_types=fields.size("type_vocab_size"),
        norm_eps=fields.number("layer_norm_eps", zero=True),
        activation=fields.choice("hidden_act", ACTIVATIONS),
    )
    fields.require(config.d_model % config.n_head == 0, "hidden_size must divide among the heads")
    if (kind := fields.get("position_embedding_type")) != "absolute":
        fields.unsupported(f"position_embedding_type is {shown(kind)}, and must be absolute.")
    for key in filter(fields.flag, ("is_decoder", "is_causal", "add_cross_attention")):
        fields.unsupported(f"{key} is true, and this family is supported as an encoder only.")
    return config


def place(config: Config, file: Draft) -> None:
    # llama.cpp has only the tanh form of GELU, which is within 0.0005 of the exact one.
    if config.activation not in ("gelu", "gelu_tanh"):
        file.refuse(f"the activation {config.activation} (it always uses GELU)")
    writer, d, d_ff, first = file.writer, config.d_model, config.d_ff, config.first_position
    writer.add_block_count(config.n_layer)
    context = file.add_context(config.positions - first)
    writer.add_embedding_length(d)
    writer.add_feed_forward_length(d_ff)
    writer.add_head_count(config.n_head)
    writer.add_layer_norm_eps(config.norm_eps)
    writer.add_causal_attention(False)
    writer.add_token_type_count(config.token_types)

    ends = file.within("", "embeddings.")
    ends.copy("token_embd", "word_embeddings", config.vocab_size, d)
    ends.copy("token_types", "token_type_embeddings", config.token_types, d, f32=True)
    positions = ends.take("position_embeddings.weight", config.positions, d)
    ends.put("position_embd", slice_rows(positions, first, first + context), f32=True)
    _copy_norm(ends, "token_embd_norm", "LayerNorm", d)
    for number in range(config.n_layer):
        layer = file.within(f"blk.{number}.", f"encoder.layer.{number}.")
        for role in ("query", "key", "value"):
            layer.copy(f"attn_{role[0]}", f"attention.self.{role}", d, d, bias=True)
        layer.copy("attn_output", "attention.output.dense", d, d, bias=True)
        _copy_norm(layer, "attn_output_norm", "attention.output.LayerNorm", d)
        layer.copy("ffn_up", "intermediate.dense", d_ff, d, bias=True)
        layer.copy("ffn_down", "output.dense", d, d_ff, bias=True)
        _copy_norm(layer, "layer_output_norm", "output.LayerNorm", d)

    file.saved.ignore(*PRETRAINING, "pooler.")
    if file.task == "embed":
        file.saved.ignore("classifier.", "qa_outputs.")
        add_pooling(file, "mean")
        return
    file.copy("cls", config.head[0], d, d, bias=True)
    add_classifier(file, config.head[1], d)
    if config.token_types > 1 and not first:
        warn(
            f"{file.saved.checkpoint.label} tells a document from its query by their token types, "
            "and llama.cpp gives every token the first type. So its scores are those of "
            "transformers without token_type_ids: they differ widely from the model's own, and "
            "may rank documents in another order. XLM-RoBERTa, ModernBERT and Qwen3 rerankers "
            "have no token types."
        )


def _copy_norm(file: Draft, name: str, module: str, width: int) -> None:
    """The first checkpoints kept TensorFlow's names."""
    for ending, old in ((".weight", ".gamma"), (".bias", ".beta")):
        file.put(name, file.take((module + ending, module + old), width), ending=ending)


FAMILY = Family(
    "BERT",
    read_config,
    DEFAULTS,
    prefix="bert.",
    ignored=("embeddings.position_ids", "embeddings.token_type_ids"),
    architecture="bert",
    place=place,
    harmless=(
        *("tie_word_embeddings", "directionality", "sentence_transformers"),
        *("sbert_ce_default_activation_function", "pooler_type", "pooler_fc_size"),
        *("pooler_num_attention_heads", "pooler_num_fc_layers", "pooler_size_per_head"),
    ),
    tasks=("embed", "rerank"),
)
