"""The native model of ParlzMAI, which is the one that version 1 of .pap holds."""

from weightmill.models.decoder.model import DecoderConfig, Experts
from weightmill.models.reading.family import Family, Names, Saved
from weightmill.models.reading.fields import MOST_EXPERTS, MOST_LAYERS, MOST_POSITIONS, Fields

DEFAULTS = {"rmsnorm_eps": 1e-5, "moe_n_experts": 0, "moe_top_k": 0, "d_expert": 0}

EXPERTS = "blocks.{layer}.moe.experts"
NAMES: Names = {
    "wte": "wte",
    "wpe": "wpe",
    "norm1": "blocks.{layer}.ln1",
    "attn.wq": "blocks.{layer}.attn.wq",
    "attn.wk": "blocks.{layer}.attn.wk",
    "attn.wv": "blocks.{layer}.attn.wv",
    "attn.wo": "blocks.{layer}.attn.wo",
    "norm2": "blocks.{layer}.ln2",
    "ffn.w1": "blocks.{layer}.ffn.0",
    "ffn.w2": "blocks.{layer}.ffn.2",
    "moe.router": "blocks.{layer}.moe.router",
    "moe.exp.w1": (EXPERTS + ".{expert}.w1", Saved(EXPERTS + ".w1", stacked=True)),
    "moe.exp.w2": (EXPERTS + ".{expert}.w2", Saved(EXPERTS + ".w2", stacked=True)),
    "norm_final": "ln_f",
    "lm_head": "lm_head",
}


def read_experts(fields: Fields, n_layer: int) -> Experts | None:
    """Kept even if no layer uses them, because a version 1 header records their sizes."""
    count = fields.size("moe_n_experts", least=0, most=MOST_EXPERTS)
    top_k = fields.size("moe_top_k", least=0, most=MOST_EXPERTS)
    d_expert = fields.size("d_expert", least=0)
    mask = (0,) * n_layer
    if count or fields.get("moe_mask"):
        mask = fields.whole_numbers("moe_mask", most=1, count=n_layer)
    if not (count or top_k or d_expert or any(mask)):
        return None
    return Experts(count, top_k, d_expert, tuple(map(bool, mask)), renormalise=False)


def read_config(fields: Fields) -> DecoderConfig:
    d_model, n_head = fields.size("d_model"), fields.size("n_head")
    n_layer = fields.size("n_layer", most=MOST_LAYERS)
    return DecoderConfig(
        family="parlz_gpt_moe",
        vocab_size=fields.size("vocab_size"),
        n_layer=n_layer,
        d_model=d_model,
        n_head=n_head,
        n_kv_head=n_head,
        head_dim=d_model // n_head,
        d_ff=fields.size("d_ff", least=0),
        max_seq_len=fields.size("max_seq_len", most=MOST_POSITIONS),
        norm="rms",
        norm_eps=fields.number("rmsnorm_eps", zero=True),
        activation="gelu_tanh",
        gated=False,
        tied=fields.flag("tie_weights", fields.flag("tie_word_embeddings")),
        rope=None,
        experts=read_experts(fields, n_layer),
    )


FAMILY = Family("Parlz GPT+MoE", read_config, DEFAULTS, NAMES, ignored=())
