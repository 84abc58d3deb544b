"""GLM-4.5 and later: DeepSeek-V3's experts, ordinary attention, and MTP layers after the last."""

from dataclasses import dataclass, replace
from itertools import count, takewhile

from weightmill.models import llama
from weightmill.models.decoder.model import DecoderConfig
from weightmill.models.gguf.blocks import add_header, place_attention
from weightmill.models.gguf.draft import Draft
from weightmill.models.gguf.rope import add_rope
from weightmill.models.gguf.routing import Routing, add_routing, place_mlp, read_sigmoid_routing
from weightmill.models.reading.family import Family
from weightmill.models.reading.fields import Fields

DEFAULTS = {
    **llama.DEFAULTS,
    **{"vocab_size": 151552, "intermediate_size": 10944, "num_hidden_layers": 46},
    **{"num_attention_heads": 96, "num_key_value_heads": 8, "partial_rotary_factor": 0.5},
    **{"max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "first_k_dense_replace": 1},
    **{"n_routed_experts": 128, "n_shared_experts": 1, "moe_intermediate_size": 1408},
    **{"num_experts_per_tok": 8, "routed_scaling_factor": 1.0, "norm_topk_prob": True},
}


@dataclass(frozen=True, kw_only=True)
class Config(DecoderConfig):
    routing: Routing


def read_config(fields: Fields) -> Config:
    base = llama.read_base(fields, partial="partial_rotary_factor")
    routing = read_sigmoid_routing(fields, base.n_layer)
    biases = ("attn.wk", "attn.wq", "attn.wv") if fields.flag("attention_bias") else ()
    base = replace(base, experts=routing, biases=biases, qk_norm=fields.flag("use_qk_norm"))
    return Config(**vars(base), routing=routing)


def place(config: Config, file: Draft) -> None:
    d = config.d_model
    numbers = count(config.n_layer)
    mtp = list(takewhile(lambda n: file.saved.has(f"layers.{n}.eh_proj.weight"), numbers))
    add_header(file, config, mtp_layers=len(mtp))
    assert config.rope
    add_rope(file, config.rope, config.head_dim)
    add_routing(file, config.routing)

    file.ends("embed_tokens", "lm_head", config.vocab_size, d, tied=config.tied)
    for number, sparse in enumerate((*config.routing.mask, *[True] * len(mtp))):
        layer = file.within(f"blk.{number}.", f"layers.{number}.")
        layer.copy("attn_norm", "input_layernorm", d)
        place_attention(layer, config)
        if config.qk_norm:
            layer.copy("attn_q_norm", "self_attn.q_norm", config.head_dim)
            layer.copy("attn_k_norm", "self_attn.k_norm", config.head_dim)
        layer.copy("post_attention_norm", "post_attention_layernorm", d)
        place_mlp(layer, config, config.routing, sparse=sparse)
        if number in mtp:
            _place_mtp(layer.within("nextn.", ""), config)
    file.copy("output_norm", "norm", d)


def _place_mtp(block: Draft, config: Config) -> None:
    d, rows = config.d_model, config.vocab_size
    block.copy("eh_proj", "eh_proj", d, 2 * d)
    block.copy("enorm", "enorm", d)
    block.copy("hnorm", "hnorm", d)
    optional = {"embed_tokens": (rows, d), "shared_head.head": (rows, d), "shared_head.norm": (d,)}
    for module, shape in optional.items():
        if block.saved.has(f"{block.saved_prefix}{module}.weight"):
            block.copy(module.replace(".", "_"), module, *shape)


FAMILY = Family("GLM-4 MoE", read_config, DEFAULTS, architecture="glm4moe", place=place)
