"""ModernBERT: an encoder with rotary positions, and a window in all layers but every n-th."""

from weightmill.models import llama
from weightmill.models.decoder.model import Rope
from weightmill.models.gguf.fields import encoder
from weightmill.models.heads.ranking import classifier
from weightmill.models.parts.attention import rope, slides
from weightmill.models.parts.stack import embedding, layers
from weightmill.models.reading.config import Config, activation, flag, number, size
from weightmill.models.reading.family import GELU, Family, Graph, Limits, Rows, Values
from weightmill.models.reading.fields import MOST_POSITIONS
from weightmill.models.reading.rows import Weight, unused

POOLINGS = {"cls": "cls", "mean": "mean"}


def local_rope(c: Config) -> Rope:
    theta = c.fields.spelled("local_rope_theta", "global_rope_theta")  # null means the same
    return rope(layer_type="sliding_attention", theta=theta)(c)


def layer(c: Config, number: int) -> Rows:
    d = c.d_model
    yield Weight("attn_norm", (d,), when=number > 0)  # The embedding's norm serves the first.
    yield Weight("attn.Wqkv", (3 * d, d))
    yield Weight("attn.Wo", (d, d))
    yield Weight("mlp_norm", (d,))
    yield Weight("mlp.Wi", (2 * c.d_ff, d))
    yield Weight("mlp.Wo", (d, c.d_ff))


def tensors(c: Config) -> Rows:
    yield from (embedding(c), Weight("embeddings.norm", (c.d_model,)))
    yield from layers(c)
    yield Weight("final_norm", (c.d_model,))
    yield unused("head.", "decoder.", "classifier.", when=c.task == "embed")
    if c.task == "rerank":
        yield Weight("head.dense", (c.d_model, c.d_model), "cls")
        yield Weight("head.norm", (c.d_model,), "cls.norm")
        yield classifier(c)


def fields(c: Config) -> Values:
    return {
        **encoder(c),
        "rope.freq_base": c.rope.theta,
        "rope.freq_base_swa": c.window_rope.theta,
        "attention.sliding_window": c.window,
        "attention.sliding_window_pattern": c.every,
    }


def limits(c: Config) -> Limits:
    regular = tuple(layer % c.every != 0 for layer in range(c.n_layer))
    head = {
        f"the classifier_activation {c.head_activation}": c.head_activation not in GELU,
        "classifier_bias": c.head_bias,
        "the classifier_pooling cls (it always takes the mean)": c.head_pooling == "cls",
    }
    return {
        "these layer_types (it has full attention in the first and every n-th)": (
            c.slides != regular
        ),
        "rotary scaling": {c.rope.scaling, c.window_rope.scaling} != {"none"},
        **(head if c.task == "rerank" else {}),
    }


FAMILY = Family(
    "ModernBERT",
    defaults={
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
    },
    config={
        **llama.SIZES,
        **llama.PLAIN_HEADS,
        "activation": activation("hidden_activation"),
        "norm_eps": number("norm_eps", zero=True),
        "causal": False,
        "window": size("local_attention", most=MOST_POSITIONS),  # half on either side of a token
        "slides": lambda c: slides(c, lambda layer: layer % c.global_attn_every_n_layers),
        "every": lambda c: [*c.slides[1:], False].index(False) + 1,
        "rope": rope(layer_type="full_attention", theta="global_rope_theta"),
        "window_rope": local_rope,
        "classifier": "classifier",
        "head_activation": activation("classifier_activation"),
        "head_bias": flag("classifier_bias"),
        "head_pooling": lambda c: c.fields.choice("classifier_pooling", POOLINGS),
    },
    fixed=dict.fromkeys(("norm_bias", "attention_bias", "mlp_bias", "is_causal"), False),
    harmless=(
        "tie_word_embeddings|decoder_bias|sparse_prediction|sparse_pred_ignore_index",
        "deterministic_flash_attn|reference_compile|repad_logits_with_grad",
        "initializer_cutoff_factor",
        "layer_norm_eps|position_embedding_type",  # published, and transformers never reads them
    ),
    tensors=tensors,
    layer=layer,
    embedding="embeddings.tok_embeddings",
    head=(),
    tasks=("embed", "rerank"),
    gguf=Graph("modern-bert", fields, activations=GELU, any_head_size=False, limits=limits),
)
