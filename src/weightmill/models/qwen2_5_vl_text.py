"""The text model of Qwen2.5-VL: Qwen2, with runs of rotary pairs for time, height and width."""

from dataclasses import replace

from weightmill.models import qwen2
from weightmill.models.gguf.fields import decoder
from weightmill.models.parts.attention import sections
from weightmill.models.reading.config import Config
from weightmill.models.reading.family import Limits, Values


def fields(c: Config) -> Values:
    return {**decoder(c), "rope.dimension_sections": [*c.sections, 0]}


def limits(c: Config) -> Limits:
    return {"an mrope_section that is not of all pairs": 2 * sum(c.sections) != c.head_dim}


FAMILY = qwen2.FAMILY.but(
    "Qwen2.5-VL",
    defaults={
        "vocab_size": 152064,
        "hidden_size": 8192,
        "intermediate_size": 29568,
        "num_hidden_layers": 80,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "max_window_layers": 80,
    },
    config={"sections": sections(16, 24, 24)},
    gguf=replace(qwen2.GRAPH, name="qwen2vl", fields=fields, limits=limits),
    mlx=replace(qwen2.PORT, model_type="qwen2_5_vl"),
)
