"""The text model of Qwen3-VL: Qwen3, whose rotary pairs follow time, height and width in turn."""

from dataclasses import dataclass, replace

from weightmill.models import llama, qwen3
from weightmill.models.decoder.model import DecoderConfig
from weightmill.models.decoder.rope import frequencies
from weightmill.models.gguf.draft import Draft
from weightmill.models.gguf.names import Architecture
from weightmill.models.reading.family import Family
from weightmill.models.reading.fields import MOST_LAYERS, MOST_WIDTH, Fields

DEFAULTS = {
    **llama.DEFAULTS,
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "head_dim": 128,
    "max_position_embeddings": 128000,
    "rope_theta": 500000.0,
    "deepstack_visual_indexes": [8, 16, 24],
}
SECTIONS = (24, 20, 20)
SLOWEST = 1e-5  # radians a token. The published models' last pairs turn by 4e-7.


@dataclass(frozen=True, kw_only=True)
class Config(DecoderConfig):
    rope_sections: tuple[int, ...] = ()  # how many pairs follow each of the three axes
    deepstack_layers: int = 0


def read_config(fields: Fields) -> Config:
    base = replace(llama.read_base(fields), qk_norm=True, biases=llama.attention_biases(fields))
    rope = fields.section("rope_scaling" if fields.get("rope_scaling") else "rope_parameters")
    rope.known("mrope_interleaved")  # transformers interleaves, whatever it says
    sections: tuple[int, ...] = SECTIONS
    if rope.given("mrope_section"):
        sections = rope.whole_numbers("mrope_section", most=MOST_WIDTH, count=3)
    deepstack = fields.whole_numbers("deepstack_visual_indexes", most=MOST_LAYERS)
    return Config(**vars(base), rope_sections=sections, deepstack_layers=len(deepstack))


def place(config: Config, file: Draft) -> None:
    assert config.rope
    sections = config.rope_sections
    # llama.cpp leaves a pair still if its turn is that of an axis whose section is used up.
    axes = [pair % max(sum(sections), 1) for pair in range(config.head_dim // 2)]
    still = [pair for pair, turn in enumerate(axes) if turn >= 3 * sections[turn % 3]]
    if still and frequencies(config.rope, config.head_dim)[still[0]] > SLOWEST:
        # Equal sections leave none still, and in a text all three axes have the same position.
        sections = (max(*sections, 1),) * 3
    file.writer.add_rope_dimension_sections([*sections, 0])
    file.writer.add_num_deepstack_layers(config.deepstack_layers)


ARCHITECTURE = Architecture("qwen3vl", carries=("rope_sections", "deepstack_layers"))
FAMILY = Family(
    "Qwen3-VL", read_config, DEFAULTS, qwen3.NAMES, architecture=ARCHITECTURE, place=place
)
