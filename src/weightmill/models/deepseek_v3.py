"""DeepSeek-V3 and R1: latent attention, leading dense layers, and experts chosen by groups."""

from weightmill.models import llama
from weightmill.models.parts import latent
from weightmill.models.parts.experts import mixture, sigmoid_routing
from weightmill.models.parts.stack import head_first, norm
from weightmill.models.reading.config import Config
from weightmill.models.reading.family import Graph, Limits, Port, Rows, Values


def layer(c: Config, number: int) -> Rows:
    yield norm(c, "input_layernorm")
    yield from latent.attention(c)
    yield norm(c, "post_attention_layernorm", "ffn_norm")
    yield from mixture(c, number)


def unshared(c: Config) -> Limits:
    return {"routed experts without a shared one": any(c.experts.mask) and not c.experts.d_shared}


def limits(c: Config) -> Limits:
    is_lite = c.n_layer in (26, 27) or (c.n_layer, c.vocab_size) == (48, 128256)
    words = f"q_lora_rank with {c.n_layer} layers (it takes that for a Lite model)"
    return {words: c.q_rank and is_lite, **unshared(c)}


def mlx_limits(c: Config) -> Limits:
    return {
        "rotary pairs that lie apart": not c.interleaved,
        "dense layers after MoE layers": list(c.experts.mask) != sorted(c.experts.mask),
        "norm_topk_prob with one expert a token": c.experts.renormalise and c.experts.top_k == 1,
        **unshared(c),
    }


def listed_config(c: Config) -> Values:
    """For a relative with mlp_layer_types, which mlx-lm does not read."""
    return {**PORT.config(c), "first_k_dense_replace": c.experts.mask.count(False)}


ROUTED = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}
GRAPH = Graph(
    "deepseek2",
    latent.fields,
    rope=latent.usual_ramp,
    dense_layers=True,
    renormalises=None,
    limits=limits,
)
PORT = Port(
    head="always",
    like_gguf={"attn_k_b": "self_attn.embed_q", "attn_v_b": "self_attn.unembed_out"},
    unquantised=r"mlp\.gate$",
    uncast="e_score_correction_bias",
    limits=mlx_limits,
    config=lambda c: {} if c.q_rank else {"q_lora_rank": None},
    assumes={"rope_theta": 1e4},
    unread=("num_key_value_heads", "rope_interleave"),
)
BASE = llama.BASE.but(
    "DeepSeek",
    defaults=latent.DEFAULTS,
    config=latent.CONFIG,
    fixed={"attention_bias": False},
    harmless=("num_key_value_heads", "head_dim", "qk_head_dim"),
    tensors=head_first,
    layer=layer,
)
FAMILY = BASE.but(
    "DeepSeek-V3",
    defaults={
        "vocab_size": 129280,
        "hidden_size": 7168,
        "intermediate_size": 18432,
        "num_hidden_layers": 61,
        "num_attention_heads": 128,
        "max_position_embeddings": 4096,
        "n_routed_experts": 256,
        "n_shared_experts": 1,
        "moe_intermediate_size": 2048,
        "num_experts_per_tok": 8,
        "n_group": 8,
        "topk_group": 4,
        "first_k_dense_replace": 3,
        "routed_scaling_factor": 2.5,
        "norm_topk_prob": True,
        "rope_interleave": True,
    },
    config={
        "experts": sigmoid_routing,
        "interleaved": lambda c: c.fields.flag("rope_interleave", False),
    },
    fixed=ROUTED,
    gguf=GRAPH,
    mlx=PORT,
)
