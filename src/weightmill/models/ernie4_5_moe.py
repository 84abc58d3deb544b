"""ERNIE 4.5 MoE: experts chosen by a softmax plus a bias, beside shared ones."""

from weightmill import losses
from weightmill.models import llama
from weightmill.models.decoder.model import Experts
from weightmill.models.gguf.fields import decoder
from weightmill.models.parts.attention import attention
from weightmill.models.parts.experts import is_sparse, routed, router
from weightmill.models.parts.stack import feed_forward, norm
from weightmill.models.reading.config import Config
from weightmill.models.reading.family import Graph, Port, Rows, Values
from weightmill.models.reading.fields import MOST_EXPERTS
from weightmill.models.reading.rows import Weight
from weightmill.tensors.recipes.views import reshape

BIAS = tuple(f"mlp.{gate}moe_statics.e_score_correction_bias" for gate in ("", "gate."))


def last_sparse(c: Config) -> int:
    last = c.fields.size("moe_layer_end_index", -1, least=-1)
    return last if last >= 0 else int(c.n_layer - 1)


def experts(c: Config) -> Experts:
    size, width = c.fields.size, c.moe_intermediate_size
    sparse = range(size("moe_layer_start_index", least=0), last_sparse(c) + 1)
    return Experts(
        count=size("moe_num_experts", most=MOST_EXPERTS),
        top_k=size("moe_k", most=MOST_EXPERTS),
        d_expert=width,
        mask=tuple(n in sparse and (n + 1) % c.moe_layer_interval == 0 for n in range(c.n_layer)),
        renormalise=True,
        d_shared=width * size("moe_num_shared_experts", least=0, most=MOST_EXPERTS),
    )


def layer(c: Config, number: int) -> Rows:
    yield norm(c, "input_layernorm")
    yield from attention(c)
    yield norm(c, "post_attention_layernorm")
    if not is_sparse(c, number):
        yield from feed_forward(c)
        return
    shape = (1, c.experts.count)
    yield router(c, "mlp.gate")
    yield Weight(BIAS, shape, "exp_probs_b", step=lambda t: reshape(t, shape[1:]), ending=".bias")
    yield from routed(c, "mlp")
    if c.experts.d_shared:
        yield from feed_forward(c, "mlp.shared_experts", c.experts.d_shared, "_shexp")


def fields(c: Config) -> Values:
    dense = c.experts.mask.count(False)
    return decoder(c) | {"leading_dense_block_count": dense, "interleave_moe_layer_step": 1}


def mlx_config(c: Config) -> Values:
    losses.refuse("routing", "mlx-lm chooses ERNIE's experts without e_score_correction_bias.")
    return {"moe_layer_end_index": last_sparse(c), "use_bias": False}


FAMILY = llama.BASE.but(
    "ERNIE 4.5 MoE",
    defaults={
        "vocab_size": 103424,
        "hidden_size": 2560,
        "intermediate_size": 12288,
        "num_hidden_layers": 28,
        "num_attention_heads": 20,
        "num_key_value_heads": 4,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 500000.0,
        "tie_word_embeddings": True,
        "moe_intermediate_size": 1536,
        "moe_k": 6,
        "moe_num_experts": 64,
        "moe_num_shared_experts": 2,
        "moe_layer_start_index": 1,
        "moe_layer_interval": 1,
    },
    config={"experts": experts},
    fixed={"use_bias": False, "moe_gate_act": "softmax", "moe_use_aux_free": True},
    harmless=("moe_(norm_min|capacity|gate)", "multi_token_pred_lambda"),
    layer=layer,
    gguf=Graph("ernie4_5-moe", fields, dense_layers=True),
    mlx=Port(scalings=(), config=mlx_config),
)
