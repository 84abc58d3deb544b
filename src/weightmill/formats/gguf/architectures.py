"""What llama.cpp's quantiser knows of each architecture. A GGUF source has no family of ours."""

import re
from dataclasses import dataclass

_IN_BUILD_9222 = """
    afmoe apertus arcee arctic arwkv7 baichuan bailingmoe bailingmoe2 bert bitnet bloom
    chameleon chatglm codeshell cogvlm cohere2 command-r dbrx deci deepseek deepseek2
    deepseek2-ocr dots1 dream ernie4_5 ernie4_5-moe eurobert exaone exaone-moe exaone4 falcon
    falcon-h1 gemma gemma-embedding gemma2 gemma3 gemma3n gemma4 glm-dsa glm4 glm4moe gpt-oss
    gpt2 gptj gptneox granite granitehybrid granitemoe grok grovemoe hunyuan-dense hunyuan-moe
    hunyuan_vl internlm2 jais jais2 jamba jina-bert-v2 jina-bert-v3 kimi-linear lfm2 lfm2moe
    llada llada-moe llama llama-embed llama4 maincoder mamba mamba2 mimo2 minicpm minicpm3
    minimax-m2 mistral3 mistral4 modern-bert mpt nemotron nemotron_h nemotron_h_moe neo-bert
    nomic-bert nomic-bert-moe olmo olmo2 olmoe openelm orion paddleocr pangu-embedded phi2 phi3
    phimoe plamo plamo2 plamo3 plm qwen qwen2 qwen2moe qwen2vl qwen3 qwen35 qwen35moe qwen3moe
    qwen3next qwen3vl qwen3vlmoe refact rnd1 rwkv6 rwkv6qwen2 rwkv7 seed_oss smallthinker
    smollm3 stablelm starcoder starcoder2 step35 t5 t5encoder wavtokenizer-dec xverse
"""
_LATER = """
    bailingmoe3 beam clef clover_moe cohere2moe deepseek32 deepseek4 deepseek41 dflash domynedge
    dots3note eagle3 flint gemma-embedding2 gemma4-assistant glm5-next granite_swa graniteswitch
    hrm_text hy_v3 hy_v4 inkling2 inkling2_loop k2-horizon kimi-k3 kimi-k31 kokoro kolibri1
    laguna lfm3 limite maion-coder maple mellum metis16 minimax-01 minimax-m3 mistral-large4
    moshi muse-glimmer muse-spark nanbeige pockettts qwen3tts qwen4exp ricursive sensenova_u1
    spark2_5 talkie tiny-voca vllm-decision2 xing4_0 zaya1 zonos3
"""

# Matrices that are small, or that llama.cpp uses otherwise than in a product.
_ALWAYS_KEPT = re.compile(
    r"""
    ^(position_embd|token_types)\.weight$
    | (_norm | ffn_gate_inp | shortconv\.conv | attn_rel_b)\.weight
    | (ffn_gate_tid2eid | engram_gate | conv2d_spatial | indexer\.[kq]_proj)\.weight
    | time_mix_(first | [wva][012] | g[12] | decay_w[12] | lerp_fused)\.weight
    | altup | laurel | per_layer_model_proj | ssm_conv1d | conv_dw
    | \.(position_embd | rel_pos | patch_embd | patch_merger) | sam\.(pos_embd | neck\. | net_)
    | ^a\.(conv1d | gen\.wav\.quant)\. | a\.rvq\.codebook | mm\.a\.code_embd
    """,
    re.VERBOSE,
)
_NOTHING = "(?!)"


@dataclass(frozen=True)
class Rules:
    """The patterns are searched for in tensors' names."""

    is_later: bool = False  # than build 9222
    # If build 9222 has only a part of its graph: an architecture that came after the rest of it.
    complete_by: str = ""
    kept: str = _NOTHING  # unquantised, beside those that every architecture keeps
    eight_bits: str = _NOTHING  # in every mix
    has_mxfp4_experts: bool = False  # as it was published, so no file has them more exactly
    layers_of_70b: int | None = None  # with so many, its attention's values get more bits
    has_65b: bool = False  # unless every head has its own key
    is_falcon: bool = False  # which has mixes of its own
    # The fields that do not give its tensors' shapes in the usual way.
    irregular: tuple[str, ...] = ()


_LAYERS, _WIDTH, _TOKENS = "block_count", "embedding_length", "tokens"
_INNER, _HEADS = "feed_forward_length", "attention.head_count"
_SPEECH_OR_DRAFT = "dflash eagle3 gemma4-assistant kokoro moshi pockettts qwen3tts tiny-voca zonos3"
_INDEXER = r"indexer\.(attn_q_b|attn_k|proj)"
_INKLING = r"(_conv|_clip|_res_query|attn_rel_bias)\.weight|\.loop_"

ARCHITECTURES = {
    **dict.fromkeys(_IN_BUILD_9222.split(), Rules()),
    **dict.fromkeys(("llama", "llama-embed"), Rules(layers_of_70b=80, has_65b=True)),
    **dict.fromkeys(("olmo", "qwen2"), Rules(layers_of_70b=80)),
    **dict.fromkeys(("gpt-oss", "mimo2"), Rules(has_mxfp4_experts=True)),
    **dict.fromkeys(("arctic", "qwen"), Rules(irregular=(_INNER,))),
    **dict.fromkeys(("dots1", "deepseek2-ocr"), Rules(irregular=(_HEADS,))),
    "deci": Rules(layers_of_70b=80, irregular=(_LAYERS,)),
    "falcon": Rules(is_falcon=True),
    "glm-dsa": Rules(complete_by="glm5-next"),  # At first it ran no indexer.
    "jais2": Rules(layers_of_70b=68),
    "wavtokenizer-dec": Rules(irregular=(_LAYERS, _WIDTH, _TOKENS)),
    **dict.fromkeys(_LATER.split(), Rules(is_later=True)),
    **dict.fromkeys(
        _SPEECH_OR_DRAFT.split(),
        Rules(is_later=True, irregular=(_LAYERS, _WIDTH, _TOKENS)),
    ),
    **dict.fromkeys(
        ("graniteswitch", "hrm_text", "nanbeige", "ricursive"),
        Rules(is_later=True, irregular=(_LAYERS,)),
    ),
    **dict.fromkeys(
        ("deepseek4", "deepseek41", "kimi-k3"), Rules(is_later=True, has_mxfp4_experts=True)
    ),
    **dict.fromkeys(
        ("inkling2", "inkling2_loop"),
        Rules(is_later=True, kept=_INKLING, irregular=(_LAYERS, _TOKENS)),
    ),
    "glm5-next": Rules(
        is_later=True,
        kept=rf"hc_|{_INDEXER}|indexer_compressor_(gate|ape)"
        r"|(ssm_[fg]_[ab]|ssm_beta|attn_kv_a_mqa|attn_[kv]_b)\.weight",
        eight_bits=r"attn_q_[ab]|nextn\.eh_proj",
    ),
    "kimi-k31": Rules(is_later=True, kept=_INDEXER, has_mxfp4_experts=True),
    "limite": Rules(is_later=True, kept=r"attn(_ve)?_gate\.weight|mudd_"),
    "metis16": Rules(
        is_later=True, kept="^depth_mem_|^cont_|stream_embd|attn_pass_lora|ffn_exp_embd|hc_"
    ),
    "muse-spark": Rules(is_later=True, eight_bits=r"ffn_latent|attn_gate\.weight"),
    "vllm-decision2": Rules(is_later=True, kept=r"^decision\."),
    "xing4_0": Rules(is_later=True, kept="hc_"),
    "zaya1": Rules(is_later=True, kept="ffn_router_|cca_conv_grp"),
}


def rules_of(architecture: str) -> Rules:
    """A projector's is not listed, and has the usual ones."""
    return ARCHITECTURES.get(architecture, Rules())


def trimmed(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The shape as ggml counts axes: without the leading ones of length 1."""
    return trimmed(shape[1:]) if len(shape) > 1 and shape[0] == 1 else shape


def is_quantisable(architecture: str, name: str, shape: tuple[int, ...]) -> bool:
    is_kept = _ALWAYS_KEPT.search(name) or re.search(rules_of(architecture).kept, name)
    return len(trimmed(shape)) > 1 and name.endswith("weight") and not is_kept
