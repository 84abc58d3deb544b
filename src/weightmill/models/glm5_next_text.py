"""GLM-5-Next's text model: residual streams, Kimi's delta layers, and indexed latent attention."""

from functools import partial

from weightmill.models import deepseek_v3, llama
from weightmill.models.gguf import fields as gguf
from weightmill.models.parts import indexer, latent, streams
from weightmill.models.parts.experts import mixture, sigmoid_routing, with_listed_layers
from weightmill.models.parts.recurrent import both_kinds, indexed_layers
from weightmill.models.parts.stack import head_first, norm, numbered_mtp_layers
from weightmill.models.reading.config import Config, number
from weightmill.models.reading.family import Family, Graph, Limits, Rows, Values
from weightmill.models.reading.fields import LEAST_NUMBER, MOST_NUMBER
from weightmill.models.reading.rows import Weight, within
from weightmill.models.reading.weights import Weights
from weightmill.tensors.recipes.arithmetic import negated_exp
from weightmill.tensors.recipes.tensor import Tensor
from weightmill.tensors.recipes.views import reshape, split

LINEAR = "linear_attn_config"  # its makers' section, which overrides transformers' keys
RENAMES = {
    f"self_attn.{part}": f"self_attn.forget_gate.{part}"
    for part in ("f_a_proj", "f_b_proj", "dt_bias", "A_log")
}


def linear_size(own: str, key: str, c: Config, least: int = 1) -> int:
    return c.fields.section(LINEAR).size(own, c.fields.size(key), least=least)


def least_decay(c: Config) -> float | None:
    """The bound on the logarithm of a state's decay. Null is none, unless safe_gate is on."""
    section = c.fields.section(LINEAR)
    is_safe = section.flag("safe_gate", c.fields.given(LINEAR))
    section.known("gate_lower_bound")
    holder, key = c.fields, "linear_lower_bound"
    if "gate_lower_bound" in section.values:
        holder, key = section, "gate_lower_bound"
    if (bound := holder.values[key]) is None:
        return -5.0 if is_safe else None
    if type(bound) not in (int, float) or not LEAST_NUMBER <= -bound <= MOST_NUMBER:
        holder.refuse(key, "a number below 0, or null")
        return None
    return float(bound)


def kernels(place: int, saved: Weights, row: Weight) -> list[Tensor]:
    """transformers holds those of Q, K and V as one."""
    own, joined = (f"{module}.weight" for module in row.modules)
    channels, _, length = row.shape
    if not saved.has(joined):
        return [saved.take(own, *row.shape)]
    thirds = split(saved.take(joined, 3 * channels, 1, length), *[channels] * 3)
    return [reshape(thirds[place], row.shape)]


def delta(c: Config) -> Rows:
    d, width = c.d_model, c.linear_heads * c.d_state
    for place, letter in enumerate("qkv"):
        yield Weight(f"{letter}_proj", (width, d), f"attn_{letter}")
        modules, read = (f"{letter}_conv1d", "conv1d"), partial(kernels, place)
        yield Weight(modules, (width, 1, c.d_conv), f"ssm_conv1d_{letter}", read=read, f32=True)
    for module, name in (("forget_gate.f", "ssm_f"), ("g", "ssm_g")):
        yield Weight(f"{module}_a_proj", (c.d_state, d), f"{name}_a")
        yield Weight(f"{module}_b_proj", (width, c.d_state), f"{name}_b")
    yield Weight("forget_gate.dt_bias", (width,), "ssm_dt", ending=".bias")
    yield Weight("forget_gate.A_log", (c.linear_heads,), "ssm_a", step=negated_exp, ending="")
    yield Weight("b_proj", (c.linear_heads, d), "ssm_beta")
    yield Weight("o_norm", (c.d_state,), "ssm_norm")
    yield Weight("o_proj", (d, width), "attn_output")


def pooling(c: Config) -> Rows:
    """What weighs a pool's keys into the one that the indexer scores."""
    row, width = partial(Weight, bare=True, f32=True), c.index_head_dim
    yield row("index_kpool_compress_gate", (width, c.d_model), "indexer_compressor_gate")
    yield row("index_kpool_compress_ape", (c.index_kpool, width), "indexer_compressor_ape")


def layer(c: Config, number: int) -> Rows:
    """An MTP layer has one stream, and attends."""
    is_mtp = number >= c.n_layer
    if not is_mtp:
        yield from (*streams.connection(c, "attn"), *streams.connection(c, "ffn"))
    yield norm(c, "input_layernorm", "attn_norm")
    if is_mtp or c.attends[number]:
        yield from latent.attention(c)
        has_indexer = is_mtp or c.has_indexer[number]
        yield from indexer.indexer(c, when=has_indexer)
        yield from within("", "self_attn.indexer.", pooling(c) if has_indexer else ())
    else:
        yield from within("", "self_attn.", delta(c))
    yield norm(c, "post_attention_layernorm", "ffn_norm")
    yield from mixture(c, number)


def fields(c: Config) -> Values:
    clamps = [c.clamp] * (c.n_layer + c.mtp_layers)
    return {
        **gguf.header(c),
        "attention.head_count_kv": [*map(int, c.attends), *[1] * c.mtp_layers],
        "attention.key_length": c.kv_rank,
        "attention.value_length": c.kv_rank,
        "attention.key_length_mla": c.d_plain,
        "attention.value_length_mla": c.d_value,
        "attention.q_lora_rank": c.q_rank,
        "attention.kv_lora_rank": c.kv_rank,
        "rope.dimension_count": 0,
        "attention.layer_norm_epsilon": 1e-6,  # the indexer's, which transformers builds in
        **indexer.fields(c),
        "attention.indexer.kpool": c.index_kpool,
        "attention.indexer.kpool_select_tail": c.index_kpool_always_select_tail,
        "attention.indexer.types": list(c.has_indexer),
        "ssm.conv_kernel": c.d_conv,
        "kda.head_dim": c.d_state,
        "kda.gate_lower_bound": c.least_decay,
        **streams.fields(c),
        **gguf.routing(c),
        **{f"swiglu_clamp_{kind}": clamps for kind in ("exp", "shexp")},
    }


def limits(c: Config) -> Limits:
    return {
        **streams.limits(c),
        **both_kinds(c),
        **deepseek_v3.unshared(c),
        "another number of linear heads than of attention heads": c.linear_heads != c.n_head,
        "an index_kpool below 2, or that does not divide index_topk": (
            c.index_kpool < 2 or c.index_topk % c.index_kpool
        ),
        # A text's first tokens then attend to nothing, and it aborts.
        "index_kpool_always_select_tail=false": not c.index_kpool_always_select_tail,
    }


FAMILY = Family(
    "GLM-5-Next",
    defaults={
        **streams.DEFAULTS,
        **indexer.DEFAULTS,
        "vocab_size": 154880,
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_hidden_layers": 45,
        "num_attention_heads": 64,
        "hidden_act": "silu",
        "max_position_embeddings": 1048576,
        "rms_norm_eps": 1e-5,
        "swiglu_limit": 10.0,
        "q_lora_rank": 1536,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 256,
        "v_head_dim": 256,
        "index_n_heads": 32,
        "index_kpool": 16,
        "index_kpool_always_select_tail": True,
        "linear_num_heads": 64,
        "linear_head_dim": 128,
        "linear_conv_kernel_dim": 4,
        "linear_lower_bound": -5.0,
        "first_k_dense_replace": 3,
        "n_routed_experts": 288,
        "n_shared_experts": 1,
        "moe_intermediate_size": 2048,
        "num_experts_per_tok": 8,
        "routed_scaling_factor": 2.5,
        "norm_topk_prob": True,
    },
    config={
        # Nothing rotates.
        **{name: entry for name, entry in llama.BASE.config.items() if name != "rope"},
        **latent.CONFIG,
        **streams.CONFIG,
        "head_dim": 0,
        "q_rank": lambda c: c.q_lora_rank,
        "attends": lambda c: indexed_layers(c, 4),
        "has_indexer": indexer.schedule,
        "linear_heads": partial(linear_size, "num_heads", "linear_num_heads"),
        "d_state": partial(linear_size, "head_dim", "linear_head_dim"),
        "d_conv": partial(linear_size, "short_conv_kernel_size", "linear_conv_kernel_dim", least=2),
        "least_decay": least_decay,
        "experts": lambda c: with_listed_layers(c, sigmoid_routing(c)),
        "clamp": number("swiglu_limit"),
        # llama.cpp drafts with one only, which has experts.
        "mtp_layers": lambda c: int(numbered_mtp_layers(c) == 1 and c.experts.mask[-1]),
    },
    fixed={
        **deepseek_v3.ROUTED,
        "attention_bias": False,
        "qk_rope_head_dim": 0,
        "mla_use_nope": True,
        "mhc": True,
        "index_kpool_compress": True,
    },
    harmless=(
        *("num_key_value_heads", "head_dim", "qk_head_dim", "moe_router_dtype"),
        *("indexer_rope_interleave", "index_share_for_mtp_iteration"),
        rf"{LINEAR}\.(kda|full_attn)_layers",  # which repeat layer_types
    ),
    tensors=head_first,
    layer=layer,
    renames={**streams.RENAMES, **RENAMES},
    tasks=("generate",),
    gguf=Graph(
        "glm5-next",
        fields,
        newer=True,
        head="always",
        dense_layers=True,
        renormalises=None,
        limits=limits,
    ),
)
