"""LFM2: gated short convolutions, with attention in some layers."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from weightmill.models import llama
from weightmill.models.decoder.model import DecoderConfig
from weightmill.models.gguf import blocks
from weightmill.models.gguf.draft import Draft
from weightmill.models.gguf.rope import add_rope
from weightmill.models.reading.family import Family
from weightmill.models.reading.fields import MOST_LAYERS, Fields

DEFAULTS = {
    **llama.DEFAULTS,
    **{"vocab_size": 65536, "hidden_size": 2560, "intermediate_size": 12288},
    **{"num_key_value_heads": 8, "max_position_embeddings": 128000, "rope_theta": 1e6},
    **{"norm_eps": 1e-5, "tie_word_embeddings": True, "conv_L_cache": 3},
    **{"block_auto_adjust_ff_dim": True, "block_ffn_dim_multiplier": 1.0, "block_multiple_of": 256},
}
KINDS = ("conv", "full_attention")


@dataclass(frozen=True, kw_only=True)
class Config(DecoderConfig):
    attends: tuple[bool, ...]
    d_conv: int


def read_config(fields: Fields) -> Config:
    base = llama.read_base(fields)
    if fields.flag("conv_bias"):
        fields.unsupported("conv_bias is set, and llama.cpp's short convolutions have no biases.")
    listed = fields.whole_numbers("full_attn_idxs", most=MOST_LAYERS)
    usual = [KINDS[n in listed or not fields.given("full_attn_idxs")] for n in range(base.n_layer)]
    base = replace(
        base,
        d_ff=_width(fields),
        norm_eps=fields.number("norm_eps", zero=True),
        tied=fields.flag(fields.spelled("tie_embedding", "tie_word_embeddings")),
    )
    return Config(
        **vars(base),
        attends=tuple(kind == KINDS[1] for kind in fields.choices("layer_types", KINDS, usual)),
        d_conv=fields.size("conv_L_cache"),
    )


def _width(fields: Fields) -> int:
    width = fields.size(fields.spelled("block_ff_dim", "intermediate_size"))
    if not fields.flag("block_auto_adjust_ff_dim"):
        return width
    width = 2 * width // 3
    if not fields.given("block_ffn_dim_multiplier"):
        return width
    width, multiple = (
        int(fields.number("block_ffn_dim_multiplier") * width),
        fields.size("block_multiple_of"),
    )
    return -(-width // multiple) * multiple


def place_dense(layer: Draft, config: Config, number: int) -> None:
    names = ("w1", "w3", "w2")
    blocks.place_feed_forward(layer, "feed_forward", config.d_ff, config.d_model, names=names)


def place(
    config: Config, file: Draft, feed_forward: Callable[[Draft, Config, int], None] = place_dense
) -> None:
    d = config.d_model
    if config.n_head * config.head_dim != d:
        file.refuse(f"head_dim {config.head_dim} (it divides the width among the heads)")
    blocks.require_both_kinds(file, config.attends)
    blocks.add_header(file, config, attends=config.attends)
    assert config.rope
    add_rope(file, config.rope, config.head_dim)
    file.writer.add_shortconv_l_cache(config.d_conv)

    file.ends("embed_tokens", "lm_head", config.vocab_size, d, tied=config.tied)
    for number, attends in enumerate(config.attends):
        layer = file.within(f"blk.{number}.", f"layers.{number}.")
        layer.copy("attn_norm", "operator_norm", d)
        if attends:
            blocks.place_attention(layer, config, output="out_proj")
            layer.copy("attn_q_norm", "self_attn.q_layernorm", config.head_dim)
            layer.copy("attn_k_norm", "self_attn.k_layernorm", config.head_dim)
        else:
            layer.copy("shortconv.in_proj", "conv.in_proj", 3 * d, d)
            blocks.place_convolution(layer, "shortconv.conv", "conv.conv", d, config.d_conv)
            layer.copy("shortconv.out_proj", "conv.out_proj", d, d)
        layer.copy("ffn_norm", "ffn_norm", d)
        feed_forward(layer, config, number)
    file.copy("token_embd_norm", "embedding_norm", d)  # Both names are for the final norm.


FAMILY = Family(
    "LFM2",
    read_config,
    DEFAULTS,
    architecture="lfm2",
    place=place,
    # Published configs repeat sizes under their trainer's names, and describe the initial weights.
    harmless=(
        *("block_dim", "block_norm_eps", "block_use_swiglu", "conv_dim", "conv_dim_out"),
        *("num_heads", "use_pos_enc", "block_mlp_init_scale", "block_out_init_scale"),
        *("block_use_xavier_init", "conv_use_xavier_init"),
    ),
)
