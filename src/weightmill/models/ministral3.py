"""Ministral 3: Mistral whose queries grow with each original context that a text spans."""

from dataclasses import dataclass, replace

from weightmill.models import llama, mistral
from weightmill.models.decoder.model import DecoderConfig
from weightmill.models.gguf.draft import Draft
from weightmill.models.reading.family import Family
from weightmill.models.reading.fields import MOST_POSITIONS, Fields

DEFAULTS = {
    **mistral.DEFAULTS,
    "vocab_size": 131072,
    "num_hidden_layers": 34,
    "head_dim": 128,
    "max_position_embeddings": 262144,
    "rms_norm_eps": 1e-5,
    "sliding_window": None,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 1e6,
        "factor": 16.0,
        "original_max_position_embeddings": 16384,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        "llama_4_scaling_beta": 0.1,
    },
}


@dataclass(frozen=True, kw_only=True)
class Config(DecoderConfig):
    # Queries are multiplied by 1 + growth * log(1 + position // span). This is (growth, span).
    query_growth: tuple[float, int] | None = None


def read_config(fields: Fields) -> Config:
    base = mistral.read_config(fields)
    rope = fields.section("rope_scaling" if fields.get("rope_scaling") else "rope_parameters")
    rope.known("max_position_embeddings", "type")
    growth = rope.number("llama_4_scaling_beta", 0, zero=True)
    span = rope.size("original_max_position_embeddings", base.max_seq_len, most=MOST_POSITIONS)
    return Config(**vars(base), query_growth=(growth, span) if growth else None)


def place(config: Config, file: Draft) -> None:
    if config.query_growth:
        growth, span = config.query_growth
        file.writer.add_attn_temperature_scale(growth)
        # llama.cpp has one field for this span and for YaRN's original context.
        written = file.writer.kv_data[0].get("mistral3.rope.scaling.original_context_length")
        if written is None:
            file.writer.add_rope_scaling_orig_ctx_len(span)
        elif written.value != span:
            file.refuse("two different original contexts")


ARCHITECTURE = replace(llama.ARCHITECTURE, name="mistral3", carries=("query_growth",))
FAMILY = Family(
    "Ministral 3", read_config, DEFAULTS, llama.NAMES, architecture=ARCHITECTURE, place=place
)
