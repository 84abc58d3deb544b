"""Kimi K2: DeepSeek-V3 under a name of its own, for which transformers has no class."""

from dataclasses import replace

from weightmill.models import deepseek_v3

FAMILY = deepseek_v3.FAMILY.but(
    "Kimi K2",
    computed_as="deepseek_v3",
    gguf=deepseek_v3.GRAPH,
    # mlx-lm knows both names, but has transformers read config.json to load the tokenizer.
    mlx=replace(deepseek_v3.PORT, known_as="deepseek_v3"),
)
