"""Qwen2 and Qwen2.5: Llama with biases on Q, K and V, and a window in the upper layers."""

from dataclasses import replace

from weightmill.models import llama
from weightmill.models.decoder.model import DecoderConfig
from weightmill.models.gguf.names import Architecture
from weightmill.models.reading.family import Family
from weightmill.models.reading.fields import Fields

DEFAULTS = {
    **llama.DEFAULTS,
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
    "max_window_layers": 28,
}

QKV = ("attn.wk", "attn.wq", "attn.wv")


def sliding_window(fields: Fields) -> int:
    return llama.sliding_window(fields) if fields.flag("use_sliding_window") else 0


def sliding_windows(fields: Fields, n_layer: int) -> tuple[int, ...]:
    window, first = sliding_window(fields), fields.size("max_window_layers", least=0)
    sliding = llama.sliding_layers(fields, [layer >= first for layer in range(n_layer)])
    return tuple(window * slides for slides in sliding)


def read_config(fields: Fields) -> DecoderConfig:
    config = llama.read_base(fields)
    return replace(config, biases=QKV, sliding_windows=sliding_windows(fields, config.n_layer))


ARCHITECTURE = Architecture("qwen2", frozenset(QKV), any_head_size=False)
FAMILY = Family("Qwen2", read_config, DEFAULTS, llama.NAMES, architecture=ARCHITECTURE)
