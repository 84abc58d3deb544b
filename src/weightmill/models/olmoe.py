"""OLMoE: experts in every layer, and norms on all queries and keys together."""

from dataclasses import replace

from weightmill.models import llama
from weightmill.models.decoder.model import Experts
from weightmill.models.parts.attention import attention, attention_biases
from weightmill.models.parts.experts import read_experts, routed, router
from weightmill.models.parts.stack import norm
from weightmill.models.reading.config import Config
from weightmill.models.reading.family import Graph, Port, Rows


def experts(c: Config) -> Experts:
    return replace(read_experts(c, c.d_ff), renormalise=c.norm_topk_prob)


def layer(c: Config, number: int) -> Rows:
    yield norm(c, "input_layernorm")
    yield from attention(c)
    yield norm(c, "post_attention_layernorm")
    yield router(c, "mlp.gate")
    yield from routed(c, "mlp")


FAMILY = llama.BASE.but(
    "OLMoE",
    defaults={
        "vocab_size": 50304,
        "hidden_size": 2048,
        "intermediate_size": 2048,
        "num_hidden_layers": 16,
        "num_attention_heads": 16,
        "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
        "num_experts": 64,
        "num_experts_per_tok": 8,
        "norm_topk_prob": False,
    },
    config={
        "qk_norm": True,
        "qk_norm_across_heads": True,
        "biases": attention_biases,
        "experts": experts,
    },
    fixed={"clip_qkv": None},
    layer=layer,
    gguf=Graph(
        "olmoe",
        any_head_size=False,
        head="always",
        renormalises=False,
        limits=lambda c: {"fewer key heads than query heads": c.n_kv_head != c.n_head},
    ),
    mlx=Port(assumes={"rope_theta": 1e4}),
)
