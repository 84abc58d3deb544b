"""Qwen2 and Qwen2.5: Llama with biases on Q, K and V, and a window in the upper layers."""

from weightmill.models import llama
from weightmill.models.parts.attention import QKV_BIASES, window, windows
from weightmill.models.reading.config import size
from weightmill.models.reading.family import Graph, Port

GRAPH = Graph("qwen2", biases=True, any_head_size=False)
PORT = Port(any_head_size=False, assumes={"rope_theta": 1e6}, unread=("sliding_window",))
FAMILY = llama.BASE.but(
    "Qwen2",
    defaults={
        "vocab_size": 151936,
        "intermediate_size": 22016,
        "num_key_value_heads": 32,
        "max_position_embeddings": 32768,
        "sliding_window": 4096,
        "max_window_layers": 28,
    },
    config={
        "biases": QKV_BIASES,
        "window": lambda c: window(c) if c.fields.flag("use_sliding_window") else 0,
        "max_window_layers": size("max_window_layers", least=0),
        "sliding_windows": lambda c: windows(c, lambda n: n >= c.max_window_layers, c.window),
    },
    gguf=GRAPH,
    mlx=PORT,
    view=True,
)
