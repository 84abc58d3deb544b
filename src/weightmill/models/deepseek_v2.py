"""DeepSeek-V2: V3's attention, with experts chosen by a softmax."""

from dataclasses import replace

from weightmill import losses
from weightmill.models import deepseek_v3
from weightmill.models.parts import latent
from weightmill.models.parts.experts import Routing, read_routing, with_groups
from weightmill.models.reading.config import Config
from weightmill.models.reading.family import Values


def experts(c: Config) -> Routing:
    routing = read_routing(c, sigmoid=False)
    if routing.renormalise and routing.top_k > 1:
        losses.refuse(
            "routing",
            f"{c.fields.where}: with norm_topk_prob, DeepSeek's code scales the chosen experts' "
            "weights to sum to 1, and transformers does not, so it is unknown which the model was "
            "trained with. The output would follow transformers.",
        )
    return replace(routing, renormalise=False)


def groups_limit(c: Config) -> bool:
    """The best k experts lie in the k groups with the best experts, so k groups limit nothing."""
    if not c.fields.choice("topk_method", {"greedy": False, "group_limited_greedy": True}):
        return False
    grouped = with_groups(c, c.experts)
    return grouped.groups > 1 and grouped.groups_used < grouped.top_k


def fields(c: Config) -> Values:
    if c.groups_limit:
        losses.refuse(
            "routing",
            "topk_method is group_limited_greedy, which ranks a group by its best expert. "
            "llama.cpp cannot, so the output would choose among all experts.",
        )
    return latent.fields(c)


def mlx_config(c: Config) -> Values:
    unscaled = {"rope_scaling": {"type": "yarn", "factor": 1.0}}  # It has only YaRN.
    return {**deepseek_v3.PORT.config(c), **(unscaled if c.rope.scaling == "none" else {})}


FAMILY = deepseek_v3.BASE.but(
    "DeepSeek-V2",
    defaults={
        "vocab_size": 102400,
        "first_k_dense_replace": 0,
        "routed_scaling_factor": 1.0,
        "n_routed_experts": 64,
        "n_shared_experts": 2,
        "moe_intermediate_size": 1407,
        "topk_method": "greedy",
        "n_group": None,
        "topk_group": None,
    },
    config={"experts": experts, "groups_limit": groups_limit},
    fixed={"scoring_func": "softmax", "moe_layer_freq": 1, "mlp_bias": False},
    gguf=replace(deepseek_v3.GRAPH, fields=fields),
    mlx=replace(deepseek_v3.PORT, like_gguf={}, scalings=("yarn",), config=mlx_config),
)
