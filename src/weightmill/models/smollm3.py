"""SmolLM3: Llama with no rotary positions in every fourth layer."""

from dataclasses import replace

from weightmill.models import llama
from weightmill.models.decoder.model import DecoderConfig
from weightmill.models.gguf.names import Architecture
from weightmill.models.reading.family import Family
from weightmill.models.reading.fields import Fields

DEFAULTS = {
    **llama.DEFAULTS,
    "vocab_size": 128256,
    "hidden_size": 2048,
    "num_hidden_layers": 36,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "max_position_embeddings": 32768,
    "rope_theta": 2e6,
    "no_rope_layer_interval": 4,
    "tie_word_embeddings": True,
}


def every(interval: int, n_layer: int) -> tuple[int, ...]:
    return tuple(range(interval - 1, n_layer, interval))


def read_config(fields: Fields) -> DecoderConfig:
    config = llama.read_config(fields)
    layers = range(config.n_layer)
    unrotated = every(fields.size("no_rope_layer_interval"), config.n_layer)
    if fields.given("no_rope_layers"):
        # Despite its name, the list has a 1 for each layer that rotates.
        rotates = fields.whole_numbers("no_rope_layers", most=1, count=config.n_layer)
        unrotated = tuple(layer for layer in layers if not rotates[layer])
    window, is_used = llama.sliding_window(fields), fields.flag("use_sliding_window")
    sliding = llama.sliding_layers(fields, [is_used and layer in unrotated for layer in layers])
    windows = tuple(window * slides for slides in sliding)
    return replace(config, unrotated_layers=unrotated, sliding_windows=windows)


ARCHITECTURE = Architecture(
    "smollm3",
    adjacent_pairs=True,
    carries=("unrotated_layers",),
    fixed=lambda config: {"unrotated_layers": every(4, config.n_layer)},
)
FAMILY = Family(
    "SmolLM3",
    read_config,
    DEFAULTS,
    llama.NAMES,
    architecture=ARCHITECTURE,
    harmless=("max_window_layers",),
)
