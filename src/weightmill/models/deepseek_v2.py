"""DeepSeek-V2: V3's attention, with experts chosen by a softmax."""

from dataclasses import replace

from weightmill.models import deepseek_v3, llama
from weightmill.models.gguf.routing import read_routing, with_groups
from weightmill.models.reading.fields import Fields

DEFAULTS = {
    **llama.DEFAULTS,
    **deepseek_v3.LATENT,
    **{"vocab_size": 102400, "first_k_dense_replace": 0, "routed_scaling_factor": 1.0},
    **{"n_routed_experts": 64, "n_shared_experts": 2, "moe_intermediate_size": 1407},
    **{"topk_method": "greedy", "n_group": None, "topk_group": None},
}


def read_config(fields: Fields) -> deepseek_v3.Config:
    base = llama.read_base(fields)
    routing = read_routing(fields, base.n_layer, sigmoid=False)
    if fields.flag("mlp_bias"):
        fields.unsupported("mlp_bias is set, and llama.cpp's DeepSeek has no biases.")
    if routing.renormalise:
        fields.warn("norm_topk_prob is left out, as transformers leaves it out for DeepSeek-V2.")
    if fields.choice("topk_method", {"greedy": False, "group_limited_greedy": True}):
        # The best k experts lie in the k groups with the best experts, so k groups limit nothing.
        grouped = with_groups(routing, fields)
        if grouped.groups > 1 and grouped.groups_used < routing.top_k:
            fields.unsupported(
                "topk_method is group_limited_greedy, which ranks a group by its best expert. "
                "llama.cpp ranks it by its best two, and would choose other experts. To accept a "
                'model that chooses among all experts, set topk_method to "greedy".'
            )
    routing = replace(routing, renormalise=False)
    return deepseek_v3.read_latent(fields, base, routing, interleaved=True)


FAMILY = replace(
    deepseek_v3.FAMILY, title="DeepSeek-V2", read_config=read_config, defaults=DEFAULTS
)
