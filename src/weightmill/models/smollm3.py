"""SmolLM3: Llama with no rotary positions in every fourth layer."""

from dataclasses import replace

from weightmill.models import llama
from weightmill.models.parts.attention import windows
from weightmill.models.reading.config import Config
from weightmill.models.reading.family import Graph, Limits


def unrotated_layers(c: Config) -> tuple[int, ...]:
    if not c.fields.given("no_rope_layers"):
        return tuple(range(c.no_rope_layer_interval - 1, c.n_layer, c.no_rope_layer_interval))
    # Despite its name, the list has a 1 for each layer that rotates.
    rotates = c.fields.whole_numbers("no_rope_layers", most=1, count=c.n_layer)
    return tuple(layer for layer in range(c.n_layer) if not rotates[layer])


def sliding_windows(c: Config) -> tuple[int, ...]:
    is_used = c.fields.flag("use_sliding_window")
    return windows(c, lambda layer: is_used and layer in c.unrotated_layers)


def limits(c: Config) -> Limits:
    differs = c.unrotated_layers != tuple(range(3, c.n_layer, 4))
    return {"other unrotated layers than every fourth": differs}


FAMILY = llama.FAMILY.but(
    "SmolLM3",
    defaults={
        "vocab_size": 128256,
        "hidden_size": 2048,
        "num_hidden_layers": 36,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "max_position_embeddings": 32768,
        "rope_theta": 2e6,
        "no_rope_layer_interval": 4,
        "tie_word_embeddings": True,
    },
    config={"unrotated_layers": unrotated_layers, "sliding_windows": sliding_windows},
    harmless=("max_window_layers",),
    gguf=Graph("smollm3", adjacent_pairs=True, limits=limits),
    mlx=replace(llama.PORT, assumes={"rope_theta": 1e4, "no_rope_layer_interval": 4}),
    view=True,
)
