"""Gemma 3: Gemma 2 with normed queries and keys, and other rotary positions in its windows."""

from dataclasses import replace

from weightmill.models import gemma, gemma2, llama
from weightmill.models.decoder.model import DecoderConfig
from weightmill.models.gguf.config import mixes_windows
from weightmill.models.gguf.draft import Draft
from weightmill.models.reading.family import Family, Names
from weightmill.models.reading.fields import Fields

DEFAULTS = {
    **gemma2.DEFAULTS,
    "vocab_size": 262208,
    "max_position_embeddings": 131072,
    "final_logit_softcapping": None,
    "attn_logit_softcapping": None,  # which transformers does not apply in this family
    "sliding_window_pattern": 6,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
}

NAMES: Names = {
    **gemma2.NAMES,
    "attn.q_norm": gemma.norm("self_attn.q_norm"),
    "attn.k_norm": gemma.norm("self_attn.k_norm"),
}


def read_config(fields: Fields) -> DecoderConfig:
    period = fields.size("sliding_window_pattern")
    config = gemma2.read_base(fields, period, layer_type="full_attention")
    window_rope = llama.window_rope(fields, config, "rope_local_base_freq")
    return replace(config, qk_norm=True, window_rope=window_rope)


def place(config: DecoderConfig, file: Draft) -> None:
    if mixes_windows(config) and config.rope and config.rope.scaling == "yarn":
        file.refuse("YaRN in some layers only")


ARCHITECTURE = replace(
    gemma2.ARCHITECTURE,
    name="gemma3",
    head="optional",
    carries=("post_norms", "logits_cap", *llama.WINDOW_ROPE),
    attention_scale=lambda config: gemma2.built_in_scale(config, 62),
)
FAMILY = Family("Gemma 3", read_config, DEFAULTS, NAMES, architecture=ARCHITECTURE, place=place)
