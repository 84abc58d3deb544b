"""What mlx-lm 0.32 does with each family, where it is not what it does with Llama."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

NEVER = "(?!)"
ANY_SCALING = ("linear", "llama3", "yarn", "longrope")


@dataclass(frozen=True)
class Port:
    """A family as mlx-lm has it. Patterns are sought in names without the family's prefix."""

    # The head is left out if the config ties it, always there, never there, or there if saved.
    head: Literal["config", "always", "never", "saved"] = "config"
    head_name: str = "lm_head"
    renames: tuple[tuple[str, str], ...] = ()  # before the experts are stacked
    experts: str = "switch_mlp"  # the module of the stacks
    transposed: str = NEVER
    plus_one: str = NEVER  # norms that transformers applies as 1 + w
    latent: bool = False  # kv_b_proj is split by head into embed_q and unembed_out
    unquantised: str = NEVER  # matrices of modules that MLX cannot quantise
    eight_bits: str = NEVER  # modules that have 8 bits in groups of 64, whatever is asked for
    uncast: str = NEVER  # tensors that keep their type, whatever config.json says
    model_type: str | None = None  # if it has a class only for the multimodal model

    # What it can compute.
    activations: tuple[str, ...] = ("silu",)
    scalings: tuple[str, ...] = ANY_SCALING
    biases: tuple[bool, ...] = (False, True)  # whether attention may lack them, or have them
    has_windows: bool = False

    # How it reads config.json.
    reads_rope_parameters: bool = False
    assumes: Mapping[str, Any] = field(default_factory=dict)  # where it needs no key to be right
    needs: Mapping[str, Any] = field(default_factory=dict)  # with transformers' default for each
    unread: tuple[str, ...] = ()  # among the defaults of our family


GELU = ("gelu_tanh", "gelu")  # they differ by less than 0.0005
UNBIASED = (False,)
QWEN_NORMS = r"(^|\.)(input_layernorm|post_attention_layernorm|q_norm|k_norm)\.weight|^norm\."
QWEN_ROUTERS = r"mlp\.gate$|shared_expert_gate$"
GRANITE_ROUTER = (r"\.router\.weight", ".router.layer.weight")
GRANITE_NEEDS = {
    **dict.fromkeys(("attention_multiplier", "embedding_multiplier"), 1.0),
    **{"residual_multiplier": 1.0, "logits_scaling": 1.0, "attention_bias": False},
}

llama = Port(has_windows=True, assumes={"rope_theta": 1e4})
qwen3 = Port(biases=UNBIASED, reads_rope_parameters=True, unread=("sliding_window",))
gemma = Port(
    head="never", activations=GELU, scalings=(), biases=UNBIASED, assumes={"rope_theta": 1e4}
)
granite = Port(
    eight_bits=r"self_attn\.o_proj$|mlp\.down_proj$|router\.layer$|^lm_head$",
    needs={**GRANITE_NEEDS, "mlp_bias": False},
)
deepseek = Port(
    head="always",
    unquantised=r"mlp\.gate$",
    uncast="e_score_correction_bias",
    latent=True,
    assumes={"rope_theta": 1e4},
)
qwen3_5 = Port(
    model_type="qwen3_5",
    plus_one=QWEN_NORMS,
    eight_bits=QWEN_ROUTERS,
    uncast="A_log$",
    reads_rope_parameters=True,
    unread=("partial_rotary_factor",),
    assumes={"full_attention_interval": 4},
)
lfm2 = Port(
    head="never",
    scalings=(),
    reads_rope_parameters=True,
    needs={"conv_bias": False},
    unread=("rms_norm_eps", "intermediate_size"),
)

# By the model_type of the text model.
PORTS = {
    "llama": llama,
    "mistral": llama,
    "smollm3": replace(llama, assumes={"rope_theta": 1e4, "no_rope_layer_interval": 4}),
    "ministral3": Port(has_windows=True, reads_rope_parameters=True),
    "qwen2": Port(assumes={"rope_theta": 1e6}, unread=("sliding_window",)),
    "qwen3": qwen3,
    "qwen3_vl_text": replace(qwen3, model_type="qwen3_vl"),
    "olmo2": Port(assumes={"rope_theta": 1e4}),
    "olmo3": Port(has_windows=True),
    "phi3": Port(scalings=("longrope",), assumes={"rope_theta": 1e4, "partial_rotary_factor": 1.0}),
    "gpt2": Port(head="never", activations=GELU, transposed=r"\.c_(attn|proj|fc)\.weight"),
    "gpt_neox": Port(
        head="always",
        head_name="embed_out",
        renames=((r"^layers\.", "h."),),
        activations=GELU,
        scalings=(),
        unread=("rms_norm_eps", "attention_bias"),
    ),
    "gemma": gemma,
    "gemma2": gemma,
    "gemma3_text": Port(
        head="saved",
        activations=GELU,
        biases=UNBIASED,
        has_windows=True,
        assumes={
            **{"rope_theta": 1e6, "rope_local_base_freq": 1e4, "sliding_window_pattern": 6},
            **{"head_dim": 256, "query_pre_attn_scalar": 256, "rms_norm_eps": 1e-6},
        },
    ),
    "gemma4_text": Port(
        experts="experts.switch_glu",
        eight_bits=r"router\.proj$",
        activations=GELU,
        has_windows=True,
        reads_rope_parameters=True,
        assumes={"final_logit_softcapping": 30.0, "global_head_dim": 512},
        needs={"use_double_wide_mlp": False},
        unread=("query_pre_attn_scalar", "attn_logit_softcapping"),
    ),
    "granite": granite,
    "granitemoe": replace(granite, renames=(GRANITE_ROUTER,), needs=GRANITE_NEEDS),
    "granitemoehybrid": Port(
        renames=(GRANITE_ROUTER,),
        eight_bits=r"router\.layer$",
        scalings=(),
        reads_rope_parameters=True,
        assumes={"position_embedding_type": "rope"},
        needs=GRANITE_NEEDS,
    ),
    "mixtral": Port(
        renames=((r"\.mlp\.", ".block_sparse_moe."),), scalings=(), assumes={"rope_theta": 1e6}
    ),
    "qwen2_moe": Port(
        head="always",
        scalings=(),
        biases=(True,),
        assumes={"rope_theta": 1e6},
        unread=("sliding_window",),
    ),
    "qwen3_moe": Port(
        eight_bits=QWEN_ROUTERS,
        scalings=(),
        biases=UNBIASED,
        needs={"mlp_only_layers": [], "norm_topk_prob": False},
        unread=("sliding_window", "shared_expert_intermediate_size"),
    ),
    "qwen3_next": Port(
        plus_one=QWEN_NORMS,
        eight_bits=QWEN_ROUTERS,
        assumes={"full_attention_interval": 4},
        needs={"mlp_only_layers": []},
    ),
    "qwen3_5_text": qwen3_5,
    "qwen3_5_moe_text": replace(
        qwen3_5, model_type="qwen3_5_moe", unread=(*qwen3_5.unread, "intermediate_size")
    ),
    "deepseek_v2": replace(deepseek, latent=False, scalings=("yarn",)),
    "deepseek_v3": deepseek,
    "glm4_moe_lite": replace(deepseek, assumes={"rope_theta": 1e6, "first_k_dense_replace": 1}),
    "glm4_moe": replace(
        deepseek,
        latent=False,
        scalings=(),
        assumes={},
        needs={
            **{"rope_scaling": None, "use_qk_norm": False, "attention_bias": False},
            **{"n_group": 1, "topk_group": 1, "tie_word_embeddings": False},
        },
    ),
    "gpt_oss": Port(
        head="always",
        experts="experts",
        eight_bits=r"router$",
        biases=(True,),
        has_windows=True,
        assumes={"rope_theta": 150000},
    ),
    "lfm2": lfm2,
    "lfm2_moe": replace(
        lfm2,
        renames=((r"\.w1\.", ".gate_proj."), (r"\.w2\.", ".down_proj."), (r"\.w3\.", ".up_proj.")),
        eight_bits=r"feed_forward\.gate$",
        uncast="expert_bias",
        unread=(
            *("rms_norm_eps", "block_auto_adjust_ff_dim"),
            *("block_ffn_dim_multiplier", "block_multiple_of"),
        ),
    ),
}

# The multimodal models whose text model it loads, and the kinds that this may be.
NESTED = {
    "gemma3": ("gemma3_text",),
    "gemma4": ("gemma4_text",),
    "mistral3": ("mistral", "llama", "ministral3"),
    "qwen3_vl": ("qwen3_vl_text",),
    "qwen3_5": ("qwen3_5_text",),
    "qwen3_5_moe": ("qwen3_5_moe_text",),
}
