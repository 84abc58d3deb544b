"""Hunyuan's dense models: Llama with norms on the heads after they rotate."""

from dataclasses import replace
from decimal import Decimal

from weightmill.models import llama
from weightmill.models.decoder.model import Rope
from weightmill.models.decoder.rope import EXACT
from weightmill.models.parts.attention import attention_biases, output, projections, rope
from weightmill.models.parts.stack import feed_forward, norm
from weightmill.models.reading.config import Config, scaling
from weightmill.models.reading.family import Graph, Port, Rows
from weightmill.models.reading.rows import Weight


def with_alpha(c: Config) -> Rope:
    """A dynamic scaling with an alpha is not dynamic: it is a larger theta."""
    found, section = rope()(c), scaling(c)
    if section.get("rope_type", section.get("type")) != "dynamic" or c.head_dim <= 2:
        return found
    section.known("beta_fast", "beta_slow", "mscale", "mscale_all_dim")
    alpha = Decimal(section.number("alpha", 0, zero=True) or 1)
    growth = EXACT.power(alpha, EXACT.divide(c.head_dim, c.head_dim - 2))
    return replace(found, theta=found.theta * float(growth))


def layer(c: Config, number: int) -> Rows:
    yield norm(c, "input_layernorm")
    yield from (*projections(c), output(c))
    yield Weight("self_attn.query_layernorm", (c.head_dim,), "attn_q_norm")
    yield Weight("self_attn.key_layernorm", (c.head_dim,), "attn_k_norm")
    yield norm(c, "post_attention_layernorm")
    yield from feed_forward(c)


FAMILY = llama.BASE.but(
    "Hunyuan",
    defaults={"vocab_size": 290943, "rms_norm_eps": 1e-5},
    config={"rope": with_alpha, "biases": attention_biases},
    fixed={
        **dict.fromkeys(("use_cla", "use_mla", "add_classification_head"), False),
        **{"use_qk_norm": True, "use_rotary_pos_emb": True, "norm_type": "rms"},
    },
    # The published configs share their keys with Hunyuan's mixtures and multimodal models.
    harmless=(
        "attention_head_dim|cla_share_factor|class_num|dense_list|org_vocab_size|pool_type",
        r"\w+_id|(vit|anyres|moe)_\w+|num_media_embeds|skip_cls_token|position_embedding_xdrope",
        "first_k_dense_replace|group_limited_greedy|norm_topk_prob|use_mixed_mlp_moe",
        "num_experts|num_shared_expert|routed_scaling_factor",
    ),
    layer=layer,
    gguf=Graph("hunyuan-dense"),
    mlx=Port(scalings=(), config=lambda _: {"rope_scaling": None}, assumes={"rope_theta": 1e4}),
)
