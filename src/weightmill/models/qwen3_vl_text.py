"""The text model of Qwen3-VL: Qwen3, whose rotary pairs follow time, height and width in turn."""

from dataclasses import replace

from weightmill.models import llama, qwen3
from weightmill.models.decoder.rope import frequencies
from weightmill.models.gguf.fields import decoder
from weightmill.models.parts.attention import sections
from weightmill.models.reading.config import Config
from weightmill.models.reading.family import Graph, Values
from weightmill.models.reading.fields import MOST_LAYERS

SLOWEST = 1e-5  # radians a token. The published models' last pairs turn by 4e-7.
SEEING = {
    "sections": sections(24, 20, 20),
    "deepstack": lambda c: c.fields.whole_numbers("deepstack_visual_indexes", most=MOST_LAYERS),
}


def fields(c: Config) -> Values:
    # llama.cpp leaves a pair still if its turn is that of an axis whose section is used up.
    told, axes = c.sections, [pair % max(sum(c.sections), 1) for pair in range(c.head_dim // 2)]
    still = [pair for pair, turn in enumerate(axes) if turn >= 3 * told[turn % 3]]
    if still and frequencies(c.rope, c.head_dim)[still[0]] > SLOWEST:
        # Equal sections leave none still, and in a text all three axes have the same position.
        told = (max(*told, 1),) * 3
    return {
        **decoder(c),
        "rope.dimension_sections": [*told, 0],
        "n_deepstack_layers": len(c.deepstack),
    }


FAMILY = llama.BASE.but(
    "Qwen3-VL",
    defaults={
        "vocab_size": 151936,
        "intermediate_size": 22016,
        "num_key_value_heads": 32,
        "head_dim": 128,
        "max_position_embeddings": 128000,
        "rope_theta": 500000.0,
        "deepstack_visual_indexes": [8, 16, 24],
    },
    config=qwen3.NORMED | SEEING,
    gguf=Graph("qwen3vl", fields),
    mlx=replace(
        qwen3.PORT, model_type="qwen3_vl", unread=("sliding_window", "deepstack_visual_indexes")
    ),
)
