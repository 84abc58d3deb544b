"""Nemotron-H and Nemotron 3: each layer is only Mamba-2, attention, an MLP or experts."""

from dataclasses import replace

from weightmill.models import llama
from weightmill.models.decoder.model import Rope
from weightmill.models.gguf import fields as gguf
from weightmill.models.parts import recurrent
from weightmill.models.parts.attention import output, projections
from weightmill.models.parts.experts import (
    Routing,
    choice_bias,
    matrix,
    read_experts,
    router,
    with_groups,
)
from weightmill.models.parts.stack import embedding, head, layers, norm
from weightmill.models.reading.config import Config, flag, number, size
from weightmill.models.reading.family import Graph, Limits, Port, Rows, Values
from weightmill.models.reading.fields import MOST_LAYERS
from weightmill.models.reading.rows import Weight, within

MAMBA, ATTENTION, MLP, EXPERTS = "M*-E"
KINDS = {
    "linear_attention": MAMBA,
    "mamba": MAMBA,
    "full_attention": ATTENTION,
    "attention": ATTENTION,
    "mlp": MLP,
    "moe": EXPERTS,
}


def pattern(c: Config) -> str:
    """A letter for each layer. transformers counts them here, whatever num_hidden_layers says."""
    key = c.fields.spelled("layers_block_type", "layer_types", "hybrid_override_pattern")
    given = c.fields.get(key, "ME*-")
    found = "".join(KINDS.get(str(k), "?") for k in given) if isinstance(given, list) else given
    if isinstance(found, str) and 0 < len(found) <= MOST_LAYERS and set(found) <= {*KINDS.values()}:
        return found
    c.fields.refuse(key, f"one of M*-E, or of {', '.join(KINDS)}, for up to {MOST_LAYERS} layers")
    return MAMBA


def experts(c: Config) -> Routing | None:
    c.fields.known("n_group", "topk_group", "moe_latent_size")
    if EXPERTS not in c.pattern:
        return None
    found = read_experts(c, c.moe_intermediate_size, d_shared=c.moe_shared_expert_intermediate_size)
    found = replace(found, renormalise=c.norm_topk_prob)
    return with_groups(c, Routing(**vars(found), sigmoid=True, scale=c.routed_scaling_factor))


def mamba(c: Config) -> recurrent.Mamba:
    found = recurrent.Mamba(
        inner=c.mamba_num_heads * c.mamba_head_dim,
        heads=c.mamba_num_heads,
        groups=size("mamba_n_groups", "n_groups")(c),
        d_state=c.ssm_state_size,
        d_conv=size("mamba_d_conv", "conv_kernel", least=2)(c),
        conv_bias=flag("mamba_conv_bias", "use_conv_bias")(c),
    )
    return recurrent.checked(c, found, c.fields.spelled("mamba_dt_limit", "time_step_limit"))


def mlp(c: Config, block: str, width: int, ending: str = "") -> Rows:
    yield Weight(f"{block}up_proj", (width, c.d_model), f"ffn_up{ending}")
    yield Weight(f"{block}down_proj", (c.d_model, width), f"ffn_down{ending}")


def mixture(c: Config) -> Rows:
    """The routed experts may work in a narrower, latent space."""
    count, width, d = c.experts.count, c.experts.d_expert, c.latent or c.d_model
    yield router(c, "mixer.gate")
    yield choice_bias(c, "mixer.gate.e_score_correction_bias")
    yield Weight("mixer.fc1_latent_proj", (d, c.d_model), "ffn_latent_down", when=c.latent)
    yield replace(matrix(c, ("mixer",), "up", ("up_proj",)), shape=(count, width, d))
    yield replace(matrix(c, ("mixer",), "down", ("down_proj",)), shape=(count, d, width))
    yield Weight("mixer.fc2_latent_proj", (c.d_model, d), "ffn_latent_up", when=c.latent)
    yield from mlp(c, "mixer.shared_experts.", c.experts.d_shared, "_shexp")


def mixer(c: Config, kind: str) -> Rows:
    if kind == MAMBA:
        return within("", "mixer.", recurrent.mamba(c, c.mamba))
    if kind == ATTENTION:
        return (*projections(c, "mixer"), output(c, "mixer.o_proj"))
    return mlp(c, "mixer.", c.d_ff) if kind == MLP else mixture(c)


def mtp_layers(c: Config) -> int:
    """llama.cpp drafts with one that has attention and then experts."""
    ends = ("0.mixer.q_proj", "1.mixer.gate", "1.final_layernorm")
    return int(bool(c.experts) and all(c.saved.has(f"mtp.layers.{end}.weight") for end in ends))


def mtp(c: Config) -> Rows:
    yield from (norm(c, "0.enorm", "nextn.enorm"), norm(c, "0.hnorm", "nextn.hnorm"))
    yield Weight("0.eh_proj", (c.d_model, 2 * c.d_model), "nextn.eh_proj")
    yield from within("", "0.", (norm(c, "norm", "attn_norm"), *mixer(c, ATTENTION)))
    yield from within("", "1.", (norm(c, "norm", "post_attention_norm"), *mixture(c)))
    yield norm(c, "1.final_layernorm", "nextn.shared_head_norm")


def tensors(c: Config) -> Rows:
    yield from (embedding(c), *layers(c), norm(c, "norm_f", "output_norm"), head(c))
    yield from within(f"blk.{c.n_layer}.", "mtp.layers.", mtp(c) if c.mtp_layers else ())


def fields(c: Config) -> Values:
    """A layer's kind shows in which of its two sizes is 0."""
    widths = {MLP: c.d_ff, EXPERTS: c.experts and c.experts.d_expert}
    kinds = [*c.pattern, *[ATTENTION + EXPERTS] * c.mtp_layers]
    routed = {
        "leading_dense_block_count": None,
        "expert_shared_count": 1,
        "expert_shared_feed_forward_length": c.experts and c.experts.d_shared,
        "moe_latent_size": c.latent or None,
    }
    return {
        **gguf.header(c),
        "feed_forward_length": [widths.get(kind[-1], 0) for kind in kinds],
        "attention.head_count_kv": [c.n_kv_head * (ATTENTION in kind) for kind in kinds],
        "attention.layer_norm_epsilon": c.norm_eps,
        **recurrent.mamba_fields(c.mamba),
        **(gguf.routing(c) | routed if c.experts else {}),
    }


def limits(c: Config) -> Limits:
    return {"a model without both attention and Mamba": not {MAMBA, ATTENTION} <= set(c.pattern)}


def graph(c: Config) -> Graph:
    return Graph(
        "nemotron_h_moe" if c.experts else "nemotron_h",
        fields,
        newer=bool(c.mtp_layers),
        renormalises=None,
        limits=lambda c: {**limits(c), "MLP layers beside experts": c.experts and MLP in c.pattern},
    )


BIASES = dict.fromkeys(("attention_bias", "mlp_bias", "use_bias", "mamba_proj_bias"), False)
FAMILY = llama.BASE.but(
    "Nemotron-H",
    defaults={
        "vocab_size": 131072,
        "intermediate_size": 21504,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 4096,
        "layer_norm_epsilon": 1e-5,
        "ssm_state_size": 128,
        "mamba_num_heads": 128,
        "mamba_head_dim": 64,
        "n_groups": 8,
        "conv_kernel": 4,
        "use_conv_bias": True,
        "n_routed_experts": 8,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 7688,
        "moe_shared_expert_intermediate_size": 7688,
        "routed_scaling_factor": 1.0,
        "norm_topk_prob": True,
    },
    config={
        "pattern": pattern,
        "n_layer": lambda c: len(c.pattern),
        "activation": "silu",  # of Mamba
        "norm_eps": number("layer_norm_epsilon", zero=True),
        "rope": Rope(1e4),
        "rotates": False,
        "mamba": mamba,
        "experts": experts,
        "latent": lambda c: c.fields.size("moe_latent_size", 0, least=0),
        "mtp_layers": mtp_layers,
    },
    fixed={**BIASES, "mlp_hidden_act": "relu2", "mamba_hidden_act": "silu"},
    # Published configs repeat sizes under other names, and describe training and kernels.
    harmless=(
        "attention_head_dim|norm_eps|mamba_state_dim|mamba_num_groups|num_query_groups",
        "partial_rotary_factor|sliding_window|n_shared_experts|moe_shared_expert_overlap",
        r"(mamba_)?(expand|chunk_size)|time_step_(min|max|floor|rank)|mamba_dt_(min|max|init_floor)",
        "use_mamba_kernels|mamba_ssm_cache_dtype|residual_in_fp32|rescale_prenorm_residual",
        "mtp_(layers_block_type|hybrid_override_pattern)",
    ),
    tensors=tensors,
    layer=lambda c, number: (norm(c, "norm", "attn_norm"), *mixer(c, c.pattern[number])),
    prefix="backbone.",
    embedding="embeddings",
    gguf=graph,
    mlx=Port(
        head="always",
        prefix="backbone.",
        renames=(
            (r"\.experts\.up_proj", ".experts.fc1"),
            (r"\.experts\.down_proj", ".experts.fc2"),
        ),
        unquantised=r"mixer\.gate$",
        uncast="e_score_correction_bias|A_log",
        limits=limits,
        rope_keys="own",
        config=lambda c: {
            "n_groups": c.mamba.groups,
            "conv_kernel": c.mamba.d_conv,
            "use_conv_bias": c.mamba.conv_bias,
        },
        needs={**BIASES, "n_shared_experts": 1, "n_group": 1, "topk_group": 1},
        unread=("rms_norm_eps", "num_hidden_layers"),
    ),
)
