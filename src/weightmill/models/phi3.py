"""Phi-3 and Phi-4: Llama with fused matrices, LongRoPE, and heads that may rotate in part."""

from dataclasses import replace

from weightmill.models import llama
from weightmill.models.decoder.model import DecoderConfig
from weightmill.models.gguf.names import GATE_UP, QKV, Architecture
from weightmill.models.reading.family import Family, Names, Saved
from weightmill.models.reading.fields import Fields

DEFAULTS = {
    **llama.DEFAULTS,
    "vocab_size": 32064,
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "max_position_embeddings": 4096,
    "original_max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
}

ATTENTION, MLP = "layers.{layer}.self_attn.qkv_proj", "layers.{layer}.mlp.gate_up_proj"
NAMES: Names = {
    **llama.NAMES,
    "attn.wq": Saved(ATTENTION, 0, 3, qkv=True),
    "attn.wk": Saved(ATTENTION, 1, 3, qkv=True),
    "attn.wv": Saved(ATTENTION, 2, 3, qkv=True),
    "ffn.wg": Saved(MLP, 0, 2),
    "ffn.w1": Saved(MLP, 1, 2),
}


def read_config(fields: Fields) -> DecoderConfig:
    config = llama.read_base(fields, partial="partial_rotary_factor")
    if config.rope and config.rope.scaling not in ("none", "longrope"):
        fields.unsupported(f"Phi-3 has LongRoPE scaling or none, and not {config.rope.scaling}.")
    return replace(config, sliding_windows=(llama.sliding_window(fields),) * config.n_layer)


ARCHITECTURE = Architecture(
    "phi3",
    rope_factors=True,
    any_head_size=False,
    fused=(QKV, GATE_UP),
    carries=("rope.fraction", "rope.short_factors", "rope.long_factors"),
)
FAMILY = Family(
    "Phi-3",
    read_config,
    DEFAULTS,
    NAMES,
    architecture=ARCHITECTURE,
    harmless=("full_attn_mod", "interpolate_factor"),
)
