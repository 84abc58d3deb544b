"""Mistral: Llama with a sliding window."""

from dataclasses import replace

from weightmill.models import llama
from weightmill.models.parts.attention import layer_types, windows
from weightmill.models.reading.config import Config
from weightmill.models.reading.family import Values


def mlx_config(c: Config) -> Values:
    """mlx-lm does not load a model that has a window in every layer."""
    if not all(c.sliding_windows):
        return {"layer_types": layer_types(c.sliding_windows)}
    is_listed = c.sliding_windows and c.fields.given("layer_types")
    return {"layer_types": layer_types([0] * c.n_layer)} if is_listed else {}


PORT = replace(llama.PORT, config=mlx_config)
FAMILY = llama.BASE.but(
    "Mistral",
    defaults={
        "intermediate_size": 14336,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "sliding_window": 4096,
    },
    # transformers loads a Mistral config that lists layer_types as Ministral, which honours them.
    config={"sliding_windows": lambda c: windows(c, lambda _: True)},
    gguf=llama.GRAPH,
    mlx=PORT,
    view=True,
)
