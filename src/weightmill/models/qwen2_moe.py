"""Qwen2-MoE: Qwen2 with routed experts and a shared one, in some or all layers."""

from weightmill.models import qwen2
from weightmill.models.decoder.model import Experts
from weightmill.models.parts.attention import QKV_BIASES, attention, windows
from weightmill.models.parts.experts import is_sparse, routed, router
from weightmill.models.parts.stack import feed_forward, norm
from weightmill.models.reading.config import Config, size
from weightmill.models.reading.family import Graph, Limits, Port, Rows
from weightmill.models.reading.fields import MOST_EXPERTS, MOST_LAYERS
from weightmill.models.reading.rows import Step, Weight

ROUTERS = r"mlp\.gate$|shared_expert_gate$"


def experts(c: Config) -> Experts | None:
    # transformers 5 saves num_experts under Mixtral's name for it.
    count = size("num_local_experts", "num_experts", least=0, most=MOST_EXPERTS)(c)
    step, dense = c.decoder_sparse_step, c.fields.whole_numbers("mlp_only_layers", most=MOST_LAYERS)
    found = Experts(
        count=count,
        top_k=c.fields.size("num_experts_per_tok", least=0, most=MOST_EXPERTS),
        d_expert=c.moe_intermediate_size,
        mask=tuple(layer not in dense and (layer + 1) % step == 0 for layer in range(c.n_layer)),
        renormalise=c.fields.flag("norm_topk_prob"),
        d_shared=c.shared_expert_intermediate_size,
    )
    return found if count and any(found.mask) else None


def mlp(c: Config, number: int, shared_router: Step | None = None) -> Rows:
    if not is_sparse(c, number):
        yield from feed_forward(c)
        return
    yield router(c, "mlp.gate")
    yield from routed(c, "mlp")
    if c.experts.d_shared:
        module, shape = "mlp.shared_expert_gate", (1, c.d_model)
        yield Weight(module, shape, "ffn_gate_inp_shexp", step=shared_router, f32=True)
        yield from feed_forward(c, "mlp.shared_expert", c.experts.d_shared, "_shexp")


def layer(c: Config, number: int) -> Rows:
    yield norm(c, "input_layernorm")
    yield from attention(c)
    yield norm(c, "post_attention_layernorm")
    yield from mlp(c, number)


def sliding_windows(c: Config) -> tuple[int, ...]:
    """Unlike Qwen2, this family has the window in every other layer below max_window_layers."""
    return windows(c, lambda layer: layer % 2 == 0 and layer < c.max_window_layers, c.window)


def mlx_limits(c: Config) -> Limits:
    return {
        "dense layers": not c.experts or not all(c.experts.mask),
        "norm_topk_prob": c.experts and c.experts.renormalise,
    }


FAMILY = qwen2.FAMILY.but(
    "Qwen2-MoE",
    defaults={
        "hidden_size": 2048,
        "intermediate_size": 5632,
        "num_hidden_layers": 24,
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "qkv_bias": True,
        "decoder_sparse_step": 1,
        "moe_intermediate_size": 1408,
        "shared_expert_intermediate_size": 5632,
        "num_experts": 60,
        "num_experts_per_tok": 4,
    },
    config={
        "biases": lambda c: QKV_BIASES if c.qkv_bias else (),
        "sliding_windows": sliding_windows,
        "experts": experts,
    },
    layer=layer,
    gguf=Graph("qwen2moe", biases=True, any_head_size=False, head="always", renormalises=False),
    mlx=Port(
        head="always",
        scalings=(),
        biases=(True,),
        any_head_size=False,
        limits=mlx_limits,
        assumes={"rope_theta": 1e6},
        unread=("sliding_window",),
    ),
    view=True,
)
