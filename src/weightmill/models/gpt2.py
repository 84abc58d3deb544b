"""GPT-2: learned positions, layer norms, biases everywhere, and matrices saved (in, out)."""

from weightmill.models.decoder.anatomy import ATTENTION
from weightmill.models.decoder.model import DecoderConfig
from weightmill.models.gguf.names import ALL_BIASES, QKV, Architecture
from weightmill.models.reading.family import ACTIVATIONS, Family, Names, Saved
from weightmill.models.reading.fields import MOST_LAYERS, Fields

DEFAULTS = {
    "vocab_size": 50257,
    "n_positions": 1024,
    "n_embd": 768,
    "n_layer": 12,
    "n_head": 12,
    "activation_function": "gelu_new",
    "layer_norm_epsilon": 1e-5,
    "scale_attn_weights": True,
    "tie_word_embeddings": True,
}

NAMES: Names = {
    "wte": "wte",
    "wpe": "wpe",
    "norm1": "h.{layer}.ln_1",
    "attn.wq": Saved("h.{layer}.attn.c_attn", 0, 3, transposed=True),
    "attn.wk": Saved("h.{layer}.attn.c_attn", 1, 3, transposed=True),
    "attn.wv": Saved("h.{layer}.attn.c_attn", 2, 3, transposed=True),
    "attn.wo": Saved("h.{layer}.attn.c_proj", transposed=True),
    "norm2": "h.{layer}.ln_2",
    "ffn.w1": Saved("h.{layer}.mlp.c_fc", transposed=True),
    "ffn.w2": Saved("h.{layer}.mlp.c_proj", transposed=True),
    "norm_final": "ln_f",
    "lm_head": "lm_head",
}


def read_config(fields: Fields) -> DecoderConfig:
    fields.known("n_ctx", "n_special", "predict_special_tokens", "reorder_and_upcast_attn")
    for key in ("scale_attn_by_inverse_layer_idx", "add_cross_attention"):
        if fields.flag(key):
            fields.unsupported(f"{key} is not supported. Plain GPT-2 attention is.")
    d_model = fields.size(fields.spelled("hidden_size", "n_embd"))
    n_head = fields.size(fields.spelled("num_attention_heads", "n_head"))
    return DecoderConfig(
        family="gpt2",
        vocab_size=fields.size("vocab_size"),
        n_layer=fields.size(fields.spelled("num_hidden_layers", "n_layer"), most=MOST_LAYERS),
        d_model=d_model,
        n_head=n_head,
        n_kv_head=n_head,
        head_dim=d_model // n_head,
        d_ff=fields.size("n_inner") if fields.given("n_inner") else 4 * d_model,
        max_seq_len=fields.size(fields.spelled("max_position_embeddings", "n_positions")),
        norm="layer",
        norm_eps=fields.number("layer_norm_epsilon", zero=True),
        activation=fields.choice("activation_function", ACTIVATIONS),
        gated=False,
        tied=fields.flag("tie_word_embeddings"),
        rope=None,
        attention_scale=None if fields.flag("scale_attn_weights") else 1.0,
        biases=(*ATTENTION, "ffn.w1", "ffn.w2"),
    )


ARCHITECTURE = Architecture(
    "gpt2",
    ALL_BIASES | {"norm1", "norm2", "norm_final"},
    activation="gelu_tanh",
    any_head_size=False,
    fused=(QKV,),
)
# The two buffers are the causal mask and its fill value.
FAMILY = Family(
    "GPT-2",
    read_config,
    DEFAULTS,
    NAMES,
    "transformer.",
    ("attn.bias", "attn.masked_bias"),
    architecture=ARCHITECTURE,
)
