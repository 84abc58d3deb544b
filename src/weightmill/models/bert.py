"""BERT: an encoder with learned positions and a norm after each block, to embed or to rerank."""

from functools import partial

from weightmill import losses
from weightmill.models import llama
from weightmill.models.gguf.fields import encoder
from weightmill.models.heads.ranking import classifier
from weightmill.models.parts.stack import embedding, layers, norm, positions
from weightmill.models.reading.config import Config, number
from weightmill.models.reading.family import GELU, Family, Graph, Rows, Values
from weightmill.models.reading.rows import Weight, unused

Linear = partial(Weight, bias=True)
ENCODING = {"is_decoder": False, "is_causal": False, "add_cross_attention": False}


def layer(c: Config, number: int) -> Rows:
    d = c.d_model
    yield from (Linear(f"attention.self.{role}", (d, d)) for role in ("query", "key", "value"))
    yield Linear("attention.output.dense", (d, d))
    yield norm(c, "attention.output.LayerNorm")
    yield Linear("intermediate.dense", (c.d_ff, d))
    yield Linear("output.dense", (d, c.d_ff))
    yield norm(c, "output.LayerNorm")


def tensors(c: Config) -> Rows:
    yield embedding(c)
    yield Weight("embeddings.token_type_embeddings", (c.type_vocab_size, c.d_model), f32=True)
    yield positions(c, "embeddings.position_embeddings", c.first_position)
    yield norm(c, "embeddings.LayerNorm")
    yield from layers(c, "encoder.layer")
    yield unused("cls.", "lm_head.", "pooler.")  # the heads of pretraining
    yield unused("classifier.", "qa_outputs.", when=c.task == "embed")
    if c.task == "rerank":
        yield from (Linear(c.pooler, (c.d_model, c.d_model), "cls"), classifier(c))


def fields(c: Config) -> Values:
    if c.task == "rerank" and c.type_vocab_size > 1 and not c.first_position:
        losses.refuse(
            "token_types",
            f"{c.saved.checkpoint.label} tells a document from its query by their token types, "
            "and llama.cpp gives every token the first type. So its scores would differ widely "
            "from the model's own, and may rank documents in another order. XLM-RoBERTa, "
            "ModernBERT and Qwen3 rerankers have no token types.",
        )
    return encoder(c) | {"tokenizer.ggml.token_type_count": c.type_vocab_size}


GRAPH = Graph("bert", fields, activations=GELU)
FAMILY = Family(
    "BERT",
    defaults={
        "vocab_size": 30522,
        "hidden_size": 768,
        "intermediate_size": 3072,
        "num_hidden_layers": 12,
        "num_attention_heads": 12,
        "hidden_act": "gelu",
        "max_position_embeddings": 512,
        "type_vocab_size": 2,
        "layer_norm_eps": 1e-12,
    },
    config={
        **llama.SIZES,
        **llama.PLAIN_HEADS,
        "norm": "layer",
        "norm_eps": number("layer_norm_eps", zero=True),
        "rope": None,
        "causal": False,
        "first_position": 0,  # the row of a text's first token
        "pooler": "pooler.dense",  # before the tanh of a reranker's head
        "classifier": "classifier",
    },
    fixed={**ENCODING, "position_embedding_type": "absolute"},
    harmless=(
        "tie_word_embeddings",
        "directionality",
        "sbert_ce_default_activation_function",
        r"pooler_(type|fc_size|num_attention_heads|num_fc_layers|size_per_head)",
    ),
    tensors=tensors,
    layer=layer,
    prefix="bert.",
    embedding="embeddings.word_embeddings",
    head=(),
    ignored=("embeddings.position_ids", "embeddings.token_type_ids"),
    tasks=("embed", "rerank"),
    gguf=GRAPH,
)
