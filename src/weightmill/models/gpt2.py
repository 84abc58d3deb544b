"""GPT-2: learned positions, layer norms, biases everywhere, and matrices saved (in, out)."""

from functools import partial

from weightmill.models import llama
from weightmill.models.decoder.anatomy import ATTENTION
from weightmill.models.decoder.names import QKV
from weightmill.models.parts.stack import embedding, head, layers, norm, positions
from weightmill.models.reading.config import Config, activation, number, size
from weightmill.models.reading.family import GELU, Family, Graph, Limits, Port, Rows, Values
from weightmill.models.reading.fields import MOST_LAYERS
from weightmill.models.reading.rows import Weight

Conv1D = partial(Weight, bias=True, transposed=True)


def layer(c: Config, number: int) -> Rows:
    yield norm(c, "ln_1")
    yield Conv1D("attn.c_attn", (3 * c.d_model, c.d_model))
    yield Conv1D("attn.c_proj", (c.d_model, c.d_model))
    yield norm(c, "ln_2")
    yield Conv1D("mlp.c_fc", (c.d_ff, c.d_model))
    yield Conv1D("mlp.c_proj", (c.d_model, c.d_ff))


def tensors(c: Config) -> Rows:
    yield from (embedding(c), positions(c, "wpe"))
    yield from layers(c, "h")
    yield from (norm(c, "ln_f"), head(c))


def unscaled(c: Config) -> Limits:
    return {"an attention scale of 1 (scale_attn_weights is false)": c.attention_scale}


def mlx_config(c: Config) -> Values:
    return {
        "n_embd": c.d_model,
        "n_head": c.n_head,
        "n_layer": c.n_layer,
        "n_positions": c.max_seq_len,
        "n_ctx": c.fields.get("n_ctx", c.max_seq_len),
    }


FAMILY = Family(
    "GPT-2",
    defaults={
        "vocab_size": 50257,
        "n_positions": 1024,
        "n_embd": 768,
        "n_layer": 12,
        "n_head": 12,
        "activation_function": "gelu_new",
        "layer_norm_epsilon": 1e-5,
        "scale_attn_weights": True,
        "tie_word_embeddings": True,
    },
    config={
        **llama.BASE.config,
        **llama.PLAIN_HEADS,
        "n_layer": size("num_hidden_layers", "n_layer", most=MOST_LAYERS),
        "d_model": size("hidden_size", "n_embd"),
        "n_head": size("num_attention_heads", "n_head"),
        "d_ff": lambda c: c.fields.size("n_inner") if c.fields.given("n_inner") else 4 * c.d_model,
        "max_seq_len": size("max_position_embeddings", "n_positions"),
        "norm": "layer",
        "norm_eps": number("layer_norm_epsilon", zero=True),
        "activation": activation("activation_function"),
        "gated": False,
        "rope": None,
        "attention_scale": lambda c: None if c.scale_attn_weights else 1.0,
        "biases": (*ATTENTION, "ffn.w1", "ffn.w2"),
    },
    fixed={"scale_attn_by_inverse_layer_idx": False, "add_cross_attention": False},
    harmless=("n_ctx", "n_special", "predict_special_tokens", "reorder_and_upcast_attn"),
    tensors=tensors,
    layer=layer,
    prefix="transformer.",
    embedding="wte",
    in_out="linears",
    ignored=("attn.bias", "attn.masked_bias"),  # the causal mask and its fill value
    gguf=Graph("gpt2", fused=(QKV,), activations=("gelu_tanh",), biases=True, limits=unscaled),
    mlx=Port(
        head="never",
        activations=GELU,
        limits=lambda c: {**unscaled(c), "an n_inner of its own": c.d_ff != 4 * c.d_model},
        rope_keys="own",
        config=mlx_config,
        unread=("num_key_value_heads", "activation_function", "scale_attn_weights"),
    ),
    view=True,
)
