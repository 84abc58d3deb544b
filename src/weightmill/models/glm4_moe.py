"""GLM-4.5 and later: DeepSeek-V3's experts, ordinary attention, and MTP layers after the last."""

from weightmill.models import deepseek_v3, llama
from weightmill.models.gguf.fields import header, rotary, routing
from weightmill.models.parts.attention import QKV_BIASES, head_norms, output, projections, rope
from weightmill.models.parts.experts import mixture, sigmoid_routing
from weightmill.models.parts.stack import head_first, norm, numbered_mtp_layers
from weightmill.models.reading.config import Config, flag
from weightmill.models.reading.family import Graph, Port, Rows


def layer(c: Config, number: int) -> Rows:
    yield norm(c, "input_layernorm")
    yield from (*projections(c), output(c), *head_norms(c))
    yield norm(c, "post_attention_layernorm")
    yield from mixture(c, number)


FAMILY = llama.BASE.but(
    "GLM-4 MoE",
    defaults={
        "vocab_size": 151552,
        "intermediate_size": 10944,
        "num_hidden_layers": 46,
        "num_attention_heads": 96,
        "num_key_value_heads": 8,
        "partial_rotary_factor": 0.5,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "first_k_dense_replace": 1,
        "n_routed_experts": 128,
        "n_shared_experts": 1,
        "moe_intermediate_size": 1408,
        "num_experts_per_tok": 8,
        "routed_scaling_factor": 1.0,
        "norm_topk_prob": True,
    },
    config={
        "rope": rope(partial="partial_rotary_factor"),
        "biases": lambda c: QKV_BIASES if c.fields.flag("attention_bias") else (),
        "qk_norm": flag("use_qk_norm"),
        "experts": sigmoid_routing,
        "mtp_layers": numbered_mtp_layers,
    },
    fixed=deepseek_v3.ROUTED,
    tensors=head_first,
    layer=layer,
    gguf=Graph(
        "glm4moe",
        lambda c: header(c) | rotary(c) | routing(c),
        biases=True,
        dense_layers=True,
        renormalises=None,
        limits=deepseek_v3.unshared,
    ),
    mlx=Port(
        head="always",
        unquantised=r"mlp\.gate$",
        uncast="e_score_correction_bias",
        scalings=(),
        limits=deepseek_v3.unshared,
        config=lambda c: {"head_dim": c.head_dim, "partial_rotary_factor": c.rope.fraction},
        needs={
            "rope_scaling": None,
            "use_qk_norm": False,
            "attention_bias": False,
            "n_group": 1,
            "topk_group": 1,
            "tie_word_embeddings": False,
        },
    ),
)
