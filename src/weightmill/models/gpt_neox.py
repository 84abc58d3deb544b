"""GPT-NeoX and Pythia: layer norms, partly rotating heads, and a parallel residual."""

from dataclasses import dataclass, replace
from functools import partial

from weightmill.models import llama
from weightmill.models.decoder.model import DecoderConfig
from weightmill.models.gguf.config import add_sizes
from weightmill.models.gguf.draft import Draft
from weightmill.models.gguf.rope import add_rope
from weightmill.models.reading.family import Family
from weightmill.models.reading.fields import Fields
from weightmill.tensors.recipes.views import permutation, take

DEFAULTS = {
    **llama.DEFAULTS,
    "vocab_size": 50432,
    "hidden_size": 6144,
    "intermediate_size": 24576,
    "num_hidden_layers": 44,
    "num_attention_heads": 64,
    "hidden_act": "gelu",
    "layer_norm_eps": 1e-5,
    "rotary_emb_base": 10000,
    "rotary_pct": 0.25,
    "use_parallel_residual": True,
    "attention_bias": True,
}


@dataclass(frozen=True, kw_only=True)
class Config(DecoderConfig):
    parallel: bool  # attention and the feed-forward layer both read the layer's input
    attention_bias: bool


def read_config(fields: Fields) -> Config:
    base = llama.read_base(fields, partial="rotary_pct", theta="rotary_emb_base")
    base = replace(
        base,
        n_kv_head=base.n_head,
        head_dim=base.d_model // base.n_head,
        norm="layer",
        norm_eps=fields.number("layer_norm_eps", zero=True),
    )
    fields.require(base.d_model % base.n_head == 0, "hidden_size must divide among the heads")
    return Config(
        **vars(base),
        parallel=fields.flag("use_parallel_residual"),
        attention_bias=fields.flag("attention_bias"),
    )


def place(config: Config, file: Draft) -> None:
    # llama.cpp has only the tanh form of GELU, which is within 0.0005 of the exact one.
    if config.activation not in ("gelu", "gelu_tanh"):
        file.refuse(f"the activation {config.activation} (it always uses GELU)")
    if not config.attention_bias:
        file.refuse("attention without biases")
    assert config.rope
    file.writer.add_block_count(config.n_layer)
    file.add_context(config.max_seq_len, config.rope)
    add_sizes(file, config)
    add_rope(file, config.rope, config.head_dim)
    file.writer.add_parallel_residual(config.parallel)

    d, d_ff = config.d_model, config.d_ff
    heads = ("embed_out", "lm_head")
    file.ends("embed_in", heads, config.vocab_size, d, tied=config.tied, always=True)
    # The checkpoint has each head's query, key and value together. llama.cpp has all queries first.
    regroup = partial(take, order=permutation((config.n_head, 3, config.head_dim), (1, 0, 2)))
    for number in range(config.n_layer):
        layer = file.within(f"blk.{number}.", f"layers.{number}.")
        layer.copy("attn_norm", "input_layernorm", d, bias=True)
        layer.copy("attn_qkv", "attention.query_key_value", 3 * d, d, bias=True, step=regroup)
        layer.copy("attn_output", "attention.dense", d, d, bias=True)
        layer.copy("ffn_norm", "post_attention_layernorm", d, bias=True)
        layer.copy("ffn_up", "mlp.dense_h_to_4h", d_ff, d, bias=True)
        layer.copy("ffn_down", "mlp.dense_4h_to_h", d, d_ff, bias=True)
    file.copy("output_norm", "final_layer_norm", d, bias=True)


FAMILY = Family(
    "GPT-NeoX",
    read_config,
    DEFAULTS,
    prefix="gpt_neox.",
    ignored=("rotary_emb.inv_freq", "attention.bias", "attention.masked_bias"),
    architecture="gptneox",
    place=place,
    harmless=("is_decoder", "partial_rotary_factor"),
)
