"""How tokens are sent to experts, and DeepSeek's block of routed and shared experts."""

from dataclasses import dataclass, replace

from gguf import ExpertGatingFuncType

from weightmill.models.decoder.model import DecoderConfig, Experts
from weightmill.models.gguf.blocks import place_feed_forward
from weightmill.models.gguf.draft import Draft
from weightmill.models.reading.fields import MOST_EXPERTS, MOST_LAYERS, Fields, shown

MOST_RUNNABLE_EXPERTS = 512  # llama.cpp's limit


@dataclass(frozen=True, kw_only=True)
class Routing(Experts):
    sigmoid: bool  # scores each expert alone, and chooses with a bias; otherwise a softmax
    scale: float  # of the chosen experts' weights
    groups: int = 1
    groups_used: int = 1


def read_routing(fields: Fields, n_layer: int, *, sigmoid: bool) -> Routing:
    """transformers scores by the model's class, so scoring_func may be absent."""
    scoring = "sigmoid" if sigmoid else "softmax"
    for key, value in {"scoring_func": scoring, "moe_layer_freq": 1}.items():
        if fields.get(key, value) != value:
            fields.unsupported(
                f"{key} is {shown(fields.get(key))}, and this family has {shown(value)} only."
            )
    count_key = fields.spelled("num_experts", "num_local_experts", "n_routed_experts")
    dense = fields.size("first_k_dense_replace", least=0, most=MOST_LAYERS)
    width = fields.size("moe_intermediate_size")
    return Routing(
        count=fields.size(count_key, most=MOST_EXPERTS),
        top_k=fields.size("num_experts_per_tok", most=MOST_EXPERTS),
        d_expert=width,
        mask=tuple(layer >= dense for layer in range(n_layer)),
        renormalise=fields.flag("norm_topk_prob", False),
        d_shared=width * fields.size("n_shared_experts", 0, least=0, most=MOST_EXPERTS),
        sigmoid=sigmoid,
        scale=fields.number("routed_scaling_factor"),
    )


def with_groups(routing: Routing, fields: Fields) -> Routing:
    """Experts are chosen only from the best topk_group of n_group groups."""
    groups, used = (fields.size(key, 1, most=MOST_EXPERTS) for key in ("n_group", "topk_group"))
    fields.require(
        used <= groups and routing.count % groups == 0,
        f"{routing.count} experts cannot form {groups} groups of which {used} are used",
    )
    fields.require(
        routing.top_k <= routing.count // groups * used,
        f"{used} of {groups} groups hold fewer than the {routing.top_k} experts that a token uses",
    )
    if used == groups or groups == routing.count:
        return routing
    return replace(routing, groups=groups, groups_used=used)


def read_sigmoid_routing(fields: Fields, n_layer: int) -> Routing:
    """DeepSeek-V3's, which ranks a group by the sum of its two best scores."""
    fields.choice("topk_method", {"noaux_tc": None}, "noaux_tc")
    return with_groups(read_routing(fields, n_layer, sigmoid=True), fields)


def add_experts(file: Draft, experts: Experts) -> None:
    if experts.count > MOST_RUNNABLE_EXPERTS:
        file.refuse(f"over {MOST_RUNNABLE_EXPERTS} experts")
    file.writer.add_expert_count(experts.count)
    file.writer.add_expert_used_count(experts.top_k)
    file.writer.add_expert_feed_forward_length(experts.d_expert)


def add_routing(file: Draft, routing: Routing) -> None:
    writer, kinds = file.writer, ExpertGatingFuncType
    add_experts(file, routing)
    writer.add_leading_dense_block_count(routing.mask.count(False))
    writer.add_expert_shared_count(routing.d_shared // routing.d_expert)
    writer.add_expert_gating_func(kinds.SIGMOID if routing.sigmoid else kinds.SOFTMAX)
    writer.add_expert_weights_scale(routing.scale)
    writer.add_expert_weights_norm(routing.renormalise)
    if routing.groups > 1:
        writer.add_expert_group_count(routing.groups)
        writer.add_expert_group_used_count(routing.groups_used)


def place_mlp(layer: Draft, config: DecoderConfig, routing: Routing, *, sparse: bool) -> None:
    d = config.d_model
    if not sparse:
        place_feed_forward(layer, "mlp", config.d_ff, d)
        return
    if not routing.d_shared:
        layer.refuse("routed experts without a shared one")
    layer.copy("ffn_gate_inp", "mlp.gate", routing.count, d, f32=True)
    if routing.sigmoid:
        bias = layer.take("mlp.gate.e_score_correction_bias", routing.count)
        layer.put("exp_probs_b", bias, ending=".bias")
    layer.experts("mlp", routing.count, routing.d_expert, d)
    place_feed_forward(layer, "mlp.shared_experts", routing.d_shared, d, ending="_shexp")
