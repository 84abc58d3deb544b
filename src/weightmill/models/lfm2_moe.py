"""LFM2-MoE: LFM2 with experts after the first layers, chosen by a sigmoid and a bias."""

from dataclasses import dataclass, replace

from gguf import ExpertGatingFuncType

from weightmill.models import lfm2, mixtral
from weightmill.models.gguf.blocks import place_zero_bias
from weightmill.models.gguf.draft import Draft
from weightmill.models.gguf.routing import add_experts
from weightmill.models.reading.family import Family
from weightmill.models.reading.fields import Fields

DEFAULTS = {
    **lfm2.DEFAULTS,
    **{"hidden_size": 2048, "intermediate_size": 7168, "block_auto_adjust_ff_dim": False},
    **{"num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 1792},
    **{"num_dense_layers": 2, "use_expert_bias": True, "norm_topk_prob": True},
}


@dataclass(frozen=True, kw_only=True)
class Config(lfm2.Config):
    expert_bias: bool


def read_config(fields: Fields) -> Config:
    base, dense = lfm2.read_config(fields), fields.size("num_dense_layers", least=0)
    if not fields.flag("norm_topk_prob") or fields.number("routed_scaling_factor", 1.0) != 1:
        fields.unsupported(
            "llama.cpp runs LFM2-MoE only with norm_topk_prob and a routed_scaling_factor of 1."
        )
    experts = replace(
        mixtral.read_experts(fields, base),
        d_expert=fields.size("moe_intermediate_size"),
        mask=tuple(layer >= dense for layer in range(base.n_layer)),
    )
    return Config(
        **vars(replace(base, experts=experts)), expert_bias=fields.flag("use_expert_bias")
    )


def place(config: Config, file: Draft) -> None:
    d, experts = config.d_model, config.experts
    assert experts

    def feed_forward(layer: Draft, base: lfm2.Config, number: int) -> None:
        if not experts.mask[number]:
            lfm2.place_dense(layer, base, number)
            return
        layer.copy("ffn_gate_inp", "feed_forward.gate", experts.count, d, f32=True)
        if config.expert_bias:
            bias = layer.take("feed_forward.expert_bias", experts.count)
            layer.put("exp_probs_b", bias, ending=".bias")
        else:
            place_zero_bias(layer, "exp_probs_b", experts.count)
        layer.experts("feed_forward", experts.count, experts.d_expert, d)

    lfm2.place(config, file, feed_forward)
    add_experts(file, experts)
    file.writer.add_leading_dense_block_count(experts.mask.count(False))
    file.writer.add_expert_gating_func(ExpertGatingFuncType.SIGMOID)


FAMILY = Family("LFM2-MoE", read_config, DEFAULTS, architecture="lfm2moe", place=place)
